"""The comparison with a recorded baseline."""

from __future__ import annotations

from collections.abc import Collection

from pytest_gpumem.baselines.entries import GATED_FIGURES, Record, recorded_sizes
from pytest_gpumem.checks.failure import Failure, Findings, SectionId
from pytest_gpumem.checks.limits import unchecked
from pytest_gpumem.data.sizes import Allowance, MiB, format_exact, format_size
from pytest_gpumem.measure.measurement import Measurement

_LOOSE_PERCENT = 10


def check_baseline(
    measurement: Measurement,
    record: Record,
    tolerance: Allowance,
    place: SectionId,
    figures: Collection[str] = GATED_FIGURES,
) -> Findings:
    """Compare devices by rank, the busiest with the busiest: which card did what may change."""
    findings = Findings()
    for figure in GATED_FIGURES:
        if figure not in figures:
            continue
        values = measurement.by_device(figure)
        if values is None:
            findings.unchecked.append(unchecked("the baseline", measurement, figure, place))
            continue
        findings.checked = True
        ranked = sorted(values, key=lambda device: -values[device])
        for device, recorded in zip(ranked, recorded_sizes(record, figure), strict=False):
            value, allowed = max(values[device], 0), tolerance.of(recorded)
            if value > recorded + allowed:
                message = _regression(figure, device, place, value, recorded, allowed)
                findings.failures.append(Failure("baseline", place, message, figure, device))
            elif recorded - value > max(allowed, MiB, recorded * _LOOSE_PERCENT // 100):
                if measurement.failed_allocations and figure == "peak":
                    message = (
                        f"peak on cuda:{device} in {place} fell to {format_size(value)} from "
                        f"{format_size(recorded)}, but an allocation ran out of memory and the "
                        "error was caught.\nFind the request that no longer fits."
                    )
                    findings.failures.append(Failure("baseline", place, message, figure, device))
                    continue
                findings.notes.append(
                    f"loose baseline: {figure} is {format_size(value)}, well below the recorded "
                    f"{format_size(recorded)}; tighten it with --gpumem-update-baselines"
                )
    return findings


def check_some_use(measurement: Measurement, record: Record, place: SectionId) -> list[Failure]:
    """A model that fell back to the CPU is under every limit, so a strict run asks for some use."""
    recorded = recorded_sizes(record, "peak")[0]
    if measurement.peak != 0 or recorded == 0:
        return []
    message = (
        f"{place} used no GPU memory, and its baseline peak is {format_size(recorded)}.\n"
        "Check whether the work fell back to the CPU. If that is intended, "
        "run with --gpumem-update-baselines."
    )
    return [Failure("strict", place, message, subject="no use")]


def _regression(
    figure: str, device: int, place: SectionId, value: int, recorded: int, allowed: int
) -> str:
    share = f" ({(value - recorded) / recorded:+.1%})" if recorded else ""
    return (
        f"{figure} on cuda:{device} in {place} rose by {format_size(value - recorded)}{share}: "
        f"it is {format_exact(value)}, its baseline is {format_exact(recorded)} "
        f"and the tolerance is {format_size(allowed)}.\n"
        "If that is intended, run with --gpumem-update-baselines and commit the change."
    )
