"""Memory that one point of a sweep or search keeps, and that later points then need not take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pytest_gpumem.checks.failure import Failure
from pytest_gpumem.checks.section import Section
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import Allowance, MiB
from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.measurement import Measurement


class Keeper(NamedTuple):
    """A point that has left blocks."""

    arguments: dict[str, Any]
    blocks: list[Block]
    estimate: Estimate | None

    @property
    def size(self) -> int:
        return by_device(self.blocks).total()


def by_device(blocks: Iterable[Block]) -> Counter[int]:
    """The bytes in those that are still alive."""
    sizes: Counter[int] = Counter()
    for block in blocks:
        sizes[block.device] += block.size * block.alive
    return sizes


def count_replacements(measurement: Measurement, kept: Container[Block]) -> None:
    """A point that swaps a `kept` buffer for a larger one needs all of that, and not the rest."""
    for device, owns in measurement.own_blocks.items():
        figures = measurement.devices[device]
        freed = sum(block.size for own in owns for block in own.older_freed if block in kept)
        if freed and figures.own_peak and (rise := figures.peak_without_workspaces) is not None:
            needed = max(rise, min(rise + freed, figures.own_peak))
            measurement.devices[device] = replace(figures, peak_without_workspaces=needed)


def breach_beside(
    section: Section, keepers: list[Keeper], further: Iterable[Block] = ()
) -> Failure | None:
    """The worst limit that a point breaks once it is charged for what earlier ones still keep."""
    found = _breaches(section, [each for each in keepers if each.size], by_device(further))
    return max(found, key=lambda failure: failure.excess, default=None)


def _breaches(section: Section, keepers: list[Keeper], further: Counter[int]) -> Iterator[Failure]:
    keywords = section.keywords
    kept = by_device(block for each in keepers for block in each.blocks) + further
    # A limit is on the work, and what one call alone has built is no growth.
    grown = by_device(block for each in keepers[1:] for block in each.blocks) + further
    for device, figures in section.measurement.devices.items():
        checks = [
            ("max_peak", figures.peak, grown[device], keywords.get("max_peak")),
            ("max_total", figures.total, grown[device], keywords.get("max_total")),
        ]
        # An estimate that follows the arguments has room for the buffer of a larger point.
        if estimates := [e for e in (section.estimate, *(k.estimate for k in keepers)) if e]:
            most = max(estimate.for_device(device).peak for estimate in estimates)
            checks.append(("estimate", figures.peak_without_workspaces, kept[device], most))
        for check, used, beside, limit in checks:
            if used is None or limit is None or beside <= MiB:
                continue
            needed, allowance = used + beside, keywords.get("max_undershoot", Allowance())
            if (excess := needed - limit) > allowance.of(needed) * (check == "estimate"):
                sizes = {"needed": needed, "kept": beside, "limit": limit}
                cause = Note(
                    "beside_kept_memory", section=section.id, device=device, check=check, **sizes
                )
                yield Failure(check, section.id, cause, "peak", device, excess=excess)
