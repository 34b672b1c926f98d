"""Frees what lingers at a boundary, so that the order of tests cannot move a figure."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pytest_gpumem.measure.cuda import allocator, devices, workspaces
from pytest_gpumem.measure.cuda.allocator import Reading

Levels = dict[int, int]  # requested bytes of each device that has any
Readings = dict[int, Reading]


@dataclass
class Freed:
    """What one kind of settling freed on one device."""

    size: int = 0
    frees: range = range(0)
    """Their numbers, counted from the start of the process."""


@dataclass
class Settling:
    """One boundary's. Each method frees one kind of thing, and brings `readings` up to date."""

    readings: Readings
    take: Callable[[], Readings]
    workspaces: dict[int, Freed] = field(default_factory=dict)
    garbage: dict[int, Freed] = field(default_factory=dict)
    lent: dict[int, Freed] = field(default_factory=dict)
    cannot_free_workspaces: bool = False

    def free_what_was_lent(self) -> None:
        if levels_of(before := self.readings):
            allocator.free_what_was_lent()
            self._read_again()
            self.lent = self._freed_since(before)

    def drain_streams(self) -> None:
        if any(reading.frees_pending for reading in self.readings.values()):
            self.empty_cache()

    def empty_cache(self) -> bool:
        """False if a card's cache had to stay."""
        is_empty = True
        for device, reading in self.readings.items():
            if reading.reserved:
                # After a sticky CUDA error this fails, yet the counters can still be read.
                with contextlib.suppress(RuntimeError):
                    is_empty &= devices.empty_cache(device)
        self._read_again()
        return is_empty

    def free_workspaces(self) -> None:
        before = self.readings
        is_kept = not workspaces.instance().sizes.is_per_operation
        if is_kept and levels_of(before) and not workspaces.instance().held_by_graph:
            self.cannot_free_workspaces = not workspaces.instance().free()
            self._read_again()
            self.workspaces = self._freed_since(before)
            workspaces.instance().sizes.has_been_used |= bool(self.workspaces)

    def collect(self, clean: Levels | None, collections: Iterable[Callable[[], object]]) -> None:
        """Run each of `collections` in turn, until nothing is held or the level is `clean`."""
        before = self.readings
        for collection in collections:
            collection()
            self._read_again()
            self.drain_streams()
            if levels_of(self.readings) in ({}, clean):
                break
        self.garbage = self._freed_since(before)

    def _read_again(self) -> None:
        earlier = self.readings
        self.readings = {d: now.covering(earlier.get(d)) for d, now in self.take().items()}

    def _freed_since(self, before: Readings) -> dict[int, Freed]:
        return {
            device: Freed(max(then.requested - now.requested, 0), range(then.frees, now.frees))
            for device, then in before.items()
            if (now := self.readings[device]).frees > then.frees
        }


def levels_of(readings: Readings) -> Levels:
    return {device: reading.requested for device, reading in readings.items() if reading.requested}
