"""Command-line options and ini keys. The command line wins."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from pytest_gpumem.config.project import DEFAULT_BASELINES, find_project, ini_text, parse_path
from pytest_gpumem.data.sizes import Allowance, parse_size

if TYPE_CHECKING:
    from pytest_gpumem.report import Kind

T = TypeVar("T")

WORKER_VARIABLE = "PYTEST_GPUMEM_WORKER"
"""What an xdist worker must do before torch is imported."""

_REPORTS: dict[Kind, str] = {"json": "JSON", "markdown": "Markdown", "html": "HTML"}
_ONE_OFF_FLAGS = {
    "update-baselines": "Record the tests that ran and passed every check but the baseline's.",
    "prune-baselines": "Drop this GPU's baselines of tests that are gone.",
}
_FLAGS = {
    "strict": "Fail whatever could not be gated: not measured, no baseline, no GPU use.",
    "complete": "As strict, and fail a baseline that is loose or was not compared.",
    "report-only": "Measure and report; no check fails a test.",
    "all": "Measure unmarked tests too.",
    "share-gpus": "Under xdist, spread workers over the GPUs and admit tests by memory.",
    "trace": "Record which source lines hold the memory.",
    "debug": "Log what the plugin does, to the logger pytest_gpumem.",
}
_VALUES: dict[str, tuple[str, str]] = {
    "baselines": ("DIR", "Where baselines are kept, under the root directory (baselines)."),
    "simulate": ("GPU[:N]", "Run on N simulated GPUs, such as a100-40gb:8; 'off' for real ones."),
    "value-limit": ("SIZE", "How much tensor data the simulator really computes."),
    **{str(kind): ("PATH", f"Write the results as {name}.") for kind, name in _REPORTS.items()},
}
_INI_ONLY = {
    "tolerance": "Default for the tolerance keyword (2%, and at least 1 MiB; own_peak, 64 KiB).",
    "non-torch-allowance": "What an estimate's non_torch may miss (128 MiB; simulated, 0).",
}
_CHILDREN = "Count child processes towards the test that uses them (true)."
_INI_LISTS = {
    "also-gate": "Further figures to keep in baselines, such as reserved or non_torch.",
    "own-code": "Installed packages whose lines count as yours in traces.",
    "model-params": "Parameters that name the model (model).",
    "quant-params": "Parameters that name the quantization (quant quantization).",
}
_PATH_OPTIONS = {f"--gpumem-{name}" for name in ("baselines", "simulate", *_REPORTS)}


@dataclass(frozen=True)
class Settings:
    root: Path
    baselines: Path
    update_baselines: bool
    prune_baselines: bool
    strict: bool
    complete: bool
    report_only: bool
    measure_all: bool
    share_gpus: bool
    trace: bool
    own_code: tuple[str, ...]
    reports: dict[Kind, Path]
    track_children: bool
    debug: bool
    default_keywords: dict[str, object]
    """The check keywords that the ini file sets for every test."""
    non_torch_allowance: int | None
    model_params: tuple[str, ...]
    quant_params: tuple[str, ...]
    invocation_dir: Path
    to_repeat: tuple[str, ...]
    """The options that a rerun of one test needs, to be measured and compared as it was."""


settings_key = pytest.StashKey[Settings]()


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpumem", "GPU memory")
    for name, text in (_ONE_OFF_FLAGS | _FLAGS).items():
        group.addoption(f"--gpumem-{name}", action="store_true", help=text)
    for name, text in _FLAGS.items():
        parser.addini(_key(name), text, type="bool", default=False)
    for name, (metavar, text) in _VALUES.items():
        group.addoption(f"--gpumem-{name}", metavar=metavar, help=text)
        parser.addini(_key(name), text)
    for name, text in _INI_ONLY.items():
        parser.addini(_key(name), text)
    parser.addini(_key("children"), _CHILDREN, type="bool", default=True)
    for name, text in _INI_LISTS.items():
        parser.addini(_key(name), text, type="args")


def read_settings(config: pytest.Config) -> Settings:
    def flag(name: str) -> bool:
        return bool(getattr(config.option, _key(name)) or _ini(config, name))

    folder = _value(config, config.option, "baselines", parse_path) or DEFAULT_BASELINES
    if (baselines := config.rootpath / folder).is_file():
        raise pytest.UsageError(f"--gpumem-baselines: {baselines} is a file; give a folder")
    defaults = {
        "tolerance": _value(config, None, "tolerance", Allowance.parse),
        "also_gate": _also_gate(config),
    }
    return Settings(
        root=config.rootpath,
        baselines=baselines,
        update_baselines=config.option.gpumem_update_baselines,
        prune_baselines=config.option.gpumem_prune_baselines,
        strict=flag("strict") or flag("complete"),
        complete=flag("complete"),
        report_only=flag("report-only"),
        measure_all=flag("all"),
        share_gpus=flag("share-gpus"),
        trace=flag("trace"),
        own_code=_names(config, "own-code", "a package as it is imported"),
        reports=_reports(config),
        track_children=_ini(config, "children"),
        debug=flag("debug"),
        default_keywords={name: value for name, value in defaults.items() if value is not None},
        non_torch_allowance=_value(config, None, "non-torch-allowance", parse_size),
        model_params=_names(config, "model-params") or ("model",),
        quant_params=_names(config, "quant-params") or ("quant", "quantization"),
        invocation_dir=config.invocation_params.dir,
        to_repeat=tuple(
            f"--gpumem-{name}" if value is True else f"--gpumem-{name}={value}"
            for name in ("all", "baselines", "value-limit")
            if (value := getattr(config.option, _key(name)))
        ),
    )


def read_simulation(config: pytest.Config, options: object) -> tuple[str | None, int | None]:
    """The GPU to simulate and the value limit. `options` may be the early, partial parse."""
    spec = _value(config, options, "simulate", str.strip)
    limit = _value(config, options, "value-limit", parse_size)
    return None if spec is None or spec.lower() == "off" else spec, limit


def refuse_moved_root(config: pytest.Config) -> None:
    """pytest picks its root before it knows our options, and takes their values for test paths."""
    args = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *config.invocation_params.args]
    here = config.invocation_params.dir
    for option, value in itertools.pairwise(map(str, args)):
        if option in _PATH_OPTIONS and (here / value).exists():
            given = config.option
            intended = find_project(here, given.file_or_dir, given.inifilename, given.rootdir)
            if intended.root != config.rootpath:
                raise pytest.UsageError(
                    f"pytest took {value} for a test path and moved its root directory to "
                    f"{config.rootpath}, which changes every node id. "
                    f"Write {option}={value}, with '='."
                )


def _reports(config: pytest.Config) -> dict[Kind, Path]:
    """Checked now, since a run may take hours to reach the point of writing them."""
    reports: dict[Kind, Path] = {}
    for kind in _REPORTS:
        if path := _value(config, config.option, kind, parse_path):
            from pytest_gpumem.report import ReportError, check_destination  # most runs write none

            typed = getattr(config.option, _key(kind)) is not None
            path = (config.invocation_params.dir if typed else config.rootpath) / path
            if path.is_dir():
                raise pytest.UsageError(f"--gpumem-{kind}: {path} is a folder; give a file")
            try:
                check_destination(kind, path, reports)
            except ReportError as error:
                raise pytest.UsageError(f"--gpumem-{kind}: {error}") from None
            reports[kind] = path
    return reports


def _names(config: pytest.Config, name: str, what: str = "a parameter") -> tuple[str, ...]:
    names = " ".join(map(str, _ini(config, name))).replace(",", " ").split()
    if wrong := [word for word in names if not word.isidentifier()]:
        raise pytest.UsageError(
            f"ini key {_key(name)}: {wrong[0]!r} cannot name {what}; "
            "give only the names, with spaces between them"
        )
    return tuple(names)


def _also_gate(config: pytest.Config) -> tuple[str, ...] | None:
    if not (names := " ".join(map(str, _ini(config, "also-gate"))).replace(",", " ").split()):
        return None
    from pytest_gpumem.checks.table import PARSERS  # most runs set none

    try:
        return tuple(PARSERS["also_gate"](names))
    except ValueError as error:
        raise pytest.UsageError(f"ini key {_key('also-gate')}: {error}") from None


def _key(name: str) -> str:
    return f"gpumem_{name.replace('-', '_')}"


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(_key(name))
    except (TypeError, ValueError, pytest.UsageError) as error:
        forms = "; give true or false" if name in (*_FLAGS, "children") else ""
        raise pytest.UsageError(f"ini key {_key(name)}: {error}{forms}") from None


def _value(
    config: pytest.Config, options: object, name: str, parse: Callable[[str], T]
) -> T | None:
    typed = getattr(options, _key(name), None)
    try:
        if typed is not None:
            return parse(typed)
        text = ini_text(_ini(config, name), config.inipath)
        return parse(text) if text else None
    except ValueError as error:
        place = f"ini key {_key(name)}" if typed is None else f"--gpumem-{name}"
        raise pytest.UsageError(f"{place}: {error}") from None
