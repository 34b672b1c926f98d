"""How levels move over time, and how those moves add up."""

from __future__ import annotations

from typing import NamedTuple

from pytest_gpumem.data.figures import Level


class Span(NamedTuple):
    """How one level moved over some time, counted from where it stood at the start."""

    rise: int = 0
    """The highest that it went."""
    change: int = 0
    """Where it ended."""
    low: int = 0
    """The lowest that it went."""

    @classmethod
    def of(cls, change: int, rise: int = 0) -> Span:
        """For a level of which only the end, and perhaps the highest point, is known."""
        return cls(max(rise, change), change, min(change, 0))

    def then(self, later: Span) -> Span:
        """This time followed by the next."""
        rise, change, low = self
        return Span(
            max(rise, change + later.rise), change + later.change, min(low, change + later.low)
        )

    def beside(self, other: Span) -> Span:
        """Two processes over the same time. At worst their highs came at one moment."""
        rise = max(self.rise + other.rise, self.rise, other.rise)  # either may be NEVER
        return Span(rise, self.change + other.change, self.low + other.low)


STILL = Span()
NEVER = -(1 << 60)
"""The rise of a level that counts only at certain moments, if no such moment came."""


class Step(dict[Level, Span]):
    """How each level moved on one device. A level that is absent stood still."""

    def __missing__(self, _: Level) -> Span:
        return STILL

    @classmethod
    def of_counters(cls, requested: Span) -> Step:
        """With no history to tell the kinds of requested memory apart, they all move alike."""
        step = cls(requested=requested, tensors=requested, repeatable=requested)
        step["beside_workspace"] = requested._replace(rise=NEVER)
        return step

    def set_totals(self, requested: int, reserved: int, outside_torch: int | None) -> None:
        """Note how full the card was. These levels count from zero, so they have only a rise."""
        self["total"], self["total_reserved"] = Span(requested), Span(reserved)
        self["total_used"] = Span(max(reserved + (outside_torch or 0), 0))
        if outside_torch is None:
            self["lacks_context"] = Span(1)

    def then(self, later: Step) -> Step:
        both = Step(self)
        for level, span in later.items():
            both[level] = self[level].then(span) if level in self else span
        return both
