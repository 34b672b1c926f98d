"""The `max_*` checks."""

from __future__ import annotations

from pytest_gpumem.checks.failure import NOTHING, PASSED, Failure, Findings, failed
from pytest_gpumem.checks.section import Circumstances, Section
from pytest_gpumem.data.figures import FIGURES, PEAKS, is_notable
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import format_size

_HOLDERS_SHOWN = 3


def check_limit(figure: str, section: Section, circumstances: Circumstances) -> Findings:
    if figure not in circumstances.figures:
        return NOTHING
    check, values = f"max_{figure}", section.sizes(figure)
    if values is None:
        return unchecked(check, section, figure)
    limit = section.keywords[check]
    # Nothing collects a server's garbage between two tests, unless the plugin does.
    garbage = section.measurement.garbage_in_children if figure == "residual" else {}
    garbage = {device: size for device, size in garbage.items() if is_notable("collected", size)}
    values = {device: value + garbage.get(device, 0) for device, value in values.items()}
    failures = [
        Failure(
            check,
            section.id,
            Note(
                "above_limit",
                subject=section.subject(figure, device),
                actual=value,
                check=check,
                limit=limit,
                excess=value - limit,
                older=_older_part(figure, section, device),
                remedy=FIGURES[figure].advice,
            ),
            figure,
            device,
            hints=(Note("garbage_in_child", size=garbage[device]),) if device in garbage else (),
        )
        for device, value in values.items()
        if value > limit
    ]
    capacity = max(section.measurement.card_memory.values(), default=limit)
    if FIGURES[figure].from_zero and limit > capacity and not failures:
        note = Note("limit_above_capacity", check=check, limit=limit, capacity=capacity)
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
        f"{named and f' Of that, {named}.'}"
    )


def check_failed_allocations(section: Section) -> Findings:
    """Code that catches running out of memory is under a limit only for want of a larger card."""
    if not section.measurement.failed_allocations:
        return NOTHING
    limits = [f"max_{name}" for name in PEAKS if f"max_{name}" in section.keywords]
    if not (limits or section.estimate):
        return Findings(notes=[Note("failed_allocation", section=section.id)])
    check = "estimate" if section.estimate else limits[0]
    return Findings(unchecked=[Note("not_fully_checked", check=check, section=section.id)])


def check_imbalance(section: Section, circumstances: Circumstances) -> Findings:
    measurement, gpus = section.measurement, circumstances.gpus
    limit, peaks = section.keywords["max_imbalance"], measurement.by_device("peak")
    if peaks is None:
        return unchecked("max_imbalance", section, "peak")
    devices = sorted(peaks, key=lambda d: (-peaks[d], not measurement.devices[d].in_use))
    devices = devices[:gpus] if gpus else [d for d in devices if measurement.devices[d].in_use]
    if len(devices) < 2:
        cause = Note("too_few_devices", limit=limit, section=section.id, used=len(devices))
    elif (highest := peaks[devices[0]]) > limit * (lowest := peaks[devices[-1]]):
        cause = Note(
            "imbalance",
            section=section.id,
            ratio=f"{highest / lowest:.3g}" if lowest else "infinite",
            limit=limit,
            peaks=", ".join(f"cuda:{d} {format_size(peaks[d])}" for d in sorted(devices)),
            busiest=devices[0],
            idlest=devices[-1],
        )
    else:
        return PASSED
    busiest = devices[0] if devices else None
    return failed(Failure("max_imbalance", section.id, cause, "peak", busiest))


def unchecked(check: str, section: Section, figure: str) -> Findings:
    unknown = section.measurement.unknown
    reason = unknown.get("peak") or unknown.get(figure)
    note = Note("figure_not_checked", check=check, section=section.id, figure=figure, reason=reason)
    return Findings(unchecked=[note])


def not_checked(check: str, section: Section, reason: str) -> Findings:
    return Findings(unchecked=[Note("not_checked", check=check, section=section.id, reason=reason)])
