"""Measures and judges one point of a search."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pytest_gpumem.api import profiles
from pytest_gpumem.api.calls import measure_call
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.api.search.space import call_text, fresh, label_of
from pytest_gpumem.api.sweep import Point
from pytest_gpumem.checks import table
from pytest_gpumem.checks.failure import Findings
from pytest_gpumem.checks.keywords import resolve_estimate
from pytest_gpumem.checks.section import Circumstances, Keywords, Section, SectionId
from pytest_gpumem.data.figures import FIGURES
from pytest_gpumem.data.sizes import MiB, format_size
from pytest_gpumem.measure.measurement import Measurement

if TYPE_CHECKING:
    from pytest_gpumem.measure.section import OpenSection


class CallFailed(RuntimeError):
    """The function under search raised. Its own exception is the cause."""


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

    def run(self, arguments: dict[str, Any]) -> Trial:
        __tracebackhide__ = True
        recording, checks = self._recording, self._checks
        estimate = resolve_estimate(checks, {**recording.spec.estimate_arguments, **arguments})
        label = ",".join(f"{name}={label_of(value)}" for name, value in arguments.items())
        name = recording.unique_name(f"{self._name}[{label}]")

        def call() -> object:
            return self._fn(**fresh(arguments))

        try:
            opened, needed = measure_call(recording, name, table.needs_of(checks, estimate), call)
        except Exception as error:
            raise CallFailed(
                f"{call_text(self._fn, arguments)} raised {type(error).__name__}: {error}"
            ) from error
        measurement = opened.measurement
        self._set_leftovers_aside(measurement)
        section = Section(SectionId("phase", name), measurement, checks, estimate, needed)
        section = profiles.without_padding(section)
        findings = table.check_keywords(section, self._circumstances)

        # The search reports a breach once, so the judge is given nothing to hold the point to.
        shown = section.estimate if needed is None else None
        recording.attempt.phases.append(
            replace(section, keywords={"baseline": False}, estimate=shown)
        )
        point = Point(arguments, measurement, section.estimate, needed)
        trial = Trial(point, findings, _score(section), opened if findings.failures else None)
        self.done.append(trial)
        return trial

    def _set_leftovers_aside(self, measurement: Measurement) -> None:
        """A point that frees an earlier one's result must not seem smaller for it."""
        own_left: Counter[int] = Counter()
        for block in measurement.blocks_left():
            own_left[block.device] += block.size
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
            measurement.devices[device] = replace(figures, **corrected)
            if (kept := figures.residual or 0) > MiB:
                measurement.notes.append(
                    f"kept {format_size(kept)} on cuda:{device}; later points count from there"
                )


def _score(section: Section) -> float:
    measurement, estimate = section.measurement, section.estimate
    shares = []
    for device, figures in measurement.devices.items():
        pairs = [(getattr(figures, name), section.keywords.get(f"max_{name}")) for name in FIGURES]
        if estimate:
            expected = estimate.for_device(device)
            pairs.append((figures.peak_without_workspaces, expected.peak))
            pairs.append((figures.non_torch, expected.non_torch))
        shares += [used / max(limit, 1) for used, limit in pairs if None not in (used, limit)]
    if section.needed_at_least is not None:
        limit = estimate.peak if estimate else section.keywords.get("max_peak")
        shares += [section.needed_at_least / max(limit, 1)] if limit is not None else []
    return float(max(shares, default=measurement.peak or 0))
