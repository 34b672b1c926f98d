"""What is left of a history once the blocks that came and went have been summed up.

A *passing* block is allocated and freed between the same two boundaries. Nearly all are. A
*lasting* block crosses a boundary, so it matters which section it belongs to.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.ledger.events import Event

MoveKind = Literal[
    "allocated", "freed", "collected", "swept", "full collection", "backward", "end", "other"
]
"""A block is "collected" by an automatic collection, and "swept" by the one at a boundary. "other"
is a workspace or a compiler's scratch, which belongs to no section. "backward" is the
end of the last backward pass."""

_MOST_BURSTS = 12


def add_burst(bursts: list[int], height: int) -> None:
    """A burst lasts from an allocation until the level is back down. Only the highest few heights
    are kept, each once and the highest first."""
    if (len(bursts) < _MOST_BURSTS or height > bursts[-1]) and height not in bursts:
        bursts.append(height)
        bursts.sort(reverse=True)
        del bursts[_MOST_BURSTS:]


class Passing(NamedTuple):
    """The bytes in passing blocks between two moves. Each `_at` is the number of an event."""

    high: int = 0
    low: int = 0
    high_with_workspaces: int = 0
    high_with_scratch: int = 0
    repeatable_high: int = 0
    """Garbage counts as held until the next full collection, here and in the next three."""
    repeatable_end: int = 0
    beside_workspace: int = 0
    bursts: Sequence[int] = ()
    high_at: int = 0
    high_with_workspaces_at: int = 0

    def raised(self, by: int) -> Passing:
        """As if one more block of that size had been alive throughout."""
        sizes: list[Any] = [size + by for size in self[:7]]
        return Passing._make([*sizes, [height + by for height in self.bursts], *self[8:]])

    def then(self, later: Passing) -> Passing:
        bursts = list(self.bursts)
        for height in later.bursts:
            add_burst(bursts, height)
        highest = max(self, later, key=lambda each: each.high)
        fullest = max(self, later, key=lambda each: each.high_with_workspaces)
        return Passing(
            highest.high,
            min(self.low, later.low),
            fullest.high_with_workspaces,
            max(self.high_with_scratch, later.high_with_scratch),
            max(self.repeatable_high, later.repeatable_high),
            later.repeatable_end,
            max(self.beside_workspace, later.beside_workspace),
            bursts,
            highest.high_at,
            fullest.high_with_workspaces_at,
        )


@dataclass(slots=True)
class Move:
    """Something that happened to a lasting block, and what passing ones did just before it."""

    kind: MoveKind
    block: Block | None = None
    passing: Passing = Passing()  # noqa: RUF009 - a tuple


Lifetime = tuple[int, float, Event]
"""The numbers of the events that allocated and freed a block, and the first of those events."""


@dataclass
class Digest:
    """One device's history between two boundaries."""

    moves: list[Move] = field(default_factory=list)
    workspaces: dict[str, int] = field(default_factory=dict)
    """Where torch keeps them: the largest on each stream."""
    sizes_passed: set[int] = field(default_factory=set)
    """Those of the passing blocks."""
    compilers_scratch: int = 0
    """By how much it would have raised the peak."""
    peak_at: int = 0
    passing: list[Lifetime] = field(default_factory=list)
    """While tracing, as is the next: the passing blocks that a trace may have to name."""
    out_of_memory: Event | None = None

    def events(self) -> Iterator[Event]:
        yield from (move.block.event for move in self.moves if move.block and move.block.event)
        yield from (event for _, _, event in self.passing)
        yield from filter(None, [self.out_of_memory])
