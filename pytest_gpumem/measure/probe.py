"""Reads one process at each boundary, and says what it did since the one before."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial

from pytest_gpumem.data import remarks
from pytest_gpumem.data.notes import Note
from pytest_gpumem.measure import reader, steps
from pytest_gpumem.measure.cuda import (
    allocator,
    autograd,
    cards,
    devices,
    history,
    marks,
    self_check,
    workspaces,
)
from pytest_gpumem.measure.cuda.allocator import UNUSED, PeakWatcher, Reading
from pytest_gpumem.measure.cuda.managed import ManagedGauge
from pytest_gpumem.measure.cuda.non_torch import NonTorchGauge
from pytest_gpumem.measure.cuda.pinned import PinnedGauge
from pytest_gpumem.measure.heap import collector, first_imports, holders
from pytest_gpumem.measure.ledger.cut import HOST, Cut, DeviceCut, Escape
from pytest_gpumem.measure.ledger.events import level_change
from pytest_gpumem.measure.ledger.ledger import Ledger
from pytest_gpumem.measure.ledger.span import Span, Step
from pytest_gpumem.measure.measurement import Needs
from pytest_gpumem.measure.settling import Freed, Levels, Readings, Settling, levels_of
from pytest_gpumem.measure.tracing.stages import stages_of
from pytest_gpumem.measure.tracing.timeline import outline

_IS_A_PYTEST = "it is a pytest that measures its own tests"
_CACHE_KEPT = "the cache could not be emptied first, since NCCL was at work on the card"
_OF_CACHE = ("reserved", "reserved_residual")
_MOST_SELF_CHECKS = 3
_NOTHING_FREED = Freed()


class Probe:
    """In pytest's process, it runs on the test's own thread. In a child it is a *guest*: it runs on
    a thread of its own while the program may be at work, so it can do less."""

    _pytest_pid = 0  # a fork inherits its parent's probes, and does not use them

    def __init__(self, context_bytes: int | None, *, guest: bool = False) -> None:
        first_imports.prevent_frame_cycles()
        self._allocator = allocator.instance()
        self._peaks = self._allocator.new_watcher()
        self._history = history.instance()
        self._reader = reader.instance()
        self._autograd = autograd.instance()
        self._workspaces = workspaces.instance()
        self._marks = marks.instance()
        self._collector = collector.instance()
        self._collector.tell_of_full_collections(self._marks.note_full_collection)
        self._guest = guest
        self._recording = self._tracing = False
        self._last: Readings = {}
        self._at_rest = True
        self._is_settled = True  # no workspace or pending free was left at the last cut
        self._cache_was_kept = False
        self._emptied_at: object = None  # the activity when the cache was last emptied
        self._may_pin_garbage = False
        self._doubts: dict[str, str] = {}
        self._self_checks_left = 0 if guest else _MOST_SELF_CHECKS
        self.non_torch = NonTorchGauge(context_bytes)
        self._pinned, self._managed = PinnedGauge(), ManagedGauge()
        self.clean: Levels | None = None
        """The last level known to hold no garbage."""

    def prepare(self, needs: Needs, measuring: bool) -> None:
        """Switch on what is needed, and off what is not."""
        if not self._guest:
            Probe._pytest_pid = os.getpid()
        if self._owns_history:
            self._marks.watch_collections(measuring)
        wanted = measuring and self._owns_history, measuring and needs.trace
        if wanted != (self._recording, self._tracing):
            self._recording, self._tracing = wanted
            self._pinned.forget_level()
            if self._owns_history:
                with self._reader.lock:
                    self._reader.switch(self._pinned if measuring else None, traced=self._tracing)
                    self._note_history_start()
            if self._recording and not self._guest:
                self._reader.watch()
        self.non_torch.must_be_exact = needs.non_torch
        if needs.non_torch:
            self.non_torch.watch_for_first_context()
        else:
            self.non_torch.stop_watching()

    def cut(
        self,
        clean: Levels | None = None,
        *,
        collect: bool = True,
        thorough: Callable[[Levels], bool] = lambda _: True,
        empty_cache: bool = False,
        settle: bool = True,
    ) -> Cut:
        """Without `settle`, nothing is freed, and without `collect`, no garbage is.

        `clean` is a level that is known to hold no garbage, so collecting stops there. The test's
        own objects are collected first. `thorough` then gets the level that remains, and decides
        whether the older objects are collected too.
        """
        cut = Cut()
        if self._peaks.bypassed:
            cut.unknown["peak"], self._peaks.bypassed = Escape(allocator.DISABLED), False
        if reason := allocator.blind_spot():
            cut.unknown["peak"] = Escape(reason)
            return cut
        # Freeing or waiting would end another thread's capture, or abort after a sticky error.
        settle = settle and not (devices.captures or devices.broken)
        if settle and not self._guest:
            self._autograd.wait()
            self._marks.wait_for_collection()
        with self._reader.lock:
            start, settling = self._last, Settling(self._take(), self._take)
            self._pinned.look()
            self._may_pin_garbage |= self._pinned.has_moved and not self._recording
            if settle:
                settling.free_what_was_lent()
                moved = _counts(settling.readings) != _counts(start)
                self._settle(settling, moved, clean, thorough if collect else None)
            if self._cache_was_kept:
                cut.unknown |= dict.fromkeys(_OF_CACHE, _CACHE_KEPT)
            self._cache_was_kept = False
            if settle and empty_cache and _counts(settling.readings) != self._emptied_at:
                self._cache_was_kept = not settling.empty_cache()
                self._emptied_at = None if self._cache_was_kept else _counts(settling.readings)
            self._last = now = settling.readings
            if settling.cannot_free_workspaces:
                cut.unknown["residual"] = "this torch cannot free its cuBLAS workspaces"
            keeps_workspaces = not self._workspaces.sizes.is_per_operation
            if settle and keeps_workspaces and self._workspaces.held_by_graph and levels_of(now):
                cut.notes.append(Note("graph_alive"))
            self._is_settled = settle and not (cut.notes or cut.unknown.keys() - _OF_CACHE)
            if settle and collect:
                self.clean, self._at_rest = levels_of(now), True
            else:
                self._at_rest &= not settle and _counts(start) == _counts(now)
            has_read_history = self._describe(cut, start, settling, settle)
            if self._self_checks_left and has_read_history and self._is_settled:
                self._check_torch()
        cut.unknown |= self._doubts
        cut.notes += remarks.take() if self._owns_history else ()
        return cut

    def settle_who_records(self, after_wider_fixture: bool) -> None:
        """Between tests. The program keeps torch's history only if a wider fixture turned it on."""
        with self._reader.lock:
            if after_wider_fixture:
                self._history.leave_to_program()
            elif self._owns_history and self._history.take_back() and self._recording:
                self._history.restart(self._recording, self._tracing)
                self._note_history_start()

    def levels(self) -> dict[int, int]:
        """The requested bytes at the last cut, on each device that has a context."""
        return {device: reading.requested for device, reading in self._last.items()}

    def peaks(self) -> dict[int, int]:
        """As `levels`, for the highest that they had been since the cut before."""
        return {device: reading.requested_peak for device, reading in self._last.items()}

    def reading(self, device: int) -> Reading:
        """At the last cut."""
        return self._last.get(device, UNUSED)

    def levels_now(self) -> Levels:
        return levels_of(self._look())

    def live_blocks(self) -> dict[int, dict[int, int]] | None:
        """By device, the size of the block at each address. None if that cannot be asked."""
        if not self.levels_now():
            return {}
        return None if self._history.is_theirs else history.live_blocks()

    @property
    def can_glance(self) -> bool:
        """Whether the counters may be read while the program is at work."""
        return not self._allocator.may_call_python

    def glance(self) -> Cut:
        """The rises since the last cut, without making one. A child sends them now and then, so
        that there is a lower bound if it is killed."""
        if self._recording and self._owns_history:
            self._reader.keep_up()
        cut = Cut(allocator_settings=allocator.settings())
        for device, now in self._look().items():
            before = self._last.get(device, UNUSED)
            step = Step.of_counters(Span(now.rise_since(before)))
            step["reserved"] = Span(max(now.reserved_peak - before.reserved, 0))
            total = max(now.requested_peak - self.non_torch.unmapped(device).requested, 0)
            step.set_totals(total, now.reserved_peak, self.non_torch.level(device))
            cut.devices[device] = DeviceCut(step)
        return cut

    def activity(self) -> object:
        """Something that changes with each allocation and each free."""
        return _counts(self._look())

    def activity_at_last_cut(self) -> object:
        return _counts(self._last)

    def may_be_inside_cublas(self) -> bool:
        """Whether the last that happened on some device is the allocation of a workspace."""
        sizes = self._workspaces.sizes.in_history()
        latest = (
            event for device in devices.in_use() for event in self._history.moves(device)[-1:]
        )
        return any(level_change(event) in sizes for event in latest)

    def at_rest(self) -> bool:
        """Whether settling would be in vain, since nothing has happened after the last time."""
        self._pinned.look()
        is_still = self._at_rest and not self._pinned.has_moved
        return is_still and self.activity() == _counts(self._last)

    def is_cache_empty(self) -> bool:
        return self.activity() == self._emptied_at

    def stop(self) -> None:
        """Before the interpreter shuts down, whose last collections must not call torch."""
        if self._owns_history:
            self._marks.watch_collections(False)

    def holds_pinned(self) -> bool:
        self._pinned.look()
        return self._pinned.is_held

    @property
    def _owns_history(self) -> bool:
        """There is one history, and a pytest that is itself a measured child needs it more."""
        return not (self._guest and Probe._pytest_pid == os.getpid())

    def _note_history_start(self) -> None:
        """The counts differ from the last reading's if another thread has allocated since."""
        if self._recording:
            is_alone = not self._guest and threading.active_count() == 1
            readings = self._last if is_alone else self._look()
            self._reader.start_from({device: now.counts for device, now in readings.items()})

    def _look(self) -> Readings:
        in_use = [] if allocator.blind_spot() else devices.in_use()
        return {device: self._allocator.look(device, self._peaks) for device in in_use}

    def _take(self) -> Readings:
        readings = {d: self._allocator.take(d, self._peaks) for d in devices.in_use()}
        # Finishing those frees would wait for their streams, and one may hold a receive.
        if any(reading.frees_pending for reading in readings.values()) and devices.uses_nccl():
            for device, size in history.pending_frees().items():
                readings[device] = readings[device]._replace(
                    requested=readings[device].requested - size, pending=size, frees_pending=False
                )
        return readings

    def _check_torch(self) -> None:
        """Run the self-check at a boundary that has just been read, and charge it to nobody."""
        device = next((d for d, reading in self._last.items() if reading.allocations), None)
        if device is None or not self._history.is_recording or devices.uses_nccl():
            return
        self._self_checks_left -= 1
        with self._allocator.out_of_peaks(device):
            doubts = self_check.doubts(device, partial(self._allocator.look, device, PeakWatcher()))
        if doubts is not None:
            self._doubts, self._self_checks_left = doubts, 0
        now = self._allocator.take(device, self._peaks)
        # The levels stay as they were, so that what another thread did meanwhile still counts.
        self._last[device] = self._last[device]._replace(
            allocations=now.allocations, frees=now.frees, failed_allocations=now.failed_allocations
        )
        self.non_torch.change(device, cards.visible()[device], now.reserved)
        self._history.restart(self._recording, self._tracing)
        self._note_history_start()

    def _settle(
        self,
        settling: Settling,
        moved: bool,
        clean: Levels | None,
        thorough: Callable[[Levels], bool] | None,
    ) -> None:
        """Without `thorough`, no garbage is collected."""
        if moved or not self._is_settled:
            settling.drain_streams()
            settling.free_workspaces()
        levels, pins = levels_of(settling.readings), self._pinned.is_held
        if not (thorough and (levels or pins)):
            return

        def collect_older() -> None:
            if thorough(levels_of(settling.readings)):
                self._collector.collect_all()

        had_graph, has_worked = self._workspaces.held_by_graph, moved or not self._at_rest
        is_cheap = self._collector.is_cheap and not self._guest
        if self._guest and pins:
            settling.collect(clean, [collector.collect])
        # New garbage can hide behind older memory that was freed, so look whenever it is cheap.
        elif self._guest and (levels != clean or has_worked):
            settling.collect(clean, [partial(collector.collect, 1), collector.collect])
        elif levels != clean or pins or (has_worked and is_cheap):
            settling.collect(clean, [self._collector.collect_recent, collect_older])
        # Pinned garbage shows in no card's level. Freed during a test, it would hide a leak.
        if pins and not self._recording and (self._may_pin_garbage or clean is None):
            settling.collect(None, [self._collector.collect_all])
            self._may_pin_garbage = False
        if pins:
            self._pinned.look()
        if had_graph and not self._workspaces.held_by_graph:
            settling.free_workspaces()

    def _describe(self, cut: Cut, start: Readings, settling: Settling, settled: bool) -> bool:
        """Fill in `cut`, and return whether that took reading the history."""
        log, ledgers = self._read_history(start, settling, is_quiet=settled or not self._guest)
        gap = log.gap if log else _IS_A_PYTEST
        for device in range(len(cards.visible())) if not self._guest or self._last else ():
            interval = steps.Interval(
                device,
                start.get(device, UNUSED),
                self._last.get(device, UNUSED),
                ledgers.get(device),
                gap,
                settling.workspaces.get(device, _NOTHING_FREED).size,
                settling.garbage.get(device, _NOTHING_FREED).size,
                settling.lent.get(device, _NOTHING_FREED).size,
                had_collections=bool(log and self._marks.on(device).collections),
            )
            cut.devices[device] = self._device_cut(interval, cut)
        host = cut.devices[HOST] = DeviceCut(Step())
        if HOST in ledgers:
            host.step, host.digest = ledgers[HOST].close()
        host.step |= self._pinned.take(log and log.gap, settled, cut.unknown)
        if any(managed := self._managed.take(cut.unknown)):
            host.step["managed"] = managed
        if self._managed.level:
            host.standing = {"managed": self._managed.level}
        if self._recording and self._owns_history:
            self._add_what_needs_history(cut, log)
        if self._owns_history:
            self._marks.forget()
        return log is not None

    def _read_history(
        self, start: Readings, settling: Settling, is_quiet: bool
    ) -> tuple[history.Log | None, dict[int, Ledger]]:
        has_news = _counts(start) != _counts(self._last) or self._pinned.needs_history
        if not (self._recording and self._owns_history and has_news):
            return None, {}
        for device, freed in settling.garbage.items():
            self._marks.on(device).boundary_collection = freed.frees
        for device, freed in settling.workspaces.items():
            self._marks.on(device).workspace_frees.append(freed.frees)
        counts = {device: now.counts for device, now in self._last.items()}
        found = self._reader.finish(counts, is_quiet=is_quiet)
        self._note_history_start()
        return found

    def _device_cut(self, interval: steps.Interval, cut: Cut) -> DeviceCut:
        device, after = interval.device, interval.after
        if not (self._is_settled or devices.broken or "residual" in cut.unknown):
            tensors = None if self._guest else partial(self._addresses_of_tensors, device)
            steps.find_kept_workspaces(interval, tensors, cut)
        kept = self._workspaces.kept[device] if self._owns_history else {}
        part = steps.device_cut(interval, kept, cut)

        card = cards.visible()[device]
        outside_before = self.non_torch.level(device)
        unmapped_before = self.non_torch.unmapped(device)
        change = self.non_torch.change(device, card, after.reserved)
        if change is None:
            cut.unknown["non_torch"] = self.non_torch.why_unknown
        elif change:
            part.step["non_torch"] = Span.of(change)
            if not outside_before and self.non_torch.context_cost(card) is None:
                part.notes.append(Note("context_counted"))
        if after is not UNUSED:
            outside, unmapped = self.non_torch.level(device), self.non_torch.unmapped(device)
            ends = [(outside_before, unmapped_before), (outside, unmapped)]
            steps.add_totals(part, interval, ends, card.memory, cut)
            beyond_context = self.non_torch.beyond_context(device, card)
            is_known = outside is not None or not after.reserved
            part.on_card = after.reserved - unmapped.reserved + beyond_context if is_known else None
            part.standing = {
                "reserved": after.reserved - after.requested,
                "non_torch": beyond_context,
            }
        if interval.ledger and (size := self._marks.on(device).compilers_reserve):
            part.step["compilers_reserve"] = Span.of(size)
        if part.step["reserved"].rise:
            cut.allocator_settings = allocator.settings()
        return part

    def _add_what_needs_history(self, cut: Cut, log: history.Log | None) -> None:
        # With events missing, which blocks are new can still be told, though not their order.
        if cut.gap and (live := self.live_blocks()) is not None:
            for device in self._last:
                kept, sizes = self._workspaces.kept[device], live.get(device, {})
                cut.devices[device].live = {at: n for at, n in sizes.items() if at not in kept}
        if tracer := self._reader.tracer:
            cut.models, cut.gap = tracer.take_activity(), cut.gap or (log and log.gap)
            for device in self._last if log else ():
                part = cut.devices[device]
                part.relabelled = tracer.take_relabelled(device)
                part.recent = events = log.events.get(device, []) if log else []
                part.outline = [] if cut.gap or (log and log.is_last_piece) else outline(events)
                part.stages = stages_of(events) if part.outline else []

    def _addresses_of_tensors(self, device: int) -> set[int]:
        blocks = holders.blocks_of_tensors(self._collector.recent_objects())
        return {address for where, address in blocks if where == device}


def _counts(readings: Readings) -> dict[int, int]:
    return {device: reading.events for device, reading in readings.items() if reading.events}
