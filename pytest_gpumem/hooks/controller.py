"""Gathers results from test reports, and writes the baselines and the reports."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.baselines.store import Store
from pytest_gpumem.baselines.update import Changes
from pytest_gpumem.config.options import Settings
from pytest_gpumem.config.stores import Stores
from pytest_gpumem.data.results import Result, Results
from pytest_gpumem.hooks import reporting, simulating
from pytest_gpumem.hooks.gathered import Gathered, in_order
from pytest_gpumem.hooks.left_behind import ROWS
from pytest_gpumem.hooks.outcomes import Outcomes
from pytest_gpumem.hooks.survey import Survey
from pytest_gpumem.hooks.teardowns import TEARDOWNS
from pytest_gpumem.hooks.upkeep import Upkeep, project_name
from pytest_gpumem.judge.teardown import TeardownData, with_teardown
from pytest_gpumem.report import digest, overview, terminal
from pytest_gpumem.report.annotations import github_annotations, run_annotation
from pytest_gpumem.report.junit import junit_properties
from pytest_gpumem.report.markup import log_line
from pytest_gpumem.report.upkeep import change_lines


class Controller:
    def __init__(
        self, config: pytest.Config, settings: Settings, survey: Survey, stores: Stores
    ) -> None:
        self._stores = stores
        self._config = config
        self._settings = settings
        self._survey = survey
        self._results = Gathered()
        self._run: Results | None = None
        """What the reports are to hold, if any are to be written."""
        self._why_failed: list[str] = []
        self._remark: tuple[str, str] | None = None
        """For pytest's own last line: some text, and its colour."""
        self._outcomes = Outcomes(config)
        if settings.strict or settings.update_baselines:
            config.pluginmanager.register(self._outcomes, "gpumem-outcomes")
        self._warnings: list[str] = []
        self._messages: list[str] = []
        self._errors: list[str] = []

    def add_result(self, result: Result) -> None:
        self._results.add(result)

    def add_error(self, error: str) -> None:
        """Fail the run, and say why in the summary."""
        self._errors.append(error)

    def pytest_report_header(self) -> str | None:
        if simulation := simulator.active():
            return f"gpumem: simulating {simulation.count} x {simulation.card.name}"
        return None

    # Before JUnit's own hook. Not in the test's process, since a fault can yet change the result.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        worker = report.node.gateway.id if hasattr(report, "node") else ""
        # Each worker imports every module, but only under --dist=each does it run every test.
        runner = worker if self._config.getoption("dist", "no") == "each" else ""
        if result := getattr(report, "gpumem", None):
            self._results.add(result, runner)
            if getattr(self._config.option, "xmlpath", None):
                report.user_properties = [*report.user_properties, *junit_properties(result)]
        for row in getattr(report, ROWS, ()):
            self._results.add(row, worker)
        for teardown in getattr(report, TEARDOWNS, ()):
            self._add_teardown(teardown, runner, is_shown=report.failed and teardown["was_raised"])

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """For a test that the plugin itself runs again."""
        is_ours = str(report.outcome) == "rerun" and not hasattr(report, "rerun")
        return ("rerun", "R", "RERUN") if is_ours else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec
        shares_our_disk = spec.popen and not spec.chdir and not spec.via
        node.workerinput["gpumem_baselines"] = self._stores.for_worker(shares_our_disk)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._survey.merge(getattr(node, "workeroutput", {}).get("gpumem_survey"))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        tests = self._results.tests()
        if self._survey.usage_errors:
            self._errors += self._survey.usage_errors
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
            return
        refusal = self._survey.why_incomplete(session) if self._settings.prune_baselines else None
        upkeeps = self._upkeeps(tests, pruning=self._settings.prune_baselines and not refusal)
        tests = in_order(test for upkeep in upkeeps for test in upkeep.noted_tests())
        is_verbose = self._config.getoption("verbose", 0) > 0  # absent with -p no:terminal
        for upkeep in upkeeps:
            grown, others = upkeep.messages(is_verbose)
            self._warnings += grown
            self._messages += others
        for result in tests:
            self._config.hook.pytest_gpumem_result(config=self._config, result=result)
        self._change_baselines(tests, upkeeps, refusal)
        if not (self._only_looked() or session.exitstatus == pytest.ExitCode.USAGE_ERROR):
            if reports := self._settings.reports:
                top, facts = self._stores.projects.top, upkeeps[0].checkout.facts(tests)
                unused = [key for each in upkeeps if "json" in reports for key in each.unused(top)]
                self._run = reporting.saved_run(tests, facts, unused, self._settings.root)
            self._say_what_stood_in(tests)
            is_strict = self._settings.strict and not self._settings.report_only
            was_stopped = session.exitstatus == pytest.ExitCode.INTERRUPTED  # which says enough
            self._say_if_nothing_was_gated(tests, is_strict and not was_stopped)
            self._say_what_was_not_gated(tests, upkeeps)
            self._say_which_own_code_is_missing(tests)
            for upkeep in upkeeps:
                errors, messages = upkeep.gone(self._options_for_pruning(), is_verbose)
                self._errors += [*errors, *upkeep.row_errors()]
                grown = upkeep.rename_errors()
                (self._messages if self._settings.report_only else self._errors).extend(grown)
                self._messages += [*messages, *upkeep.missing_libraries()]
                (self._errors if is_strict else self._messages).extend(upkeep.to_record_again())
        self._fail_for_errors(session)

    # The innermost wrapper: after every other plugin has had its say on the exit status and JUnit's
    # file is written, and before the summary is printed.
    @pytest.hookimpl(specname="pytest_sessionfinish", wrapper=True, trylast=True)
    def pytest_sessionfinish_last(self, session: pytest.Session) -> Generator[None, None, None]:
        try:
            yield
        finally:
            self._write_reports(session)

    # Innermost, so that its place in the summary does not depend on when it was registered.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield
        tests = self._results.tests()
        if self._remark:
            _add_to_last_line(terminalreporter, *self._remark)
        if not (tests or self._warnings or self._messages or self._errors):
            return
        terminalreporter.section(terminal.title(tests))
        in_full = self._config.option.verbose > 0
        # A run that only reports is made to be read.
        if in_full or self._settings.report_only:
            lines = terminal.summary_lines(tests, everything=in_full)
        else:
            lines = digest.summary_lines(tests, is_recording=self._settings.update_baselines)
        for line in lines:
            terminalreporter.line(log_line(line))
        for warning in self._warnings:
            terminalreporter.line(log_line(warning), yellow=True, bold=True)
        for message in self._messages:
            terminalreporter.line(log_line(message))
        for line in (line for error in self._errors for line in f"ERROR: {error}".split("\n")):
            terminalreporter.line(log_line(line), red=True, bold=True)
        if os.environ.get("GITHUB_ACTIONS") == "true":
            # GitHub shows only the first ten.
            commands = map(run_annotation, self._why_failed)
            for line in (*commands, *github_annotations(tests, self._settings.root)):
                terminalreporter.line(line)
        terminalreporter.line(f"gpumem: {terminal.counts(tests)}", bold=True)

    def _add_teardown(self, teardown: TeardownData, worker: str, is_shown: bool) -> None:
        fails = not self._settings.report_only
        for nodeid, gpu in dict.fromkeys(map(tuple, teardown["users"])):
            if result := self._results.get(nodeid, gpu, worker):
                self._results.add(with_teardown(result, teardown, fails), worker)
        if fails and not is_shown:
            user = teardown["answerable"][0]
            self._errors += [f"{user}: {failure['message']}" for failure in teardown["failures"]]

    def _upkeeps(self, tests: list[Result], pruning: bool) -> list[Upkeep]:
        """One for each project, the main one first."""
        nodeids = ["", *(self._survey.suite.collected if pruning else ())]
        by_store: dict[Store, list[Result]] = {self._stores.of(nodeid): [] for nodeid in nodeids}
        for test in tests:
            store = self._stores.of(test["nodeid"])
            test["baseline_id"] = store.project.id_of(test["nodeid"])
            test["project"] = project_name(store, self._stores.projects.top)
            by_store.setdefault(store, []).append(test)
        settings, survey = self._settings, self._survey
        return [
            Upkeep(found, settings, survey, store, pruning) for store, found in by_store.items()
        ]

    def _only_looked(self) -> bool:
        options = (
            "collectonly",
            "showfixtures",
            "show_fixtures_per_test",
            "setuponly",
            "setupplan",
        )
        return any(getattr(self._config.option, name, False) for name in options)

    def _change_baselines(
        self, tests: list[Result], upkeeps: list[Upkeep], refusal: str | None
    ) -> None:
        """`refusal` is why this run cannot prune."""
        updating, changes = self._settings.update_baselines, Changes()
        if not (updating or self._settings.prune_baselines):
            return
        ran = self._outcomes.ran_whole() if updating and not self._only_looked() else set()
        for upkeep in upkeeps if updating or not refusal else ():
            upkeep.change_baselines(ran, changes)
        if updating and tests and all(test["peak"] is None for test in tests):
            changes.errors.append("no baseline was recorded, since nothing was measured")
        if refusal:
            changes.errors.append(f"--gpumem-prune-baselines refused: {refusal}")
        self._messages += change_lines(changes)
        self._errors += changes.errors

    def _fail_for_errors(self, session: pytest.Session) -> None:
        if self._errors and session.exitstatus in (
            pytest.ExitCode.OK,
            pytest.ExitCode.NO_TESTS_COLLECTED,
        ):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            is_explained = self._remark and all(t["peak"] is None for t in self._results.tests())
            self._remark = self._remark if is_explained else ("gpumem failed the run", "red")

    def _write_reports(self, session: pytest.Session) -> None:
        if self._run:
            status, here = int(session.exitstatus), self._settings.invocation_dir
            paths, errors = reporting.write_reports(self._run, status, self._errors, self._settings)
            for path in paths:
                shown = path.relative_to(here) if path.is_relative_to(here) else path
                self._messages.append(f"wrote {shown}")
            self._errors += errors
            self._fail_for_errors(session)
        tests = self._results.tests()
        # A run with no part for the plugin is left as it is, and so are pytest's own failures.
        if self._errors or (tests and not session.testsfailed):
            self._why_failed = reporting.why_it_failed(int(session.exitstatus), self._errors, tests)
            reporting.add_to_junit(self._config, self._why_failed)

    def _say_what_stood_in(self, tests: list[Result]) -> None:
        why_not = self._config.stash.get(simulating.cannot_simulate_key, None)
        if why_not and self._survey.has_tests_to_gate:
            is_strict = self._settings.strict and not self._settings.report_only
            is_the_cause = is_strict and not any(test["gated"] for test in tests)
            told = self._errors if is_the_cause else self._messages
            told.append(f"no GPU was found, and none can be simulated: {why_not}")
        if notice := overview.against_notice(tests):
            self._messages.append(notice)

    def _say_what_was_not_gated(self, tests: list[Result], upkeeps: list[Upkeep]) -> None:
        if self._settings.report_only and tests:
            self._messages.append("report-only: no check failed a test")
        if self._settings.strict and not self._settings.update_baselines:
            recorded = {nodeid for upkeep in upkeeps for nodeid in upkeep.recorded()}
            lines = self._outcomes.not_compared(tests, recorded)
            if self._settings.complete and not self._settings.report_only:
                self._errors += [f"--gpumem-complete: {line}" for line in lines]
            else:
                self._messages += lines

    def _options_for_pruning(self) -> list[str]:
        """Those without which another run might not collect the tests, or prune another folder."""
        simulation = simulator.active()
        given = {
            "simulate": simulation and simulation.spec,
            "baselines": self._config.option.gpumem_baselines,
        }
        return [f"--gpumem-{name}={value}" for name, value in given.items() if value]

    def _say_which_own_code_is_missing(self, tests: list[Result]) -> None:
        """No error, since a child may run in another environment, which has the package."""
        names = self._settings.own_code if tests and self._settings.trace else ()
        self._messages += [
            f"gpumem_own_code: {name!r} cannot be imported here; is that the package's name?"
            for name in names
            if name not in sys.modules and not importlib.util.find_spec(name)
        ]

    def _say_if_nothing_was_gated(self, tests: list[Result], is_strict: bool) -> None:
        tests = [test for test in tests if test["kind"] == "test"]
        if any(test["gated"] for test in tests):
            return
        if self._survey.has_tests_to_gate and not any(test["failures"] for test in tests):
            self._remark = "no GPU memory was measured: nothing was gated", "yellow"
            if any(test["peak"] is not None for test in tests):
                self._remark = "gpumem: nothing was gated", "yellow"
        if is_strict and not self._settings.strict_by_ci:
            self._errors.append(
                "--gpumem-strict: this run gated no test; "
                "none was measured and compared with a baseline or a limit"
            )
        # In CI, a job that selects no such test is none of the plugin's business.
        elif is_strict and self._remark and all(test["peak"] is None for test in tests):
            self._errors.append(
                "this run gated no test: all were skipped or not measured, and runs are strict "
                "where CI is set. If this job is meant to have no GPU, pass --gpumem-report-only."
            )


def _add_to_last_line(reporter: Any, text: str, colour: str) -> None:
    """As in "3 passed, nothing was gated in 0.10s". Many people read no other line."""
    build = reporter.build_summary_stats_line

    def with_remark() -> tuple[list[tuple[str, dict[str, bool]]], str]:
        parts, main_colour = build()
        remark = text, {colour: True, "bold": True}
        return [*parts, remark], colour if main_colour == "green" else main_colour

    reporter.build_summary_stats_line = with_remark
