"""The comparison with a recorded baseline."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from pytest_gpumem.baselines.entries import Record, recorded_sizes
from pytest_gpumem.checks.failure import NOTHING, PASSED, Failure, Findings, combined, failed
from pytest_gpumem.checks.limits import unchecked
from pytest_gpumem.checks.section import Section
from pytest_gpumem.data.figures import FIGURES, IN_BASELINES
from pytest_gpumem.data.sizes import MiB, format_exact, format_size

_LOOSE_PERCENT = 10


def check_baseline(section: Section, record: Record, known: Collection[str]) -> Findings:
    """Compare the `known` figures that `record` has."""
    if section.out_of_memory:
        message = (
            f"{section.id} ran out of memory, and fitted when its baseline was recorded.\n"
            "If that is intended, run with --gpumem-update-baselines."
        )
        return failed(Failure("baseline", section.id, message, "peak"))
    figures = (figure for figure in IN_BASELINES if figure in known and figure in record)
    return combined(found for figure in figures for found in _compare(section, record, figure))


def check_some_use(section: Section, record: Record) -> Findings:
    """A model that fell back to the CPU is under every limit, so a strict run asks for some use."""
    recorded = recorded_sizes(record, "peak")[0]
    if section.out_of_memory or section.measurement.peak != 0 or recorded == 0:
        return NOTHING
    message = (
        f"{section.id} used no GPU memory, and its baseline peak is {format_size(recorded)}.\n"
        "Check whether the work fell back to the CPU. If that is intended, "
        "run with --gpumem-update-baselines."
    )
    return failed(Failure("strict", section.id, message, subject="no use"))


def _compare(section: Section, record: Record, figure: str) -> Iterator[Findings]:
    """Devices are compared by rank, the busiest with the busiest: which did what may change."""
    values = section.measurement.by_device(figure)
    if values is None:
        yield unchecked("the baseline", section, figure)
        return
    yield PASSED
    tolerance = section.keywords.get("tolerance", FIGURES[figure].tolerance)
    ranked = sorted(values, key=lambda device: -values[device])
    for device, recorded in zip(ranked, recorded_sizes(record, figure), strict=False):
        value, allowed = max(values[device], 0), tolerance.of(recorded)
        subject = f"{figure} on cuda:{device} in {section.id}"
        if value > recorded + allowed:
            message = _regression(subject, value, recorded, allowed)
            yield failed(Failure("baseline", section.id, message, figure, device))
        elif recorded - value <= max(allowed, MiB, recorded * _LOOSE_PERCENT // 100):
            continue
        elif section.measurement.failed_allocations and figure == "peak":
            message = (
                f"{subject} fell to {format_size(value)} from {format_size(recorded)}, but an "
                "allocation ran out of memory and the error was caught.\n"
                "Find the request that no longer fits."
            )
            yield failed(Failure("baseline", section.id, message, figure, device))
        else:
            note = (
                f"loose baseline: {figure} is {format_size(value)}, well below the recorded "
                f"{format_size(recorded)}; tighten it with --gpumem-update-baselines"
            )
            yield Findings(notes=[note])


def _regression(subject: str, value: int, recorded: int, allowed: int) -> str:
    percentage = f" ({(value - recorded) / recorded:+.1%})" if recorded else ""
    return (
        f"{subject} rose by {format_size(value - recorded)}{percentage}: "
        f"it is {format_exact(value)}, its baseline is {format_exact(recorded)} "
        f"and the tolerance is {format_size(allowed)}.\n"
        "If that is intended, run with --gpumem-update-baselines and commit the change."
    )
