"""How the figures of two entries differ."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from pytest_gpumem.baselines.entries import Entry, recorded_sizes, records, repeatable_sizes
from pytest_gpumem.data.capacities import has_fallen, has_risen
from pytest_gpumem.data.figures import FIGURES, allowed_change
from pytest_gpumem.data.sizes import Allowance


class Difference(NamedTuple):
    kind: str
    name: str
    figure: str
    old: int
    new: int
    corrections: tuple[int, int] = (0, 0)
    """What was added to the two measured figures to give `old` and `new`."""

    def is_beyond(
        self,
        tolerance: Allowance | None,
        also_gate: Collection[str] = (),
        *,
        on_real_card: bool = False,
    ) -> bool:
        """In either direction. None stands for the figure's default tolerance."""
        recorded = self.old - self.corrections[0]
        allowed = allowed_change(
            self.figure, recorded, tolerance, also_gate, on_real_card=on_real_card
        )
        return abs(self.new - self.old) > allowed


class CapacityChange(NamedTuple):
    kind: str
    name: str
    capacity: str
    old: float | None
    new: float | None
    """Either is None where that entry lacks the capacity."""

    @property
    def is_loss(self) -> bool:
        return self.old is not None and (self.new is None or has_fallen(self.old, self.new))

    @property
    def is_gain(self) -> bool:
        return self.new is not None and (self.old is None or has_risen(self.old, self.new))


class Figure(NamedTuple):
    kind: str
    name: str
    figure: str
    size: int


def plain_figures_of(entry: Entry) -> dict[tuple[str, str, str], list[int]]:
    """As they were measured, with no corrections."""
    return {
        (kind, name, figure): recorded_sizes(record, figure)
        for kind, name, record in records(entry)
        for figure in FIGURES
        if figure in record
    }


def headline(entry: Entry) -> Figure:
    """The test's own peak, or failing that the first figure that it has."""
    figures = [Figure(*key, sizes[0]) for key, sizes in plain_figures_of(entry).items()]
    return min(figures, key=lambda f: f.figure != "peak", default=Figure("test", "", "peak", 0))


def differences(old: Entry, new: Entry, only_moved: bool = False) -> list[Difference]:
    """Every figure that both have, as the gate compares it, on the card where it rose most.
    If it rose on none, that is the card where it fell most."""
    is_plain = 1 in (old.get("migrated_from"), new.get("migrated_from"))  # it had no corrections
    after = {(kind, name): record for kind, name, record in records(new)}
    found = []
    for kind, name, then in records(old):
        now = after.get((kind, name), {})
        are_corrected_alike = then.get("corrections") == now.get("corrections")
        has_corrections = "corrections" in then or "corrections" in now
        for figure in FIGURES:
            if figure not in then or figure not in now:
                continue
            if only_moved and are_corrected_alike and then[figure] == now[figure]:
                continue
            if type(then[figure]) is type(now[figure]) is int and not has_corrections:
                found.append(Difference(kind, name, figure, then[figure], now[figure]))
                continue
            plain = recorded_sizes(then, figure), recorded_sizes(now, figure)
            sizes = repeatable_sizes(then, figure), repeatable_sizes(now, figure)
            cards = zip(*(plain if is_plain else sizes), *plain, strict=False)
            was, size, plain_was, plain_size = max(cards, key=_rise_or_fall)
            if was != size or not only_moved:
                corrections = was - plain_was, size - plain_size
                found.append(Difference(kind, name, figure, was, size, corrections))
    return found


def _rise_or_fall(sizes: tuple[int, ...]) -> tuple[bool, int]:
    return sizes[1] > sizes[0], abs(sizes[1] - sizes[0])


def capacity_changes(old: Entry, new: Entry) -> list[CapacityChange]:
    """Every capacity that is not the same in both, however small the change."""
    before, after = (
        {
            (kind, name, capacity): number
            for kind, name, record in records(entry)
            for capacity, number in record.get("capacities", {}).items()
        }
        for entry in (old, new)
    )
    changes = (CapacityChange(*key, before.get(key), after.get(key)) for key in before | after)
    return [each for each in changes if each.old != each.new]
