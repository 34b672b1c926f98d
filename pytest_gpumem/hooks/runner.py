"""The hooks around each test, in whichever process runs it. Registered only if one is measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from types import TracebackType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.api.fixture import GpuMem
from pytest_gpumem.api.progress import Progress
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.baselines import Store
from pytest_gpumem.checks.failure import Failure
from pytest_gpumem.checks.keywords import KeywordError
from pytest_gpumem.config import marker
from pytest_gpumem.config.options import Settings
from pytest_gpumem.config.spec import spec_of
from pytest_gpumem.data.errors import CheckFailed, is_out_of_memory
from pytest_gpumem.data.results import Outcome
from pytest_gpumem.hooks import snapshots
from pytest_gpumem.hooks.leftovers import drop_last_traceback, release
from pytest_gpumem.hooks.wide_fixtures import WideFixtures
from pytest_gpumem.measure.children.tracker import ChildTracker
from pytest_gpumem.report.junit import junit_properties
from pytest_gpumem.simulator.values import events, restart_budget

if TYPE_CHECKING:
    from pytest_gpumem.measure.meter import Meter

_TRY_SIMULATING = "--gpumem-simulate=a100-40gb runs it on a simulated one"
_NOT_MARKED = "pytest_gpumem.current() works only inside a test that has the gpumem marker"
_READ_SKIPPED_VALUE = (
    "This test read a value that the simulator had skipped, and saw zeros in its place. "
    "If it depends on that value, raise --gpumem-value-limit."
)
_READ_UNCOMPUTED_VALUE = (
    "This test read a value after work that the simulator cannot compute at any value limit ({}). "
    "If it depends on that work's result, run it on a real GPU."
)

_breaches_key = pytest.StashKey[list[Failure]]()


@dataclasses.dataclass
class _Run:
    """What the hooks keep about the measured test that is running."""

    item: pytest.Item
    recording: Recording
    gpumem: GpuMem
    checkpoint: events.Checkpoint
    stage: str = "setup"
    outcome: Outcome = "passed"
    shown: list[Failure] = dataclasses.field(default_factory=list)
    tracebacks: list[TracebackType] = dataclasses.field(default_factory=list)


class Runner:
    current: Runner | None = None
    """The innermost session's, for `pytest_gpumem.current()`."""

    def __init__(self, config: pytest.Config, settings: Settings, store: Store) -> None:
        self._config = config
        self._settings = settings
        self._store = store
        self._tracker = (
            ChildTracker()
        )  # now, since a child may outlive the unmarked test that starts it
        config.add_cleanup(self._tracker.close)
        self._meter: Meter | None = None
        self._wide: WideFixtures | None = None
        self._run: _Run | None = None
        outer, Runner.current = Runner.current, self
        config.add_cleanup(lambda: setattr(Runner, "current", outer))

    def gpumem(self, item: pytest.Item | None = None) -> GpuMem:
        """The running test's object. An `item` that is not yet measured is from now on."""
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
                self._run.recording.abandon()
                self._run = None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # Called after the skip marks are evaluated and before any fixture.
        __tracebackhide__ = True
        if marker.is_measured(item):
            run = self._begin(item)
            if marker.uses_fixture(item) or run.recording.spec.gpus:
                self._require_gpu(run)
        restart_budget()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope != "function" and not self._run and self._obstacle() is None:
            drop_last_traceback()
        if self._wide is None:
            return (yield)
        self._wide.before_any_setup(fixturedef, request)
        if request.scope == "function":
            return (yield)
        try:
            with self._wide.measuring(fixturedef, request):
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
            run.recording.ran_to_end = True
            self._attach_fixtures(run)
            self._raise(run, run.recording.judge_call())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if (run := self._run) is None:
            return (yield)
        run.stage = "teardown"
        try:
            yield
        finally:
            self._finish(run)
        own_outcome = run.recording.own_outcome
        if own_outcome == "skipped" or (own_outcome == "passed" and run.recording.ran_to_end):
            self._raise(run, run.recording.failures)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if run := self._run:
            self._observe(run, report, call.excinfo.value if call.excinfo else None)
            if report.when == "teardown":
                self._attach_result(run, report)
                self._run = None
        return report

    def _obstacle(self) -> str | None:
        from pytest_gpumem.measure import allocator, cards, meter  # they import torch

        if not cards.visible():
            return f"{cards.why_none()}; {_TRY_SIMULATING}"
        obstacle = allocator.blind_spot()
        if obstacle is None and self._meter is None:
            simulation = simulator.active()
            self._meter = meter.Meter(
                self._tracker,
                context_bytes=simulation.card.context_bytes if simulation else None,
                trace_root=self._settings.root if self._settings.trace else None,
            )
            self._wide = WideFixtures(self._meter)
        return obstacle

    def _begin(self, item: pytest.Item) -> _Run:
        spec = spec_of(item)
        recording = Recording(spec, self._settings, self._store)
        gpumem = GpuMem(recording, Progress(self._config))
        run = self._run = _Run(item, recording, gpumem, events.checkpoint())
        recording.earlier_breaches = item.stash.get(_breaches_key, [])

        recording.obstacle = self._obstacle()
        if self._meter and not recording.obstacle:
            visible = len(self._meter.card_names())
            if spec.gpus and spec.gpus > visible:
                recording.obstacle = (
                    f"it needs {spec.gpus} GPUs and sees {visible}; "
                    f"--gpumem-simulate=a100-40gb:{spec.gpus} runs it on simulated ones"
                )
                return run
            drop_last_traceback()
            try:
                recording.start(self._meter)
            except KeywordError as error:
                raise pytest.UsageError(f"gpumem marker of {item.nodeid}: {error}") from None
        return run

    def _require_gpu(self, run: _Run) -> None:
        __tracebackhide__ = True
        if obstacle := run.recording.obstacle:
            self._raise(run, run.recording.judge_call())
            raise pytest.skip.Exception(f"gpumem: {obstacle}", _use_item_location=True)

    def _raise(self, run: _Run, failures: list[Failure]) -> None:
        fresh = [failure for failure in failures if failure not in run.shown]
        if fresh and not self._settings.report_only:
            run.shown += fresh
            raise CheckFailed(run.recording.describe(fresh), pytrace=False)

    def _attach_fixtures(self, run: _Run) -> None:
        if self._wide and run.recording.running:
            used = self._wide.used_by(run.item)
            if used or run.recording.fixtures:
                run.recording.set_fixtures(used)

    def _before_wide_teardown(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        run = self._run
        if run and run.stage == "teardown":
            self._finish(run)
        if self._wide:
            self._wide.begin_teardown(fixturedef, bool(run and run.recording.running))

    def _finish(self, run: _Run) -> None:
        if run.recording.running:
            if self._wide:
                self._wide.end_teardown()
            self._attach_fixtures(run)
            release(run.item, run.tracebacks)
        run.recording.finish()

    def _observe(self, run: _Run, report: pytest.TestReport, error: BaseException | None) -> None:
        recording = run.recording
        if error and error.__traceback__ and report.when == "call":
            run.tracebacks.append(error.__traceback__)
        is_subtest = run.stage == "call" and report.when == "call"
        if report.passed and report.when == "call" and run.stage == "called":
            recording.ran_to_end = True  # for a test that was already running when we were asked
        if report.passed or (is_subtest and report.skipped):
            return
        outcome: Outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
        if run.outcome != "failed":
            run.outcome = outcome
        if report.when == "call" and not is_subtest and not recording.ran_to_end:
            self._show_deferred(run, report, error)
        if isinstance(error, CheckFailed):
            return
        if recording.own_outcome != "failed":
            recording.own_outcome = outcome
        if error and is_out_of_memory(error) and (failure := recording.ran_out_of_memory(error)):
            report.sections.append(("gpumem", recording.describe([failure])))
        if report.failed and (activity := events.since(run.checkpoint)).read_skipped_value:
            causes = ", ".join(activity.not_computable)
            advice = _READ_UNCOMPUTED_VALUE.format(causes) if causes else _READ_SKIPPED_VALUE
            report.sections.append(("gpumem", advice))

    def _show_deferred(self, run: _Run, report: pytest.TestReport, error: object) -> None:
        """Breaches that were waiting for the end of a test that never got there."""
        if waiting := [f for f in run.recording.breaches_so_far if f.message not in str(error)]:
            report.sections.append(("gpumem", run.recording.describe(waiting)))

    def _attach_result(self, run: _Run, report: pytest.TestReport) -> None:
        item, recording = run.item, run.recording
        recording.finish()
        for note in events.since(run.checkpoint).notes:
            recording.note(note)
        trace = recording.trace
        if trace and trace.recent and (recording.failures or run.outcome == "failed"):
            recording.note(snapshots.save(item, trace))
        if breaches := recording.breaches_to_carry_over():
            item.stash[_breaches_key] = breaches
        result = recording.result(run.outcome)
        report.gpumem = result  # type: ignore[attr-defined]
        if getattr(self._config.option, "xmlpath", None):
            report.user_properties += junit_properties(result)


def current() -> GpuMem:
    """The `gpumem` fixture's object, for marked tests that cannot take fixtures."""
    __tracebackhide__ = True
    if Runner.current is None:
        raise pytest.UsageError(_NOT_MARKED)
    return Runner.current.gpumem()
