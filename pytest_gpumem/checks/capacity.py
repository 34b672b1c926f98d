"""Capacities must not fall."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pytest_gpumem.baselines.entries import Record
from pytest_gpumem.checks.failure import Failure, Findings, combined, failed
from pytest_gpumem.checks.section import Circumstances, Section
from pytest_gpumem.checks.sharing.change import StateChange
from pytest_gpumem.data.capacities import (
    ALLOWED_PERCENT,
    CACHE,
    OTHER_PROCESSES,
    Capacity,
    format_number,
    has_fallen,
    has_risen,
    movement,
)
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import MiB, format_size


def check_capacities(
    section: Section, record: Record, circumstances: Circumstances, change: StateChange
) -> Findings:
    return combined(_check_each(section, record, circumstances, change))


def growth_of_caches(section: Section, record: Record) -> int:
    """A server's cache takes whatever the rest gives up, so these bytes are no regression."""
    recorded = record.get("capacity_costs", {})
    return sum(
        max(capacity.costs.get(CACHE, 0) - recorded[name].get(CACHE, 0), 0)
        for name, capacity in section.capacities.items()
        if name in recorded
    )


def _check_each(
    section: Section, record: Record, circumstances: Circumstances, change: StateChange
) -> Iterator[Findings]:
    recorded, now = record.get("capacities", {}), section.capacities
    for name, capacity in now.items():
        if name in recorded:
            costs = record.get("capacity_costs", {}).get(name, {})
            yield _compare(section, name, Capacity(recorded[name], costs), capacity)
        else:
            why = Note("capacity_not_recorded", name=name, section=section.id)
            # A server records its own unasked, so a baseline may simply be older than that.
            yield Findings(incomplete=[why]) if capacity.costs else Findings(unrecorded=[why])
    # A teardown may yet give it, and another test may have started a server that they share.
    if "residual" in circumstances.figures and not change.lowers_figures:
        for name in (name for name in recorded if name not in now):
            number = format_number(recorded[name])
            cause = Note("lost_capacity", name=name, section=section.id, baseline=number)
            yield failed(Failure("capacity", section.id, cause, subject=name))


def _compare(section: Section, name: str, old: Capacity, new: Capacity) -> Findings:
    number = new.beside(old.others) if old.costs else new.number
    moved = movement(old.number, number)
    notes = [Note("capacity_corrected", name=name, number=format_number(number))]
    notes *= number != new.number
    if has_fallen(old.number, number):
        cause = Note(
            "capacity_fell", name=name, section=section.id, moved=moved, allowed=ALLOWED_PERCENT
        )
        details = tuple(_where_the_room_went(old, new)) if old.costs and new.costs else ()
        failure = Failure("capacity", section.id, cause, subject=name, details=details)
        return Findings([failure], notes=notes, checked=True)
    gains = [Note("capacity_improved", name=name, moved=moved)] * has_risen(old.number, number)
    return Findings(notes=notes, incomplete=gains, checked=True)


def _where_the_room_went(old: Capacity, new: Capacity) -> Iterator[str]:
    if rows := _rises(old.costs, new.costs):
        yield from ("The room went to:", *rows)
    then, now = (each.costs.get(CACHE, 0) / max(each.number, 1) for each in (old, new))
    if has_risen(then, now):
        yield str(Note("tokens_cost_more", then=round(then), now=round(now)))
    elif not rows:
        yield str(Note("cache_was_given_less", then=old.costs[CACHE], now=new.costs[CACHE]))


def _rises(old: Mapping[str, int], new: Mapping[str, int]) -> list[str]:
    least = max(old.get(CACHE, 0) // 500, MiB)  # a tenth of the tolerance
    rises = sorted(((new[use] - old[use], use) for use in new if use in old), reverse=True)
    return [
        f"{'+' + format_size(rise):>13}  {use}, now {format_size(new[use])}"
        for rise, use in rises
        if use not in (CACHE, OTHER_PROCESSES) and rise >= least
    ]
