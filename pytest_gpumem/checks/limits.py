"""The `max_*` checks."""

from __future__ import annotations

from collections.abc import Collection

from pytest_gpumem.checks.failure import Failure, Findings, SectionId
from pytest_gpumem.checks.keywords import Checks
from pytest_gpumem.data.results import FIGURES
from pytest_gpumem.data.sizes import format_exact, format_size
from pytest_gpumem.measure.measurement import Measurement

_ADVICE = {
    "peak": "Hold less at once",
    "residual": "Find what still refers to that memory (a cache, a global, an autograd graph)",
    "collected": "Break the reference cycle that holds it",
    "reserved": "Reuse freed blocks, or try PYTORCH_ALLOC_CONF=expandable_segments:True",
    "non_torch": "Find the library that allocates outside torch",
}


def check_limits(
    measurement: Measurement, checks: Checks, place: SectionId, figures: Collection[str] = FIGURES
) -> Findings:
    findings = Findings()
    for figure, limit in checks.limits.items():
        if figure not in figures:
            continue
        check, values = f"max_{figure}", measurement.by_device(figure)
        if values is None:
            findings.unchecked.append(unchecked(check, measurement, figure, place))
            continue
        findings.checked = True
        findings.failures += [
            Failure(
                check,
                place,
                f"{figure} on cuda:{device} in {place} is {format_exact(value)}, "
                f"above {check} of {format_exact(limit)} by {format_size(value - limit)}.\n"
                f"{_ADVICE[figure]}, or raise {check}.",
                figure,
                device,
            )
            for device, value in values.items()
            if value > limit
        ]
    return findings


def check_failed_allocations(checks: Checks, has_estimate: bool, place: SectionId) -> Findings:
    """Code that catches running out of memory is under a limit only for want of a larger card."""
    why = "an allocation ran out of memory, and peak leaves it out"
    if checks.max_peak is None and not has_estimate:
        return Findings(notes=[f"in {place}, {why}"])
    check = "estimate" if has_estimate else "max_peak"
    return Findings(unchecked=[f"{check} was not fully checked in {place}: {why}"])


def check_imbalance(
    measurement: Measurement, limit: float, gpus: int | None, place: SectionId
) -> Findings:
    peaks = measurement.by_device("peak")
    if peaks is None:
        return Findings(unchecked=[unchecked("max_imbalance", measurement, "peak", place)])
    devices = sorted(peaks, key=lambda d: (-peaks[d], not measurement.devices[d].in_use))
    devices = devices[:gpus] if gpus else [d for d in devices if measurement.devices[d].in_use]
    if len(devices) < 2:
        message = (
            f"max_imbalance of {limit:g} needs two devices, and {place} used {len(devices)}.\n"
            "Spread the work over several GPUs, or drop max_imbalance."
        )
    elif (highest := peaks[devices[0]]) > limit * (lowest := peaks[devices[-1]]):
        ratio = f"{highest / lowest:.3g}" if lowest else "infinite"
        each = ", ".join(f"cuda:{d} {format_size(peaks[d])}" for d in sorted(devices))
        message = (
            f"imbalance in {place} is {ratio}, above max_imbalance of {limit:g}; the peaks are "
            f"{each}.\nMove work from cuda:{devices[0]} to cuda:{devices[-1]}, "
            "or raise max_imbalance."
        )
    else:
        return Findings(checked=True)
    busiest = devices[0] if devices else None
    return Findings([Failure("max_imbalance", place, message, "peak", busiest)], checked=True)


def unchecked(check: str, measurement: Measurement, figure: str, place: SectionId) -> str:
    reason = measurement.unknown.get("peak") or measurement.unknown.get(figure)
    because = f" ({reason})" if reason else ""
    return f"{check} was not checked in {place}: {figure} is not measured{because}"
