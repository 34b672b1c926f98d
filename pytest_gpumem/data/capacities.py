"""Capacities: numbers that must not fall, such as the tokens that a server's cache holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final, NamedTuple

from pytest_gpumem.data import remarks
from pytest_gpumem.data.notes import Note

ALLOWED_PERCENT: Final = 2
NOTE: Final = "capacity"
CACHE: Final = "cache"
"""Among a server's costs, the bytes of the cache itself. The others compete with it."""
OTHER_PROCESSES: Final = "contexts and other processes"
"""What the cache lost to whatever was on the card first, which follows the order of tests."""


class Capacity(NamedTuple):
    number: float
    costs: Mapping[str, int] = {}
    """For a server: the bytes on its card, by what they went to."""

    def beside(self, others: int) -> float:
        """What the number would be if other processes took that many bytes."""
        if not self.costs.get(CACHE):
            return self.number
        return round(self.number * (1 + (self.others - others) / self.costs[CACHE]))

    @property
    def others(self) -> int:
        return self.costs.get(OTHER_PROCESSES, 0)


def record(name: str, number: float, costs: Mapping[str, int] = {}) -> None:
    """For the test or the wider fixture that is being measured, if one is."""
    remarks.add(Note(NOTE, name=name, number=number, **costs))


def from_note(note: Note) -> tuple[str, Capacity]:
    costs = dict(note.fields)
    return costs.pop("name"), Capacity(costs.pop("number"), costs)


def has_fallen(old: float, new: float) -> bool:
    return (old - new) * 100 > old * ALLOWED_PERCENT


def has_risen(old: float, new: float) -> bool:
    return (new - old) * 100 > old * ALLOWED_PERCENT


def format_number(number: float) -> str:
    return f"{number:,.0f}" if number == int(number) or number >= 1e6 else f"{number:,.6g}"


def movement(old: float | None, new: float | None) -> str:
    """Such as "2,000 -> 1,000 (-50.0%)". None is a side that lacks the capacity."""
    then, now = ("none" if each is None else format_number(each) for each in (old, new))
    percent = f" ({(new - old) / old:+.1%})" if old and new is not None else ""
    return now if old == new else f"{then} -> {now}{percent}"
