"""The blocks that one section has allocated itself, as against older ones that it found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.ledger.digest import Move, add_burst
from pytest_gpumem.measure.ledger.span import Span, Step


class Building(NamedTuple):
    """A section's own level around the allocation of some blocks, those blocks left out."""

    before: int
    """The highest until the last of them was allocated."""
    bases: dict[str, int]
    """By holder, the lowest at which one was."""
    after: int
    bursts: list[int]
    """After the last."""


class _Leg(NamedTuple):
    """The time up to the allocation of a lasting block, or up to a boundary."""

    high: int
    repeatable_high: int
    level: int
    """The repeatable level just before `block`, which ends the leg."""
    block: Block | None
    bursts: list[int]


@dataclass
class OwnBlocks:
    """One section's, on one device of one process."""

    live: dict[Block, None] = field(default_factory=dict)  # an ordered set
    older_freed: list[Block] = field(default_factory=list)
    sizes_dropped: set[int] = field(default_factory=set)
    """Those of the blocks that it has both allocated and freed."""
    swept_older_garbage: bool = False
    level: int = 0
    highest: int = 0
    """During the moves that were last followed. The next is the number of the event there."""
    peak_at: int = 0
    highest_since_backward: int | None = None
    """Since its last backward pass ended, if it ran one."""
    just_freed: list[Move] = field(default_factory=list)
    """Those of the same moves that freed one of its own blocks."""
    _legs: list[_Leg] = field(default_factory=list)

    def follow(self, moves: list[Move]) -> Step:
        start, garbage, self.just_freed = self.level, 0, []
        rise, repeatable_rise = -1, start
        high = repeatable_high = 0
        bursts: list[int] = []
        for move in moves:
            passing, block = move.passing, move.block
            for height in passing.bursts:
                add_burst(bursts, self.level + garbage + height)
            if self.level + passing.high > rise:
                rise, self.peak_at = self.level + passing.high, passing.high_at
            high = max(high, self.level + passing.high)
            if move.kind == "backward":
                self.highest_since_backward = 0
            elif self.highest_since_backward is not None:
                self.highest_since_backward = max(
                    self.highest_since_backward, self.level + passing.high
                )
            repeatable_high = max(repeatable_high, self.level + garbage + passing.repeatable_high)
            repeatable_rise = max(repeatable_rise, repeatable_high)
            if move.kind in ("allocated", "end"):
                level = self.level + garbage + passing.repeatable_end
                self._legs.append(_Leg(high, repeatable_high, level, block, bursts))
                high, repeatable_high, bursts = 0, 0, []
            if block is None:
                garbage *= move.kind != "full collection"
            elif move.kind == "allocated":
                self.live[block] = None
                self.level += block.size
            elif block in self.live:
                del self.live[block]
                self.just_freed.append(move)
                self.sizes_dropped.add(block.size)
                self.level -= block.size
                garbage += block.size * (move.kind == "collected")
            else:
                self.older_freed.append(block)
                self.swept_older_garbage |= move.kind == "swept"
        change, self.highest = self.level - start, max(rise, start)
        return Step(
            own=Span.of(change, self.highest - start),
            own_repeatable=Span.of(change, repeatable_rise - start),
        )

    def peak_without(self, is_left_out: Callable[[Block], object]) -> int:
        """The real peak that there would have been without some of the blocks that it left."""
        peak = left_out = 0
        for leg in self._legs:
            peak = max(peak, leg.high - left_out)
            if leg.block and is_left_out(leg.block):
                left_out += leg.block.size
        return peak

    def highest_from_first(self, is_built: Callable[[Block], object]) -> dict[str, int]:
        """By holder: the highest repeatable level since its first block, without built blocks."""
        highest: dict[str, int] = {}
        left_out = 0
        for leg in self._legs:
            highest = {
                name: max(top, leg.repeatable_high - left_out) for name, top in highest.items()
            }
            if leg.block and is_built(leg.block):
                highest.setdefault(leg.block.key[0], 0)
                left_out += leg.block.size
        return highest

    def building(self, is_built: Callable[[Block], object]) -> Building:
        """By the repeatable level."""
        before = after = left_out = 0
        bases: dict[str, int] = {}
        bursts: list[int] = []
        for leg in self._legs:
            after = max(after, leg.repeatable_high - left_out)
            for height in leg.bursts:
                add_burst(bursts, height - left_out)
            if leg.block and is_built(leg.block):
                before, after, bursts = max(before, after), 0, []
                holder, base = leg.block.key[0], leg.level - left_out
                bases[holder] = min(base, bases.get(holder, base))
                left_out += leg.block.size
            elif leg.block:
                add_burst(bursts, leg.level + leg.block.size - left_out)
        return Building(before, bases, after, bursts)
