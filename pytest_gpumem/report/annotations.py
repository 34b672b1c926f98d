"""GitHub workflow commands, which put a breach on its test's line in the pull request."""

from __future__ import annotations

import os
from pathlib import Path

from pytest_gpumem.data.results import Result
from pytest_gpumem.report.overview import fails_for_improving

_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = _MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})
_LONGEST_MESSAGE = 4000


def github_annotations(tests: list[Result], root: Path) -> list[str]:
    """Return a command for each test with a breach. Each has to start a line of the job's log.

    A breach that failed nothing, under xfail or `--gpumem-report-only`, is a warning.
    """
    return [_annotation(test, root) for test in tests if test["failures"]]


def _annotation(test: Result, root: Path) -> str:
    properties = {}
    if file := _in_workspace(root, test["path"]):
        properties["file"] = file
        if test["line"]:
            properties["line"] = str(test["line"])
    subject = "GPU memory improved" if fails_for_improving(test) else "GPU memory"
    properties["title"] = f"{subject}: {test['nodeid']}"[:250]
    message = "\n\n".join([*(failure["message"] for failure in test["failures"]), *test["hints"]])
    return _command("error" if test["outcome"] == "failed" else "warning", properties, message)


def run_annotation(error: str) -> str:
    """The command for an error of the whole run, which belongs to no line."""
    return _command("error", {"title": "GPU memory: the run failed"}, error)


def _command(level: str, properties: dict[str, str], message: str) -> str:
    if len(message) > _LONGEST_MESSAGE:
        message = message[:_LONGEST_MESSAGE] + "\n... (the log has the rest)"
    listed = ",".join(f"{key}={value.translate(_PROPERTY)}" for key, value in properties.items())
    command = f"::{level} {listed}::{message.translate(_MESSAGE)}"
    return command.encode("utf-8", "backslashreplace").decode()


def _in_workspace(root: Path, path: str) -> str | None:
    """Return `path` as the repository spells it, or None if it lies outside."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root).resolve()
    file = Path(os.path.normpath(root.resolve() / path))
    inside = path and file.is_relative_to(workspace)
    return file.relative_to(workspace).as_posix() if inside else None
