"""Writes the reports, once the run's exit status is final, so that none can disagree with it."""

from __future__ import annotations

import contextlib
import os
import platform
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.baselines.git import commit_of
from pytest_gpumem.config.options import Settings
from pytest_gpumem.data.results import FORMAT, Result, Results, UnusedData
from pytest_gpumem.data.secrets import without_secrets
from pytest_gpumem.measure.environment import own_version
from pytest_gpumem.report import ReportError, junit, overview, write_report

_CAUSES: dict[int, str] = {
    pytest.ExitCode.TESTS_FAILED: "something other than a measured test failed",
    pytest.ExitCode.INTERRUPTED: "the run was interrupted, or collection had errors",
    pytest.ExitCode.INTERNAL_ERROR: "it had an internal error",
    pytest.ExitCode.NO_TESTS_COLLECTED: "no test was selected",
}


def saved_run(
    tests: list[Result], checkout: dict[str, list[str]], unused: list[UnusedData], root: Path
) -> Results:
    """All but how the run ended."""
    simulation = simulator.active()
    environment: dict[str, Any] = {
        **next((test["environment"] for test in tests if test["environment"]), {}),
        "python": platform.python_version(),
        "pytest": pytest.__version__,
        "pytest-gpumem": own_version(),
        "gpus": overview.cards(tests),
        "simulated": simulation.spec if simulation else None,
        "commit": commit_of(root),
    }
    return {
        "format": FORMAT,
        "environment": environment | checkout,
        "unused": unused,
        "tests": tests,
    }


def why_it_failed(status: int, errors: list[str], tests: list[Result]) -> list[str]:
    """The `errors` of the whole run; or the exit status itself, if nothing else explains it."""
    if errors or not status or any(test["outcome"] == "failed" for test in tests):
        return list(map(without_secrets, errors))
    cause = f": {_CAUSES[status]}" if status in _CAUSES else ""
    return [f"pytest exited with {status}{cause}"]


def write_reports(
    run: Results, status: int, errors: list[str], settings: Settings
) -> tuple[list[Path], list[str]]:
    """Return the paths that were written, and why the others were not."""
    run = {**run, "exit_status": status, "errors": why_it_failed(status, errors, run["tests"])}
    written, problems = {}, []
    for kind, path in settings.reports.items():
        try:
            write_report(kind, run, path)
            written[kind] = path
        except ReportError as error:
            problems.append(str(error))
    if problems:  # that fails the run, so the others have to say so
        run["exit_status"], run["errors"] = status or 1, [*run["errors"], *problems]
        for kind, path in written.items():
            if path.is_file():  # a pipe cannot take its text back
                write_report(kind, run, path)
    return list(written.values()), problems


def add_to_junit(config: pytest.Config, errors: list[str]) -> None:
    """Call it after pytest has written that file."""
    if errors and (given := getattr(config.option, "xmlpath", None)):
        path = config.invocation_params.dir / Path(os.path.expandvars(given)).expanduser()
        # pytest writes the name of a user's own property as it is, even if XML forbids it.
        with contextlib.suppress(ParseError):
            if path.is_file():
                junit.add_errors(path, errors)
