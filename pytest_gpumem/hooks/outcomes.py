"""Which of the selected tests' baselines a run never compared."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePosixPath

import pytest

from pytest_gpumem.baselines.layout import module_of
from pytest_gpumem.data.results import Result
from pytest_gpumem.data.secrets import without_secrets
from pytest_gpumem.report.markup import some_of


class Outcomes:
    """Gathers the reports of all tests, measured or not."""

    def __init__(self, config: pytest.Config) -> None:
        self._selects_by_name = bool(config.option.keyword or config.option.markexpr)
        self._has_paths = config.args_source == pytest.Config.ArgsSource.ARGS
        self.passed: set[str] = set()
        self._skipped: set[str] = set()
        self._failed: set[str] = set()
        self._skipped_modules: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        nodeid = without_secrets(report.nodeid)
        if report.failed:
            self._failed.add(nodeid)
        elif report.skipped:
            self._skipped.add(nodeid)
        elif report.passed and report.when == "call":
            self.passed.add(nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        # Under -k or -m nobody can say whether its tests would have been selected.
        if report.skipped and not self._selects_by_name:
            self._skipped_modules.add(report.nodeid)

    def ran_whole(self) -> set[str]:
        """The tests that passed, and the files that they import."""
        tests = self.passed - self._failed
        files = set(map(module_of, tests))
        # Paths on the command line change which conftest.py files load first, and so their rows.
        folders = (folder for file in files for folder in PurePosixPath(file).parents)
        conftests = {str(folder / "conftest.py") for folder in folders if not self._has_paths}
        return tests | files | conftests

    def not_compared(self, tests: list[Result], recorded: set[str]) -> Iterator[str]:
        """A line for each kind of test that is among the `recorded`, and was not compared."""
        measured = {test["nodeid"] for test in tests}
        compared = {
            test["nodeid"]
            for test in tests
            if any(section["baseline"] for section in (test, *test["phases"], *test["fixtures"]))
        }
        open_ones = recorded - compared - self._failed
        if opted_out := sorted(open_ones & self.passed & measured):
            yield (
                f"not compared, though they have a baseline: {some_of(opted_out)}; "
                "drop baseline=False, or delete their entries"
            )
        in_modules = {nodeid for nodeid in open_ones if module_of(nodeid) in self._skipped_modules}
        if skipped := sorted(open_ones & self._skipped - self.passed | in_modules):
            yield (
                f"skipped or xfailed with a baseline: {some_of(skipped)}; "
                "make them run, deselect them, or delete their entries"
            )
