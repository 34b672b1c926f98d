"""Frees what lingers at a boundary, so that the order of tests cannot move a figure."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass

from pytest_gpumem.measure import allocator, devices
from pytest_gpumem.measure.allocator import Reading

GRAPH_ALIVE = "a CUDA graph is alive, so cuBLAS workspaces were not freed and may be counted"
OLD_GARBAGE = "garbage older than the test was freed, which can hide a leak"

Levels = dict[int, int]  # requested bytes of each device that has any
Readings = dict[int, Reading]


@dataclass
class Settling:
    """One boundary's. Each method frees one kind of thing, and brings `readings` up to date."""

    readings: Readings
    take: Callable[[], Readings]
    notes: list[str]
    unknown: dict[str, str]

    def drain_streams(self) -> None:
        if any(reading.frees_pending for reading in self.readings.values()):
            self.empty_cache()

    def empty_cache(self) -> None:
        for device, reading in self.readings.items():
            if reading.reserved:
                # After a sticky CUDA error this fails, yet the counters can still be read.
                with contextlib.suppress(RuntimeError):
                    devices.empty_cache(device)
        self._read_again()

    def free_workspaces(self) -> Levels:
        """Return what they held."""
        before = self.readings
        if not levels_of(before):
            return {}
        if allocator.instance().graph_alive:
            self.notes.append(GRAPH_ALIVE)
            return {}
        if not allocator.instance().free_workspaces():
            self.unknown["residual"] = "this torch cannot free its cuBLAS workspaces"
        self._read_again()
        return self._freed_since(before)

    def collect(self, clean: Levels | None, young_since: int | None) -> Levels:
        """Collect garbage unless the level is `clean`, and return what it held."""
        before, had_graph = self.readings, allocator.instance().graph_alive
        if levels_of(before) not in ({}, clean):
            # A test's own garbage is all in the youngest generation, which is quick to sweep.
            only_young = collections() == young_since
            young = self._collect(generation=0)
            if young not in ({}, clean) and self._collect(generation=2) != young and only_young:
                self.notes.append(OLD_GARBAGE)
        if had_graph and not allocator.instance().graph_alive:
            self.free_workspaces()
        return self._freed_since(before)

    def _collect(self, generation: int) -> Levels:
        gc.collect(generation)
        self._read_again()
        self.drain_streams()
        return levels_of(self.readings)

    def _read_again(self) -> None:
        earlier = self.readings
        self.readings = {d: now.covering(earlier.get(d)) for d, now in self.take().items()}

    def _freed_since(self, before: Readings) -> Levels:
        now = self.readings
        return {d: max(then.requested - now[d].requested, 0) for d, then in before.items()}


def levels_of(readings: Readings) -> Levels:
    return {device: reading.requested for device, reading in readings.items() if reading.requested}


def collections() -> int:
    return sum([generation["collections"] for generation in gc.get_stats()])
