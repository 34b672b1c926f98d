"""The estimate gate."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_gpumem.checks.failure import NOTHING, PASSED, Failure, Findings, combined, failed
from pytest_gpumem.checks.limits import unchecked
from pytest_gpumem.checks.section import Circumstances, Section, SectionId
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.figures import PEAKS
from pytest_gpumem.data.sizes import Allowance, format_exact, format_size

_EXACT = Allowance()


def check_estimate(section: Section, circumstances: Circumstances) -> Findings:
    if (estimate := section.estimate) is None:
        if "max_overshoot" not in section.keywords:
            return NOTHING
        why = f"max_overshoot was not checked in {section.id}: it has no estimate"
        return Findings(unchecked=[why])
    found = [*_compare(section, estimate, "peak", "peak_without_workspaces", 0)]
    if estimate.non_torch is not None:
        allowance = circumstances.non_torch_allowance
        found += _compare(section, estimate, "non_torch", "non_torch", allowance)
    return combined(found)


def check_floor(section: Section, needed: int) -> Findings:
    """Judge a call that ran out of memory, of which only the least that it `needed` is known."""
    bounds = {}
    for check in (f"max_{name}" for name in PEAKS):
        if check in section.keywords:
            bounds[check] = section.keywords[check], 0
    if section.estimate:
        allowed = section.keywords.get("max_undershoot", _EXACT).of(needed)
        bounds["estimate"] = section.estimate.peak, allowed
    found = []
    for check, (bound, allowed) in bounds.items():
        if needed - bound > allowed:
            message = (
                f"{section.id} ran out of memory: it needed at least {format_size(needed)}, and "
                f"its {check} is {format_exact(bound)}.\n"
                "Hold less at once, or leave this point out."
            )
            found.append(failed(Failure(check, section.id, message, "peak", excess=needed - bound)))
        else:
            why = f"{check} was not checked in {section.id}: it ran out of memory"
            found.append(Findings(unchecked=[why]))
    return combined(found)


def _compare(
    section: Section, estimate: Estimate, figure: str, measured: str, allowance: int
) -> Iterator[Findings]:
    actuals = section.measurement.by_device(measured)
    if actuals is None:
        yield unchecked("estimate", section, figure)
        return
    yield PASSED
    undershoot = section.keywords.get("max_undershoot", _EXACT)
    overshoot = section.keywords.get("max_overshoot")
    busiest = max(actuals, key=actuals.__getitem__)
    for device, actual in actuals.items():
        expected = getattr(estimate.for_device(device), figure) or 0
        if actual - expected > (low := undershoot.of(actual) + allowance):
            message = _undershoot(figure, device, section.id, actual, expected, low)
        # An estimate must cover the busiest device, so only there can it be too high.
        elif device != busiest or overshoot is None:
            continue
        elif expected - actual > (high := overshoot.of(actual) + allowance):
            message = _overshoot(figure, device, section.id, actual, expected, high)
        else:
            continue
        excess = abs(actual - expected)
        yield failed(Failure("estimate", section.id, message, figure, device, excess=excess))


def _undershoot(
    figure: str, device: int, section: SectionId, actual: int, expected: int, allowed: int
) -> str:
    times = f" ({actual / expected:.2f} times the estimate)" if expected else ""
    return (
        f"{_use(figure, device, section, actual)}: the estimate of {format_exact(expected)} "
        f"undershoots by {format_size(actual - expected)}{times}, "
        f"and {format_size(allowed)} is allowed.\n"
        "Profile the worst case that this code serves, or set max_undershoot."
    )


def _overshoot(
    figure: str, device: int, section: SectionId, actual: int, expected: int, allowed: int
) -> str:
    return (
        f"{_use(figure, device, section, actual)}: the estimate of {format_exact(expected)} "
        f"overshoots by {format_size(expected - actual)}, and {format_size(allowed)} is allowed.\n"
        "Lower the estimate, or raise max_overshoot."
    )


def _use(figure: str, device: int, section: SectionId, actual: int) -> str:
    aside = ", cuBLAS workspaces aside" if figure == "peak" else ""
    return f"{figure} on cuda:{device} in {section} is {format_exact(actual)}{aside}"
