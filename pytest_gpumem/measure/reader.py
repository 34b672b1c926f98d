"""Feeds the allocator's history to the ledgers: at each boundary, and in between if it is long.

torch keeps its history in a ring of fixed size. So a thread looks now and then, and reads the ring
before it is overrun. That bounds the plugin's memory however long a test runs.
"""

from __future__ import annotations

import contextlib
import os
import threading
from _thread import allocate_lock
from collections.abc import Mapping

from pytest_gpumem.measure.children.threads import start_unseen
from pytest_gpumem.measure.cuda import allocator, cuda_start, devices, history, marks, workspaces
from pytest_gpumem.measure.cuda.history import Log
from pytest_gpumem.measure.cuda.pinned import PinnedGauge
from pytest_gpumem.measure.ledger.cut import HOST
from pytest_gpumem.measure.ledger.events import MOVES_LEVEL, Counts, Event, Marks, level_change
from pytest_gpumem.measure.ledger.ledger import Ledger
from pytest_gpumem.measure.tracing import tracer
from pytest_gpumem.startup import patches

_SECONDS_BETWEEN_LOOKS = 0.05


@patches.MEASURING.once
def instance() -> Reader:
    return Reader()


class Reader:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held during a boundary, so that no piece is read in the middle of one."""
        self.tracer: tracer.Tracer | None = None
        self._history, self._marks = history.instance(), marks.instance()
        self._pinned: PinnedGauge | None = None  # None while nothing is measured
        self._start: Mapping[int, Counts] = {}
        self._ledgers: dict[int, Ledger] = {}
        self._gap: str | None = None
        self._pinned_count = self._pieces = self._watching_pid = 0

    def switch(self, pinned: PinnedGauge | None, *, traced: bool) -> None:
        """Empty the history, and record from now on if a gauge is given for its pinned memory."""
        if self.tracer:
            self.tracer.stop()
        self._pinned, self.tracer = pinned, tracer.instance() if pinned and traced else None
        workspaces.instance().sizes.mark(pinned is not None)
        self._history.restart(pinned is not None, traced)

    def start_from(self, counts: Mapping[int, Counts]) -> None:
        """The history has been emptied, after so many events on each device."""
        self._start, self._ledgers, self._gap, self._pieces = counts, {}, None, 0
        self._pinned_count = self._pinned.allocations if self._pinned else 0
        if self.tracer:
            self.tracer.start_from(counts)

    def watch(self) -> None:
        """Call `keep_up` in the background, from when CUDA starts until pytest ends."""
        if self._watching_pid != (pid := os.getpid()):
            self._watching_pid = pid
            cuda_start.when_started(lambda: self._start_thread(pid), until=patches.MEASURING)

    def keep_up(self) -> None:
        with self.lock:
            if not (self._pinned and self._history.is_recording) or allocator.blind_spot():
                return
            now = {device: allocator.instance().counts(device) for device in devices.in_use()}
            behind = [counts.events - self._on(d).position.events for d, counts in now.items()]
            pinned_count = self._pinned.count_now()
            if max([2 * (pinned_count - self._pinned_count), *behind]) > history.MAX_EVENTS // 2:
                self._take_in(log := self._history.read_on(), {})
                self._pinned_count, self._pieces = pinned_count, self._pieces + 1
                for device, counts in now.items() if log.gap else ():
                    self._on(device).position = counts

    def finish(self, now: Mapping[int, Counts], *, is_quiet: bool) -> tuple[Log, dict[int, Ledger]]:
        """Read the rest. `is_quiet` says that no other thread is changing the program's models."""
        behind = (counts.events - self._on(d).position.events for d, counts in now.items())
        log = self._history.drain(max(behind, default=0))
        if self.tracer and is_quiet and (self._pieces or _leaves_a_block(log)):
            self.tracer.look_at_models()
        self._take_in(log, now)
        return log._replace(gap=self._gap, is_last_piece=self._pieces > 0), self._ledgers

    def _on(self, device: int) -> Ledger:
        if device not in self._ledgers:
            of_cublas, start = workspaces.instance(), self._start.get(device, Counts())
            known = (of_cublas.sizes.true_sizes, of_cublas.kept[device]) if device != HOST else ()
            self._ledgers[device] = Ledger(start, *known, traced=self.tracer is not None)
        return self._ledgers[device]

    def _take_in(self, log: Log, ends: Mapping[int, Counts]) -> None:
        self._gap = self._gap or log.gap
        if self.tracer:
            self.tracer.label(log)
        for device, events in log.events.items():
            if events and device in devices.in_use():
                ledger = self._on(device)
                if device in ends:
                    _count_back(ledger, events, ends[device])
                ledger.add(events, self._marks.on(device))
        if self._pinned:
            self._pinned.add(log.pinned)
        if self.tracer and log.pinned and log.pinned.events:
            self._on(HOST).add(log.pinned.events, Marks())

    def _start_thread(self, pid: int) -> None:
        if pid != os.getpid():  # a fork has inherited the request
            return
        running = allocate_lock()
        running.acquire()

        def work() -> None:
            while not running.acquire(timeout=_SECONDS_BETWEEN_LOOKS):
                # A test may have mocked torch. What is lost then shows as a gap at the boundary.
                with contextlib.suppress(Exception):
                    if not allocator.instance().may_call_python:
                        self.keep_up()

        def stop() -> None:
            if pid == os.getpid():
                running.release()
                join()

        join = start_unseen(work)
        patches.MEASURING.on_undo(stop)


def _leaves_a_block(log: Log) -> bool:
    return any(
        "alloc" in {e["addr"]: e["action"] for e in events if level_change(e)}.values()
        for events in log.events.values()
    )


def _count_back(ledger: Ledger, events: list[Event], end: Counts) -> None:
    """Where events are missing, number the last ones from the end, so that the boundary's own frees
    are still recognised. The ledger's start moves too, which shows that it is not whole."""
    actions = [event["action"] for event in events]
    allocations, frees = map(actions.count, MOVES_LEVEL)
    if (first := Counts(end.allocations - allocations, end.frees - frees)) != ledger.position:
        ledger.start, ledger.position = Counts(-1, -1), first


def _after_fork() -> None:
    if instance.cache_info().currsize:
        instance().lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
