"""Measures and judges one point of a search."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pytest_gpumem.api import profiles
from pytest_gpumem.api.calls import crash_in, measure_call
from pytest_gpumem.api.kept import Keeper, breach_beside
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.api.search.space import call_text, fresh, label_of
from pytest_gpumem.api.sweep import Point
from pytest_gpumem.checks import table
from pytest_gpumem.checks.failure import NOTHING, Failure, Findings, combined, failed
from pytest_gpumem.checks.keywords import resolve_estimate
from pytest_gpumem.checks.section import Circumstances, Keywords, Section, SectionId
from pytest_gpumem.data.errors import CheckFailed, is_out_of_memory, size_asked_for
from pytest_gpumem.data.figures import FIGURES
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import MiB, format_size
from pytest_gpumem.measure.measurement import Measurement, Needs

if TYPE_CHECKING:
    from pytest_gpumem.measure.section import OpenSection

ALLOWANCES = {"max_undershoot", "max_overshoot"}
"""The keywords that only qualify an estimate, and are no limit by themselves."""


class CallFailed(RuntimeError):
    """The function under search raised, or a process crashed under it."""


@dataclass(frozen=True)
class Trial:
    point: Point
    findings: Findings
    score: float
    """The largest share that it used of any limit."""
    opened: OpenSection | None
    """Kept only for a breach, since a trace is large."""

    @property
    def breaks(self) -> bool:
        return bool(self.findings.failures)

    @property
    def breaks_alone(self) -> bool:
        """Otherwise it takes earlier points to show the breach."""
        return any(failure.code != "beside_kept_memory" for failure in self.findings.failures)


class Trials:
    """Each is a phase with no baseline: which points are tried depends on what the code does."""

    def __init__(
        self, name: str, recording: Recording, fn: Callable[..., object], checks: Keywords
    ) -> None:
        self.done: list[Trial] = []
        self._name, self._recording, self._fn, self._checks = name, recording, fn, checks
        self._circumstances = Circumstances(
            FIGURES, recording.attempt.gpus, recording.non_torch_allowance
        )
        self._left: Counter[int] = Counter()  # by the points so far, on each device
        self.keepers: list[Keeper] = []
        self._grown_by_tests = recording.surroundings.growth_of_fixtures()
        self._has_breach = False

    def run(self, arguments: dict[str, Any]) -> Trial:
        __tracebackhide__ = True
        recording, checks = self._recording, self._checks
        estimate = resolve_estimate(checks, {**recording.spec.estimate_arguments, **arguments})
        label = ",".join(f"{name}={label_of(value)}" for name, value in arguments.items())
        name = recording.unique_name(f"{self._name}[{label}]")

        needs = table.needs_of(checks, estimate)
        left_by_others = max(self._left.values(), default=0)
        opened, needed, size_is_known = self._measure(name, needs, arguments)
        measurement = opened.measurement
        self._set_leftovers_aside(measurement)
        section = Section(SectionId("phase", name), measurement, checks, estimate, needed)
        section = profiles.without_padding(section)
        findings = table.check_keywords(section, self._circumstances)
        if needed is not None and not findings.failures:
            crowded = size_is_known and needed <= left_by_others
            findings = _crowded_out(section, left_by_others) if crowded else _ran_out(section)

        if needed is None and not (findings.failures or self._has_breach):
            findings = combined([findings, self._check_beside_others(section)])
        self._has_breach |= bool(findings.failures)
        self.keepers = [keeper for keeper in self.keepers if keeper.size]
        if blocks := measurement.blocks_left():
            self.keepers.append(Keeper(arguments, blocks, section.estimate))
        # The search reports a breach once, so the judge is given nothing to hold the point to.
        shown = section.estimate if needed is None else None
        recording.attempt.phases.append(
            replace(section, keywords={"baseline": False}, estimate=shown)
        )
        point = Point(arguments, measurement, section.estimate, needed)
        trial = Trial(point, findings, _score(section), opened if findings.failures else None)
        self.done.append(trial)
        if not trial.breaks and (crash := crash_in(measurement)):
            raise CallFailed(f"{call_text(self._fn, arguments)} was not measured: {crash}")
        return trial

    def _check_beside_others(self, section: Section) -> Findings:
        __tracebackhide__ = True
        if failure := breach_beside(section, self.keepers):
            return failed(failure)
        if self._grown_by_tests and breach_beside(section, self.keepers, self._grown_by_tests):
            raise CheckFailed(str(self._recording.surroundings.ask_for_fresh_fixtures()))
        return NOTHING

    def _measure(
        self, name: str, needs: Needs, arguments: dict[str, Any]
    ) -> tuple[OpenSection, int | None, bool]:
        """Also the least that it needed if it ran out, and whether that includes what failed."""
        __tracebackhide__ = True
        other_error, size_is_known = None, False

        def call() -> object:
            nonlocal other_error, size_is_known
            try:
                return self._fn(**fresh(arguments))
            except Exception as error:
                if is_out_of_memory(error):
                    size_is_known = size_asked_for(error) is not None
                    raise
                # A client has an error of its own for a server that ran out. The figures tell.
                other_error = error
                return None

        opened, needed = measure_call(self._recording, name, needs, call)
        try:
            if other_error is not None and needed is None:
                raise CallFailed(
                    f"{call_text(self._fn, arguments)} raised "
                    f"{type(other_error).__name__}: {other_error}"
                ) from other_error
        finally:
            other_error = None  # its traceback holds the call's tensors, and this frame
        return opened, needed, size_is_known

    def _set_leftovers_aside(self, measurement: Measurement) -> None:
        """A point that frees an earlier one's result must not seem smaller for it. What stays
        beside it is charged apart, so that a point's figures are those of that call alone."""
        own_left: Counter[int] = Counter()
        for block in measurement.blocks_left():
            own_left[block.device] += block.size
        is_set_aside = any(size > 0 for size in self._left.values())
        for device, figures in measurement.devices.items():
            inherited = max(self._left[device], 0)
            self._left[device] += figures.residual or 0
            own: Mapping[str, int | None] = {
                "peak": figures.own_peak,
                "peak_without_workspaces": figures.own_peak,
                "residual": own_left[device],
            }
            corrected: dict[str, Any] = {
                name: max(size, min(size + inherited, own_size))
                for name, own_size in own.items()
                if own_size is not None and (size := getattr(figures, name)) is not None
            }
            if figures.total is not None and figures.peak is not None:
                peak = corrected.get("peak", figures.peak)
                corrected["total"] = figures.total - figures.peak - inherited + peak
            measurement.devices[device] = replace(figures, **corrected)
        if is_set_aside:  # so a note on what the dip does to the figures would be wrong
            measurement.coded_notes = [n for n in measurement.coded_notes if n.code != "dipped"]
        if (measurement.residual or 0) > MiB:
            measurement.coded_notes.append(Note("trial_kept_memory"))


def _crowded_out(section: Section, left_by_others: int) -> Findings:
    why = f"it ran out of memory, with {format_size(left_by_others)} left by earlier points"
    return Findings(unchecked=[Note("section_not_checked", section=section.id, reason=why)])


def _ran_out(section: Section) -> Findings:
    """Nobody knows how far it would have gone, so it is the worst case whatever it had reached."""
    check = next(name for name in section.keywords if name not in ALLOWANCES)
    cause = Note("ran_out_in_search", section=section.id, check=check)
    return failed(Failure(check, section.id, cause, "peak"))


def _score(section: Section) -> float:
    measurement, estimate = section.measurement, section.estimate
    shares = []
    for device, figures in measurement.devices.items():
        pairs = [(getattr(figures, name), section.keywords.get(f"max_{name}")) for name in FIGURES]
        if estimate:
            expected = estimate.for_device(device)
            pairs.append((figures.peak_without_workspaces, expected.peak))
            pairs.append((figures.non_torch, expected.non_torch))
        shares += [(used or 0) / max(limit, 1) for used, limit in pairs if limit is not None]
    if section.needed_at_least is not None:
        limit = estimate.peak if estimate else section.keywords.get("max_peak")
        shares += [section.needed_at_least / max(limit, 1)] if limit is not None else []
    return float(max(shares, default=measurement.peak or 0))
