"""The `max_*` checks."""

from __future__ import annotations

from pytest_gpumem.checks.failure import NOTHING, PASSED, Failure, Findings, failed
from pytest_gpumem.checks.section import Circumstances, Section
from pytest_gpumem.data.figures import FIGURES, PEAKS
from pytest_gpumem.data.sizes import format_exact, format_size

_HOLDERS_SHOWN = 3


def check_limit(figure: str, section: Section, circumstances: Circumstances) -> Findings:
    if figure not in circumstances.figures:
        return NOTHING
    check, values = f"max_{figure}", section.sizes(figure)
    if values is None:
        return unchecked(check, section, figure)
    limit = section.keywords[check]
    failures = [
        Failure(
            check,
            section.id,
            f"{section.subject(figure, device)} is {format_exact(value)}, "
            f"above {check} of {format_exact(limit)} by {format_size(value - limit)}.\n"
            f"{_older_part(figure, section, device)}{FIGURES[figure].advice}, or raise {check}.",
            figure,
            device,
        )
        for device, value in values.items()
        if value > limit
    ]
    capacity = max(section.measurement.capacity.values(), default=limit)
    if FIGURES[figure].from_zero and limit > capacity and not failures:
        note = (
            f"{check} of {format_size(limit)} is above the card's capacity of "
            f"{format_size(capacity)}, so the test would run out of memory first"
        )
        return Findings(notes=[note], checked=True)
    return failed(*failures) if failures else PASSED


def _older_part(figure: str, section: Section, device: int) -> str:
    figures = section.measurement.devices[device]
    older = (figures.total or 0) - (figures.peak or 0) if FIGURES[figure].from_zero else 0
    if older <= 0:
        return ""
    holders = "wider fixtures, imports or earlier tests"
    if section.id.kind == "phase":
        holders = f"the test so far, {holders}"
    held = section.measurement.older_by_holder.items()
    largest = sorted(((n, name) for (d, name), n in held if d == device and name), reverse=True)
    named = ", ".join(
        f"{format_size(size)} {'was' if name.startswith('made by ') else 'is held by'} {name}"
        for size, name in largest[:_HOLDERS_SHOWN]
        if size * 100 >= older
    )
    return (
        f"Its peak is {format_size(figures.peak)}; {holders} hold {format_size(older)}."
        f"{named and f' Of that, {named}.'}\n"
    )


def check_failed_allocations(section: Section) -> Findings:
    """Code that catches running out of memory is under a limit only for want of a larger card."""
    if not section.measurement.failed_allocations:
        return NOTHING
    why = "an allocation ran out of memory, and peak leaves it out"
    limits = [f"max_{name}" for name in PEAKS if f"max_{name}" in section.keywords]
    if not (limits or section.estimate):
        return Findings(notes=[f"in {section.id}, {why}"])
    check = "estimate" if section.estimate else limits[0]
    return Findings(unchecked=[f"{check} was not fully checked in {section.id}: {why}"])


def check_imbalance(section: Section, circumstances: Circumstances) -> Findings:
    measurement, gpus = section.measurement, circumstances.gpus
    limit, peaks = section.keywords["max_imbalance"], measurement.by_device("peak")
    if peaks is None:
        return unchecked("max_imbalance", section, "peak")
    devices = sorted(peaks, key=lambda d: (-peaks[d], not measurement.devices[d].in_use))
    devices = devices[:gpus] if gpus else [d for d in devices if measurement.devices[d].in_use]
    if len(devices) < 2:
        message = (
            f"max_imbalance of {limit:g} needs two devices, and {section.id} used {len(devices)}.\n"
            "Spread the work over several GPUs, or drop max_imbalance."
        )
    elif (highest := peaks[devices[0]]) > limit * (lowest := peaks[devices[-1]]):
        ratio = f"{highest / lowest:.3g}" if lowest else "infinite"
        each = ", ".join(f"cuda:{d} {format_size(peaks[d])}" for d in sorted(devices))
        message = (
            f"imbalance in {section.id} is {ratio}, above max_imbalance of {limit:g}; the peaks "
            f"are {each}.\nMove work from cuda:{devices[0]} to cuda:{devices[-1]}, "
            "or raise max_imbalance."
        )
    else:
        return PASSED
    busiest = devices[0] if devices else None
    return failed(Failure("max_imbalance", section.id, message, "peak", busiest))


def unchecked(check: str, section: Section, figure: str) -> Findings:
    unknown = section.measurement.unknown
    reason = unknown.get("peak") or unknown.get(figure)
    because = f" ({reason})" if reason else ""
    return Findings(
        unchecked=[f"{check} was not checked in {section.id}: {figure} is not measured{because}"]
    )
