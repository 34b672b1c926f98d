"""The hooks around each test, in whichever process runs it. Registered only if one is measured."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator
from contextlib import ExitStack, nullcontext
from types import TracebackType
from typing import Any, Literal, cast

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.api.announcer import Announcer
from pytest_gpumem.api.fixture import GpuMem
from pytest_gpumem.api.in_child import ChildGpuMem
from pytest_gpumem.api.progress import Progress
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.checks.failure import Failure, Findings
from pytest_gpumem.checks.keywords import KeywordError
from pytest_gpumem.config import marker
from pytest_gpumem.config.options import Settings
from pytest_gpumem.config.spec import spec_of
from pytest_gpumem.data.errors import CheckFailed, is_out_of_memory, size_asked_for
from pytest_gpumem.data.log import log
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import Outcome, with_notes
from pytest_gpumem.hooks import simulated_values, snapshots, variation
from pytest_gpumem.hooks.instruments import Instruments
from pytest_gpumem.hooks.judging import Judging
from pytest_gpumem.hooks.leftovers import release, without_fixture_values
from pytest_gpumem.hooks.surroundings import SurroundingsOfItem
from pytest_gpumem.hooks.wide_fixtures import Instance
from pytest_gpumem.judge import explain
from pytest_gpumem.judge.result import result_of
from pytest_gpumem.judge.verdict import Judgement, Preview, judge, preview
from pytest_gpumem.measure.children import hook
from pytest_gpumem.measure.heap.tracebacks import drop_last_traceback
from pytest_gpumem.simulator.values import events, restart_budget

_NOT_MARKED = "pytest_gpumem.current() works only inside a test that has the gpumem marker"

_breaches_key = pytest.StashKey[list[Failure]]()


@dataclasses.dataclass
class _Run:
    """What the hooks keep about the measured test that is running."""

    item: pytest.Item
    recording: Recording
    announcer: Announcer
    gpumem: GpuMem
    checkpoint: events.Checkpoint
    stage: Literal["setup", "call", "called", "teardown"] = "setup"
    outcome: Outcome = "passed"
    """What pytest has shown."""
    pid: int = dataclasses.field(default_factory=os.getpid)
    preview: Preview | None = None
    judgement: Judgement | None = None
    tracebacks: list[TracebackType] = dataclasses.field(default_factory=list)
    fixtures: list[Instance] = dataclasses.field(default_factory=list)
    surroundings: SurroundingsOfItem | None = None
    asked_for: int = 0
    """By an allocation that ran out of memory."""
    process_group: ExitStack = dataclasses.field(default_factory=ExitStack)


class Runner:
    current: Runner | None = None
    """The innermost session's, for `pytest_gpumem.current()`."""

    def __init__(
        self, config: pytest.Config, settings: Settings, instruments: Instruments, judging: Judging
    ) -> None:
        self._config = config
        self._settings = settings
        self._instruments = instruments
        self._judging = judging
        self._run: _Run | None = None
        self._pid = os.getpid()
        outer, Runner.current = Runner.current, self
        config.add_cleanup(lambda: setattr(Runner, "current", outer))

    @property
    def runs_a_test_here(self) -> bool:
        """A test's fork inherits this object, and is a child all the same."""
        return self._pid == os.getpid() or bool(self._run and self._run.pid == os.getpid())

    def gpumem(self, item: pytest.Item | None = None) -> GpuMem:
        """The running test's object.

        A test that asks for the fixture through `getfixturevalue` was not known to need measuring,
        so its measuring starts here.
        """
        __tracebackhide__ = True
        if self._run is None and item is not None:
            self._begin(item).stage = "called"
        if self._run is None:
            raise pytest.UsageError(_NOT_MARKED)
        self._require_gpu(self._run)
        return self._run.gpumem

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if self._run:  # interrupted
                self._run.process_group.close()
                self._run.recording.abandon()
                self._run = None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # Called after the skip marks are evaluated and before any fixture.
        __tracebackhide__ = True
        if marker.is_measured(item):
            run = self._begin(item)
            spec = run.recording.spec
            if marker.uses_fixture(item) or spec.gpus or spec.world_size:
                self._require_gpu(run)
            if spec.world_size:
                run.process_group.enter_context(simulator.one_rank(spec.world_size, spec.rank))
        restart_budget()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope != "function" and not self._run and not self._instruments.obstacle():
            drop_last_traceback()
        if (wide := self._instruments.wide_fixtures) is None:
            return (yield)
        wide.before_any_setup(fixturedef, request)
        if request.scope == "function":
            return (yield)
        try:
            with wide.measuring(fixturedef, request):
                restart_budget()
                return (yield)
        finally:
            restart_budget()
            # Added last, so run first: before the fixture's own teardown.
            request.addfinalizer(lambda: self._before_wide_teardown(fixturedef))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if self._run:
            self._run.stage = "call"
        try:
            yield
        finally:
            if self._run:
                self._run.stage = "called"
        # unittest keeps a test's failure for pytest to pick up later.
        if (run := self._run) and not getattr(item, "_excinfo", None):
            run.recording.attempt.ran_to_end = True
            run.recording.attempt.reasons_to_vary = variation.causes(item)
            self._attach_fixtures(run)
            run.recording.catch_up()
            run.announcer.raise_new(self._preview(run).failures)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if (run := self._run) is None:
            return (yield)
        run.stage, attempt = "teardown", run.recording.attempt
        try:
            yield
        finally:
            self._finish(run)
        run.judgement = self._judge(run)
        if attempt.completed or attempt.own_outcome == "skipped":
            run.announcer.raise_new(run.judgement.failures)
        elif attempt.own_outcome == "xfailed" and not run.item.get_closest_marker("xfail"):
            run.announcer.raise_new([f for f in run.judgement.failures if f.check == "baseline"])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        crash = getattr(report.longrepr, "reprcrash", None)
        if crash and call.excinfo and isinstance(call.excinfo.value, CheckFailed):
            crash.message = crash.message.partition("\n")[0]  # in CI, pytest would repeat it all
        if run := self._run:
            self._observe(run, report, call.excinfo.value if call.excinfo else None)
            if report.when == "teardown":
                self._attach_result(run, report)
                self._run = None
        return report

    def _begin(self, item: pytest.Item) -> _Run:
        recording = Recording(spec := spec_of(item), self._judging.non_torch_allowance)
        announcer = Announcer(recording, self._settings)
        gpumem = GpuMem(recording, announcer, Progress(self._config))
        run = self._run = _Run(item, recording, announcer, gpumem, events.checkpoint())
        recording.attempt.earlier_breaches = item.stash.get(_breaches_key, ())
        recording.attempt.obstacle = self._instruments.obstacle(spec.gpus, spec.world_size)
        if (meter := self._instruments.meter) and not recording.attempt.obstacle:
            drop_last_traceback()
            if log_records := self._instruments.log_records:
                log_records.begin_test(item)
            run.surroundings = SurroundingsOfItem(item, self._instruments)
            try:
                recording.start(meter, run.surroundings)
            except KeywordError as error:
                raise pytest.UsageError(f"gpumem marker of {item.nodeid}: {error}") from None
        return run

    def _require_gpu(self, run: _Run) -> None:
        __tracebackhide__ = True
        if obstacle := run.recording.attempt.obstacle:
            run.announcer.raise_new(self._preview(run).failures)
            raise pytest.skip.Exception(f"gpumem: {obstacle}", _use_item_location=True)

    def _preview(self, run: _Run) -> Preview:
        attempt = run.recording.attempt
        baseline = self._judging.baseline_of(attempt, events.since(run.checkpoint).notes)
        run.preview = preview(attempt, baseline, self._judging.policy)
        run.announcer.examination = run.preview.examination
        self._look_for_who_starved_it(run)
        if attempt.completed and any(failure.figure for failure in run.preview.failures):
            run.recording.look_for_unused_graphs(run.recording.whole)
        return run.preview

    def _judge(self, run: _Run) -> Judgement:
        attempt = run.recording.attempt
        simulated = events.since(run.checkpoint)
        for note in simulated.notes_with_places() if self._settings.trace else simulated.notes:
            run.recording.note(Note("simulator", text=note))
        baseline = self._judging.baseline_of(attempt, simulated.notes)
        if state := self._instruments.state:
            attempt.borrowers = state.borrowers()
        judgement = judge(attempt, baseline, self._judging.policy, run.preview)
        self._look_for_who_starved_it(run)
        if (
            attempt.is_measured_whole
            and attempt.test.wants_baseline
            and (gpu := baseline.filing.gpu)
        ):
            for fixture in run.fixtures:
                fixture.users.append((attempt.identity.nodeid, gpu))
                if baseline.entries or not (fixture.answerable and fixture.answerable[1].entries):
                    fixture.answerable = attempt, baseline
        if state:
            state.lend(judgement.borrowed, attempt.identity.nodeid)
        if attempt.completed and any(failure.figure for failure in judgement.failures):
            run.recording.look_for_unused_graphs(run.recording.whole)
        return judgement

    def _attach_fixtures(self, run: _Run) -> None:
        if (wide := self._instruments.wide_fixtures) and run.recording.running:
            run.fixtures = wide.used_by(run.item)
            for fixture in run.fixtures:
                fixture.is_used = True
            if run.fixtures or run.recording.attempt.fixtures:
                run.recording.set_fixtures([fixture.setup for fixture in run.fixtures])

    def _look_for_who_starved_it(self, run: _Run) -> None:
        attempt = run.recording.attempt
        sections = (attempt.test, *attempt.fixtures)
        if run.surroundings and any(each.measurement.failed_allocations for each in sections):
            hint = run.surroundings.starved_by(attempt.test.measurement, run.asked_for)
            attempt.hints += [hint] if hint and hint not in attempt.hints else []

    def _before_wide_teardown(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        run = self._run
        if run and run.stage == "teardown":
            self._finish(run)
        if wide := self._instruments.wide_fixtures:
            wide.begin_teardown(fixturedef, bool(run and run.recording.running))

    def _finish(self, run: _Run) -> None:
        run.process_group.close()
        if not run.recording.running:
            return
        if wide := self._instruments.wide_fixtures:
            wide.resume_test()
        self._attach_fixtures(run)
        release(run.item, run.tracebacks)
        with without_fixture_values(run.item) if run.recording.may_hold_memory else nullcontext():
            try:
                run.item.ihook.pytest_gpumem_release(item=run.item)
            finally:
                run.recording.finish()
        if state := self._instruments.state:
            measurement = run.recording.attempt.test.measurement
            state.name(measurement.blocks_left(), run.item.nodeid)
            changes = (step["non_torch"].change for step in measurement.totals.values())
            if (size := max(changes, default=0)) > 0:
                state.left_outside_torch[run.item.nodeid] = size
            state.name_pinned(measurement, run.item.nodeid)

    def _observe(self, run: _Run, report: pytest.TestReport, error: BaseException | None) -> None:
        attempt = run.recording.attempt
        if error and error.__traceback__ and report.when == "call":
            run.tracebacks.append(error.__traceback__)
        is_subtest = run.stage == "call" and report.when == "call"
        if report.passed and report.when == "call" and run.stage == "called":
            attempt.ran_to_end = True  # for a test that was already running when we were asked
        if report.passed or (is_subtest and report.skipped):
            return
        outcome: Outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
        if run.outcome != "failed":
            run.outcome = outcome
        if report.when == "call" and not is_subtest and not attempt.ran_to_end:
            self._show_deferred(run, report, error)
        if isinstance(error, CheckFailed):
            return
        if report.when == "teardown":
            attempt.teardown_outcome, run.judgement = outcome, None
        elif attempt.own_outcome != "failed":
            attempt.own_outcome = outcome
        if error and is_out_of_memory(error) and run.recording.running:
            self._show_out_of_memory(run, report, error)
        if report.failed and (advice := simulated_values.advice(run.checkpoint)):
            report.sections.append(("gpumem", advice))

    def _show_deferred(self, run: _Run, report: pytest.TestReport, error: object) -> None:
        """Breaches that were waiting for the end of a test that never got there."""
        told = error.failures if isinstance(error, CheckFailed) else ()
        breaches = (f for f in self._preview(run).failures if f.figure and f not in told)
        if waiting := list(breaches):
            report.sections.append(("gpumem", run.announcer.describe(waiting)))

    def _show_out_of_memory(
        self, run: _Run, report: pytest.TestReport, error: BaseException
    ) -> None:
        recording = run.recording
        recording.catch_up()
        recording.look_for_unused_graphs(recording.whole, ran_out=True)
        self._attach_fixtures(run)
        run.asked_for = size_asked_for(error) or 0
        self._look_for_who_starved_it(run)
        failure = explain.out_of_memory(recording.attempt.test.measurement, size_asked_for(error))
        recording.attempt.findings.append(Findings([failure]))
        report.sections.append(("gpumem", run.announcer.describe([failure])))

    def _attach_result(self, run: _Run, report: pytest.TestReport) -> None:
        item, recording = run.item, run.recording
        recording.finish()
        judgement = run.judgement or self._judge(run)  # a teardown that failed was not judged
        if judgement.lasting_breaches:
            item.stash[_breaches_key] = list(judgement.lasting_breaches)
        environment = self._judging.policy.environment
        result = result_of(recording.attempt, judgement, run.outcome, environment)
        trace = recording.whole.trace if recording.whole else None
        if trace and trace.recent and (judgement.failures or run.outcome == "failed"):
            result = with_notes(result, last=[snapshots.save(item, trace)])
        log.debug("%s: %s, with a peak of %s B", item.nodeid, judgement.verdict, result["peak"])
        report.gpumem = result  # type: ignore[attr-defined]


def current() -> GpuMem:
    """The `gpumem` fixture's object, for marked tests that cannot take fixtures.

    In a test's child process it offers `phase` alone.
    """
    __tracebackhide__ = True
    if hook.is_tracked() and not (Runner.current and Runner.current.runs_a_test_here):
        return cast(GpuMem, ChildGpuMem())
    if Runner.current is None:
        raise pytest.UsageError(_NOT_MARKED)
    return Runner.current.gpumem()
