"""One run of one measured test, from its setup to its result."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_gpumem.baselines import Store
from pytest_gpumem.checks.failure import Failure, Findings, SectionId
from pytest_gpumem.checks.keywords import Checks
from pytest_gpumem.checks.limits import check_limits
from pytest_gpumem.config.options import Settings
from pytest_gpumem.config.spec import Spec
from pytest_gpumem.data.errors import CheckFailed, size_asked_for
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.results import FIGURES, Outcome, Result, SweepData, Verdict
from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.judge import explain, sections
from pytest_gpumem.judge.gate import NO_BASELINE, Comparison, Filing, Gate, Section, file_under
from pytest_gpumem.measure import environment
from pytest_gpumem.measure.measurement import NO_EXTRAS, Measurement, Needs

if TYPE_CHECKING:
    from pytest_gpumem.measure.meter import Meter
    from pytest_gpumem.measure.section import OpenSection
    from pytest_gpumem.measure.trace import Trace

NOT_MEASURED = "not measured"
OUT_OF_MEMORY = "out of memory"

_KNOWN_BEFORE_TEARDOWN = ("peak", "reserved", "non_torch")


def needs_of(checks: Checks, estimate: Estimate | None) -> Needs:
    if estimate is None and checks.max_reserved is None and checks.max_non_torch is None:
        return NO_EXTRAS
    estimates_non_torch = estimate is not None and estimate.non_torch is not None
    return Needs(
        empty_cache=checks.max_reserved is not None,
        peak_without_workspaces=estimate is not None,
        non_torch=checks.max_non_torch is not None or estimates_non_torch,
    )


def _numbered(name: str, taken: dict[str, int]) -> str:
    """`name` the first time, then `name#2` and so on."""
    taken[name] = taken.get(name, 0) + 1
    return name if taken[name] == 1 else _numbered(f"{name}#{taken[name]}", taken)


class Recording:
    def __init__(self, spec: Spec, settings: Settings, store: Store) -> None:
        self.spec = spec
        self.gate = Gate(spec, settings, store)
        self.test = Section(SectionId(), Measurement(), spec.checks)
        self.phases: list[Section] = []
        self.fixtures: list[Section] = []
        self.sweeps: list[SweepData] = []
        self.unentered_phases: list[str] = []
        self.failures: list[Failure] = []
        self.earlier_breaches: list[Failure] = []
        """Those of the attempts before a rerun."""
        self.obstacle: str | None = None
        """Why the test cannot be measured, if so."""
        self.own_outcome: Outcome = "passed"
        """How the test did, our checks aside."""
        self.ran_to_end = False
        self._settings = settings
        self._meter: Meter | None = None
        self._span: OpenSection | None = None
        self._findings = Findings()  # of the phases and the fixture's assertions
        self._comparison = Comparison()
        self._filing = Filing()
        self._gated = False
        self._hints: dict[str, None] = {}
        self._names: dict[str, int] = {}
        self._open_spans: list[OpenSection] = []
        self._finished = False

    def start(self, meter: Meter) -> None:
        self.test.estimate = self.spec.checks.estimate_for(self.spec.estimate_arguments)
        self._meter = meter
        self._span = meter.open("", needs_of(self.spec.checks, self.test.estimate))
        self.test.measurement = self._span.measurement

    @property
    def running(self) -> bool:
        return self._span is not None and not self._finished

    @property
    def trace(self) -> Trace | None:
        return self._span.trace if self._span else None

    @property
    def breaches_so_far(self) -> list[Failure]:
        return self._findings.failures

    @property
    def meter(self) -> Meter:
        if self._meter is None or self._finished:
            raise RuntimeError(f"this gpumem belongs to {self.spec.nodeid}, which has ended")
        return self._meter

    @contextlib.contextmanager
    def measuring(self, name: str, needs: Needs) -> Iterator[OpenSection]:
        meter = self.meter
        span = meter.open(name, needs)
        self._open_spans.append(span)
        try:
            yield span
        finally:
            if not self._finished:
                self._open_spans.remove(span)
                meter.close(span)

    def suspect_garbage(self) -> None:
        """The test may have dropped a cycle that holds memory, if it holds any."""
        if self._span and any(tally.level > 0 for tally in self._span.tallies.values()):
            self.meter.suspect_garbage()

    def unique_name(self, name: str) -> str:
        return _numbered(name, self._names)

    def add_phase(self, part: Section, span: OpenSection, findings: Findings) -> None:
        self.phases.append(part)
        self.add_findings(findings, span)

    def set_fixtures(self, measurements: list[Measurement]) -> None:
        # An override has the name of the fixture that it wraps.
        names: dict[str, int] = {}
        checks = self.spec.checks.inherited()
        self.fixtures = [
            Section(SectionId("fixture", _numbered(each.name, names)), each, checks)
            for each in measurements
        ]

    def add_findings(self, findings: Findings, span: OpenSection | None = None) -> None:
        if span:
            findings.failures = [self.explained(f, span) for f in findings.failures]
        self._findings += findings

    def assert_now(self, findings: Findings, span: OpenSection | None = None) -> None:
        """As `add_findings`, and stop the test if one failed. Catching that changes nothing."""
        __tracebackhide__ = True
        self.add_findings(findings, span)
        if findings.failures and not self._settings.report_only:
            raise CheckFailed(self.describe(findings.failures))

    def note(self, note: str) -> None:
        self._findings.notes.append(note)

    def ran_out_of_memory(self, error: BaseException) -> Failure | None:
        if not (self._span and self.running):
            return None
        measurement = self.meter.peek(self._span)
        message = (
            f"out of memory: {format_size(size_asked_for(error))} was asked for, after a peak of "
            f"{format_size(measurement.peak)} in {SectionId()}."
        )
        if measurement.trace and (site := measurement.trace["out_of_memory"]):
            message += f"\nAsked for at:\n{explain.describe_site(site, format_size(site['size']))}"
        failure = Failure(
            OUT_OF_MEMORY, SectionId(), "\nHold less at once, or use a larger card.", "peak"
        )
        held = self.explained(failure, self._span).message
        failure = dataclasses.replace(failure, message=message + held)
        self._findings.failures.append(failure)
        return failure

    def judge_call(self) -> list[Failure]:
        """The failures that are certain once the test's body has run."""
        if self._span:
            self.meter.peek(self._span)
        self._judge()
        return self.failures

    def finish(self) -> None:
        """End the measurement, and judge all of it."""
        if self._finished:
            return
        for span in self._open_spans:
            what = SectionId("phase", span.measurement.name)
            self._findings.unchecked.append(f"{what} was not checked: it outlived the test")
            self.meter.abandon(span)
        if self._span:
            self.meter.close(self._span)
        self._finished = True
        known = self.failures
        self._judge()
        self.failures += [failure for failure in known if failure not in self.failures]

    def breaches_to_carry_over(self) -> list[Failure]:
        """What a rerun must not hide: a leak into a cache happens once, even in a flaky attempt."""
        failures = [failure for failure in self.failures if failure.check != OUT_OF_MEMORY]
        if self.own_outcome == "failed":
            findings = check_limits(self.test.measurement, self.spec.checks, SectionId())
            findings += self.gate.compare([dataclasses.replace(self.test)], self._filing, True)
            failures += [f for f in findings.failures if f.figure and f not in failures]
        return failures

    def abandon(self) -> None:
        if self._span and not self._finished:
            for span in [*self._open_spans, self._span]:
                self.meter.abandon(span)
        self._finished = True

    def describe(self, failures: list[Failure]) -> str:
        lines = ["\n\n".join(failure.message for failure in failures)]
        lines += [f"Hint: {hint}." for hint in self._hints]
        if not self._settings.trace and any(f.figure in ("peak", "residual") for f in failures):
            lines.append(explain.rerun_with_trace(self.spec.nodeid, self._settings))
        return "\n".join(lines)

    def result(self, outcome: Outcome) -> Result:
        origin = self.test.measurement.started
        section = sections.section_of(self.test, origin)
        section["notes"] = list(dict.fromkeys([*section["notes"], *self._findings.notes]))
        if changes := self._comparison.environment_changes:
            section["notes"].append(f"since its baseline, {'; '.join(changes)}")
        verdict = self._verdict()
        return {
            **section,
            "nodeid": self.spec.nodeid,
            "path": self.spec.path,
            "line": self.spec.line,
            "model": self.spec.model,
            "quant": self.spec.quant,
            "gpu": self._filing.gpu,
            "gpus_used": self._filing.gpus_used,
            "environment": environment.describe(),
            "verdict": verdict,
            "outcome": outcome,
            "gated": self._gated and verdict in ("passed", "failed"),
            "recordable": self._complete
            and self.test.measurement.residual is not None
            and all(failure.check == "baseline" for failure in self.failures),
            "phases": [
                sections.section_of(part, origin)
                for part in sorted(self.phases, key=lambda part: part.measurement.started)
            ],
            "fixtures": [
                sections.section_of(part, origin) for part in self.fixtures if not part.idle
            ],
            "sweeps": self.sweeps,
            "timeline": sections.timeline_of(self.test.measurement),
            "failures": [failure.to_data() for failure in self.failures],
            "hints": list(self._hints),
        }

    @property
    def _complete(self) -> bool:
        """A test that stopped early has figures, but they compare with nothing."""
        return self.ran_to_end and self.own_outcome == "passed"

    def _judge(self) -> None:
        parts = [self.test, *self.phases, *self.fixtures]
        findings = Findings()
        findings += self._findings
        obstacle = self.obstacle or self.test.measurement.unknown.get("peak")
        if self._meter and self._span and not obstacle:
            self._filing = file_under(parts, self._meter.card_names())
            if self._complete:
                findings += self._judge_measured(parts, self._span)
            elif self.own_outcome == "skipped" and self.test.measurement.failed_allocations:
                findings += self.gate.check_skipped_for_room(self.test, self._filing)
        if obstacle and self.own_outcome == "passed":
            findings.unchecked = [f"{NOT_MEASURED}: {obstacle}"]

        self._gated = findings.checked
        self.test.notes = list(
            dict.fromkeys([*self.test.notes, *findings.notes, *findings.unchecked])
        )
        self.failures = findings.failures
        self.failures += [f for f in self.earlier_breaches if f not in findings.failures]
        if self._settings.strict:
            self.failures += [
                Failure("strict", SectionId(), f"{why}.\n--gpumem-strict fails that.", subject=why)
                for why in findings.unchecked
            ]

    def _judge_measured(self, parts: list[Section], span: OpenSection) -> Findings:
        findings = self.gate.check(self.test, FIGURES if self._finished else _KNOWN_BEFORE_TEARDOWN)
        self._comparison = self.gate.compare(parts, self._filing, self._finished)
        findings += self._comparison
        for name in self.unentered_phases if self._finished else ():
            message = f"phase {name!r} measured nothing.\nWrite `with gpumem.phase({name!r}):`."
            findings.failures.append(Failure("phase", SectionId(), message, subject=name))
        findings.checked |= self._settings.update_baselines and self.spec.checks.baseline
        if not findings.failures:
            return findings
        by_place = {part.place: part for part in parts}
        findings.failures = [self.explained(f, span, by_place[f.place]) for f in findings.failures]
        changes = self._comparison.environment_changes
        if changes and any(failure.figure for failure in self._comparison.failures):
            self._hints[f"since the baseline was recorded, {'; '.join(changes)}"] = None
        return findings

    def explained(
        self, failure: Failure, span: OpenSection, part: Section | None = None
    ) -> Failure:
        if failure.figure is None:
            return failure
        measurement = part.measurement if part else span.measurement
        self._hints.update(dict.fromkeys(explain.hints(measurement, failure.check)))
        trace = None if explain.AWAITS_BACKWARD in self._hints else span.trace
        if trace and trace.awaits_backward():
            self._hints[explain.AWAITS_BACKWARD] = None
        failure = explain.with_sites(failure, measurement, part.record if part else None)
        return explain.with_processes(failure, measurement)

    def _verdict(self) -> Verdict:
        # A strict run fails "no baseline" and "not measured", but they keep their names.
        breaches = [
            f for f in self.failures if not f.subject.startswith((NO_BASELINE, NOT_MEASURED))
        ]
        if self.test.measurement.peak is None:
            return "not measured"
        if breaches or self.own_outcome in ("failed", "xfailed"):
            return "failed"
        if not self._complete:
            return "not measured"
        return "no baseline" if self._comparison.missing else "passed"
