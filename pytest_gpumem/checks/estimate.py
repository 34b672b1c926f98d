"""The estimate gate."""

from __future__ import annotations

from pytest_gpumem.checks.failure import Failure, Findings, SectionId
from pytest_gpumem.checks.keywords import Checks
from pytest_gpumem.checks.limits import unchecked
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.sizes import format_exact, format_size
from pytest_gpumem.measure.measurement import Measurement


def check_estimate(
    measurement: Measurement,
    estimate: Estimate | None,
    checks: Checks,
    place: SectionId,
    non_torch_allowance: int,
) -> Findings:
    findings = Findings()
    if estimate is None:
        if checks.max_overshoot is not None:
            findings.unchecked.append(
                f"max_overshoot was not checked in {place}: it has no estimate"
            )
        return findings
    for figure, measured, allowance in (
        ("peak", "peak_without_workspaces", 0),
        ("non_torch", "non_torch", non_torch_allowance),
    ):
        if getattr(estimate, figure) is None:
            continue
        actuals = measurement.by_device(measured)
        if actuals is None:
            findings.unchecked.append(unchecked("estimate", measurement, figure, place))
            continue
        findings.checked = True
        worst = max(actuals, key=actuals.__getitem__)
        for device, actual in actuals.items():
            expected = getattr(estimate.for_device(device), figure) or 0
            low = checks.max_undershoot.of(actual) + allowance
            if actual - expected > low:
                message = _undershoot(figure, device, place, actual, expected, low)
            # An estimate must cover the busiest device, so only there can it be too high.
            elif device == worst and checks.max_overshoot is not None:
                high = checks.max_overshoot.of(actual) + allowance
                if expected - actual <= high:
                    continue
                message = _overshoot(figure, device, place, actual, expected, high)
            else:
                continue
            excess = abs(actual - expected)
            findings.failures.append(
                Failure("estimate", place, message, figure, device, "", excess)
            )
    return findings


def check_floor(
    needed: int, estimate: Estimate | None, checks: Checks, place: SectionId
) -> Findings:
    """Judge a call that ran out of memory, of which only the least that it `needed` is known."""
    findings = Findings()
    bounds = {}
    if checks.max_peak is not None:
        bounds["max_peak"] = checks.max_peak, 0
    if estimate:
        bounds["estimate"] = estimate.peak, checks.max_undershoot.of(needed)
    for check, (bound, allowed) in bounds.items():
        if needed - bound > allowed:
            message = (
                f"{place} ran out of memory: it needed at least {format_size(needed)}, and its "
                f"{check} is {format_exact(bound)}.\nHold less at once, or leave this point out."
            )
            findings.failures.append(Failure(check, place, message, "peak", excess=needed - bound))
            findings.checked = True
        else:
            findings.unchecked.append(f"{check} was not checked in {place}: it ran out of memory")
    return findings


def _undershoot(
    figure: str, device: int, place: SectionId, actual: int, expected: int, allowed: int
) -> str:
    times = f" ({actual / expected:.2f} times the estimate)" if expected else ""
    return (
        f"{_use(figure, device, place, actual)}: the estimate of {format_exact(expected)} "
        f"undershoots by {format_size(actual - expected)}{times}, "
        f"and {format_size(allowed)} is allowed.\n"
        "Profile the worst case that this code serves, or set max_undershoot."
    )


def _overshoot(
    figure: str, device: int, place: SectionId, actual: int, expected: int, allowed: int
) -> str:
    return (
        f"{_use(figure, device, place, actual)}: the estimate of {format_exact(expected)} "
        f"overshoots by {format_size(expected - actual)}, and {format_size(allowed)} is allowed.\n"
        "Lower the estimate, or raise max_overshoot."
    )


def _use(figure: str, device: int, place: SectionId, actual: int) -> str:
    aside = ", cuBLAS workspaces aside" if figure == "peak" else ""
    return f"{figure} on cuda:{device} in {place} is {format_exact(actual)}{aside}"
