"""Reports over results. pandas, Jinja2 and Plotly are imported only by those that need them."""

# No `from __future__ import annotations` here: that name would hide the submodule.

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Literal

from pytest_gpumem.data.jsonfile import write_atomically
from pytest_gpumem.data.results import Results

Kind = Literal["json", "markdown", "html", "csv"]

# Each of these modules has `render(results) -> str`.
_MODULES: dict[Kind, str] = {
    "json": "files",
    "markdown": "markdown",
    "html": "html",
    "csv": "frame",
}


class ReportError(Exception):
    """A report could not be written."""


def check_destination(kind: Kind, path: Path, others: Mapping[Kind, Path]) -> None:
    """Refuse a path that is another report's, or that an option with no value has swallowed."""
    precious = {".py": "Python source", ".json": "a JSON file"}
    if path.suffix in precious and path.suffix != f".{kind}" and path.is_file():
        raise ReportError(
            f"the {kind} report would overwrite {precious[path.suffix]}, {path}; "
            "give the report's own path, after '='"
        )
    for other, taken in others.items():
        if os.path.realpath(taken) == os.path.realpath(path) and not path.is_char_device():
            raise ReportError(
                f"the {kind} report would overwrite the {other} report, {path}; give another path"
            )


def render_report(kind: Kind, results: Results) -> str:
    try:
        text: str = import_module(f"{__name__}.{_MODULES[kind]}").render(results)
    except ImportError as error:
        raise ReportError(
            f"cannot make the {kind} report: {error}; reinstall pytest-gpumem with its dependencies"
        ) from error
    return text


def write_report(kind: Kind, results: Results, path: Path) -> None:
    """Write one report, whole or not at all."""
    save_report(kind, render_report(kind, results), path)


def save_report(kind: Kind, text: str, path: Path) -> None:
    try:
        write_atomically(path, text)
    except OSError as error:
        # mkdir says "File exists" of a file that stands where a folder is needed.
        blocked = isinstance(error, (FileExistsError, NotADirectoryError))
        cause = "part of that path is a file, not a folder" if blocked else error.strerror or error
        raise ReportError(f"cannot write the {kind} report to {path}: {cause}") from error
