"""Opens and closes sections, and charges them for what this process and its children do."""

from __future__ import annotations

import gc
import math
import os
import threading
import time
import weakref
from pathlib import Path

from pytest_gpumem.measure import cards
from pytest_gpumem.measure.children.totals import Contribution
from pytest_gpumem.measure.children.tracker import ChildTracker
from pytest_gpumem.measure.measurement import Measurement, Needs
from pytest_gpumem.measure.nvml import Card
from pytest_gpumem.measure.probe import Probe
from pytest_gpumem.measure.section import OpenSection
from pytest_gpumem.measure.settling import Levels, collections

_meters: weakref.WeakSet[Meter] = weakref.WeakSet()


class Meter:
    """Measures any number of nested or overlapping sections. It needs working counters."""

    def __init__(
        self,
        tracker: ChildTracker,
        context_bytes: int | None = None,
        trace_root: Path | None = None,
    ) -> None:
        """`context_bytes` is a context's cost, if known; `trace_root` turns tracing on."""
        self._probe = Probe(context_bytes)
        self._tracker = tracker
        self._context_bytes = context_bytes
        self._trace_root = trace_root
        self._lock = threading.RLock()
        self._active: list[OpenSection] = []
        self._cards_at_start: list[Card] = []
        self._last_time = time.perf_counter()
        self._gc_thresholds: tuple[int, ...] | None = None
        tracker.attach(context_bytes)
        _meters.add(self)

    def open(self, name: str, needs: Needs, *, exclusive: bool = False) -> OpenSection:
        """Start a section. An exclusive one pauses all others, which are not charged for it."""
        with self._lock:
            if not self._active:
                self._start_afresh()
            self._cut(self._probe.clean, empty_cache=needs.empty_cache)
            section = OpenSection(Measurement(name, started=self._last_time), needs)
            if self._trace_root:
                section.start_tracing(self._trace_root)
            if exclusive:
                section.paused, self._active = self._active, []
            self._active.append(section)
            self._prepare()
            return section

    def peek(self, section: OpenSection) -> Measurement:
        """The figures so far. No garbage is collected, so `residual` means nothing yet."""
        with self._lock:
            self._cut(collect=False)
            return section.fill_in(self._last_time)

    def levels(self, section: OpenSection) -> dict[tuple[str, int], int]:
        """Settle, and return what `section` holds, by figure and device."""
        with self._lock:
            self._cut(self._probe.clean)
            tallies = section.tallies.items()
            return {("residual", device): tally.level for device, tally in tallies} | {
                ("non_torch", device): tally.non_torch_level
                for device, tally in tallies
                if tally.non_torch is not None
            }

    def card_names(self) -> list[str]:
        return [card.name for card in self._cards()]

    def close(self, section: OpenSection) -> Measurement:
        with self._lock:
            unmoved = {d: level - section.own_level(d) for d, level in self._probe.levels().items()}
            try:
                self._cut(
                    None if self._probe.clean is None else {d: n for d, n in unmoved.items() if n},
                    empty_cache=any(other.needs.empty_cache for other in section.paused),
                )
            finally:
                self.abandon(section)
            return section.fill_in(self._last_time)

    def abandon(self, section: OpenSection) -> None:
        """Stop a section without reading it."""
        with self._lock:
            for sections in (self._active, *(other.paused for other in self._active)):
                if section in sections:
                    sections.remove(section)
            self._active += section.paused
            section.paused = []
            self._prepare()

    def expect_failed_allocations(self, count: int) -> None:
        """Tell the active sections that running out of memory so often was only a result."""
        with self._lock:
            for section in self._active:
                section.expected_failures += count

    def suspect_garbage(self) -> None:
        """Collect at the next boundary: a cycle may have been dropped, which moves no level."""
        self._probe.clean = None

    def _start_afresh(self) -> None:
        self._cards_at_start = cards.visible()
        if self._tracker.forked:  # the tests themselves run in a fork, as under pytest-forked
            self._tracker = ChildTracker()
            self._tracker.start()
            self._tracker.attach(self._context_bytes)

    def _cards(self) -> list[Card]:
        """A test may set CUDA_VISIBLE_DEVICES for a child's sake, and that renumbers nothing."""
        if self._active and not cards.is_initialized():
            return self._cards_at_start
        return cards.visible()

    def _prepare(self) -> None:
        """Switch on what the active sections need, and off what they do not."""
        # Automatic collections fire at counts that earlier tests have moved. A threshold of zero
        # stops them, and unlike gc.disable() outlasts a library's gc.enable().
        if self._active and self._gc_thresholds is None:
            self._gc_thresholds = gc.get_threshold()
            self._probe.young_since = collections()
            gc.set_threshold(0)
        elif not self._active:
            self._resume_collections()
        needs = Needs.of_all(section.needs for section in self._active)
        self._probe.prepare(needs)
        self._tracker.prepare(needs, measuring=bool(self._active))

    def _resume_collections(self) -> None:
        if self._gc_thresholds is not None:
            gc.set_threshold(*self._gc_thresholds)
            self._gc_thresholds = self._probe.young_since = None

    def _cut(
        self, clean: Levels | None = None, *, collect: bool = True, empty_cache: bool = False
    ) -> None:
        """Charge the active sections for the time since the last cut, and settle."""
        cut = self._probe.cut(clean, collect=collect, empty_cache=empty_cache)
        contributions = self._tracker.cut(self._devices_by_uuid, collect, empty_cache)
        began, self._last_time = self._last_time, time.perf_counter()
        for section in self._active:
            section.add(cut, contributions, began, self._last_time)
        if gone := [
            Contribution(s.process, ended=s.ended) for s in contributions if s.ended != math.inf
        ]:
            waiting = [paused for section in self._active for paused in section.paused]
            for section in waiting:
                section.release(gone)
                waiting += section.paused

    def _devices_by_uuid(self) -> dict[str, int]:
        return {card.uuid: device for device, card in enumerate(self._cards())}


def _after_fork() -> None:
    """A fork must not run on with its garbage collector switched off."""
    for meter in sorted(_meters, key=lambda meter: (meter._gc_thresholds or (0,))[0]):
        meter._resume_collections()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
