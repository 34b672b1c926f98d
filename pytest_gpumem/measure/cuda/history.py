"""The allocator's own log of events, which a test may be recording too."""

from __future__ import annotations

import ctypes
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from pytest_gpumem.measure.cuda import cuda_start, devices
from pytest_gpumem.measure.ledger.cut import Escape
from pytest_gpumem.measure.ledger.events import Event, level_change
from pytest_gpumem.startup import patches

MAX_EVENTS = 400_000
"""The size of the ring that torch keeps them in. It bounds the plugin's memory."""

_NOT_OFFERED = f"torch {torch.__version__} offers no allocator history"
_THEIRS = "the program was recording the allocator's history itself"
_OFF = "the allocator's history was off"
_OUTRUN = "the program allocated faster than its history could be read"
_NEVER_READ = ["free_completed"]
_ONLY_FOR_TRACES = ["segment_alloc", "segment_free"]
# A snapshot of a pool that does not exist has the history, and spares torch listing every block.
_NO_POOL = 1 << 62, 0

_calls: Any = torch._C
_add_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_record: Any = torch.cuda.memory._record_memory_history_impl  # bound now, since tests mock it
_PINNED_TOO = "record_pinned_host_memory"
HAS_PINNED = _PINNED_TOO in inspect.signature(_record).parameters


class PinnedLog(NamedTuple):
    events: list[Event]
    level: int
    """The bytes in use at its end."""


class Log(NamedTuple):
    """The events that had not been read yet, by device."""

    events: dict[int, list[Event]]
    gap: str | None = None
    """Why some are missing, if any are."""
    pinned: PinnedLog | None = None
    """The host allocator's, if it is whole."""
    is_last_piece: bool = False
    """Earlier pieces were read since the last boundary."""


@patches.MEASURING.once
def instance() -> History:
    return History()


class History:
    def __init__(self) -> None:
        self._wanted = False
        self._with_frames = False
        self._recording = False
        self._queued = False
        self._switching = False
        self._theirs = devices.has_started() and is_enabled()
        self._gap: str | None = None
        self._is_theirs_for_good = self._theirs
        self._bookmarks = (f"gpumem bookmark {number}" for number in itertools.count())
        self._bookmark: str | None = None  # where `read_on` stopped
        for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
            patches.MEASURING.wrap(torch._C, name, self._on_switch)
        # torch asks before it records stacks for itself, and ours is no recording of its own.
        patches.MEASURING.wrap(
            torch._C, "_cuda_isHistoryEnabled", lambda ask: ask() and not self._recording
        )
        patches.MEASURING.on_undo(lambda: self.restart(wanted=False, with_frames=False))

    def restart(self, wanted: bool, with_frames: bool) -> None:
        """Forget all events, and from now on record them only if `wanted`."""
        self._wanted, self._with_frames = wanted, with_frames
        self._gap = self._bookmark = None
        if devices.has_started():
            self._apply()
        elif wanted and not self._queued:
            self._queued = True
            cuda_start.when_started(self._apply, until=patches.MEASURING)

    def drain(self, unread: int) -> Log:
        """Read the rest, and empty it. `unread` is the most events that one device has to give."""
        # A trace can use part of a history. The figures cannot, and reading it is slow.
        is_outrun = unread > self._capacity and not self._with_frames
        log = Log({}, self._gap or (_OUTRUN if self._recording else _OFF))
        if self._recording and not is_outrun and (self._with_frames or not self._gap):
            log = self._read(until=None)
        self.restart(self._wanted, self._with_frames)
        return log

    def read_on(self) -> Log:
        """The events since the last call. Emptying the history would lose those of threads that
        are at work, so it gets a bookmark: the event that taking a snapshot leaves."""
        stamp(bookmark := next(self._bookmarks))
        _snapshot_of(*_NO_POOL, False)
        stamp("")
        log, self._bookmark = self._read(until=bookmark), bookmark
        return log

    def leave_to_program(self) -> None:
        """A wider fixture has turned it on, so it is meant to outlast the tests."""
        self._is_theirs_for_good = self._theirs

    def take_back(self) -> bool:
        """End a recording that an earlier test left on, which would blind every later one."""
        if was_left_on := self._theirs and not self._is_theirs_for_good:
            self._theirs = False
            self._switch(False)
        return was_left_on

    @property
    def is_tracing(self) -> bool:
        return self._wanted and self._with_frames and not self._theirs

    def moves(self, device: int | None = None) -> list[Event]:
        """The allocations and frees since the last drain, which stay in the history."""
        can_read = self._recording and hasattr(_calls, "_cuda_memorySnapshot")
        traces = _snapshot_of(*_NO_POOL)["device_traces"] if can_read else []
        chosen = traces if device is None else traces[device : device + 1]
        return [event for events in chosen for event in events if level_change(event)]

    @property
    def is_recording(self) -> bool:
        return self._recording

    @property
    def is_theirs(self) -> bool:
        return self._theirs

    @property
    def _capacity(self) -> int:
        return MAX_EVENTS + 1000  # bookmarks and failed allocations take room too

    def _read(self, until: str | None) -> Log:
        try:
            taken = _snapshot_of(*_NO_POOL)
            traces = taken["device_traces"]
        except (AttributeError, KeyError, TypeError):
            return Log({}, _NOT_OFFERED)
        unread, gap, start_time, end_time = {}, self._gap, 0.0, math.inf
        for device, events in enumerate(traces):
            start, end = _index_of(self._bookmark, events), _index_of(until, events)
            if start is None and len(events) >= self._capacity:
                gap = gap or _OUTRUN
            unread[device] = events[start:end]
            # The host's history takes no bookmarks, but it has the same clock.
            start_time = start_time if start is None else events[start]["time_us"]
            end_time = end_time if end is None else events[end]["time_us"]
        if gap or not HAS_PINNED:
            return Log(unread, gap)
        return Log(unread, pinned=_pinned_log(taken, start_time, end_time, self._capacity))

    def _apply(self) -> None:
        if self._theirs:
            self._gap = _THEIRS
        elif self._wanted or self._recording:
            self._switch(self._wanted)

    def _switch(self, on: bool) -> None:
        options = {
            "context": "alloc" if on and self._with_frames else None,
            "stacks": "python",
            "max_entries": self._capacity,
            "skip_actions": _NEVER_READ + _ONLY_FOR_TRACES * (not self._with_frames) if on else [],
            **({_PINNED_TOO: True} if HAS_PINNED and on else {}),
        }
        self._switching = True
        try:
            _record(enabled="all" if on else None, clear_history=True, **options)
            self._recording = on
        except (AttributeError, TypeError):
            self._recording = False
        finally:
            self._switching = False
        if on and not self._recording:
            self._gap = _NOT_OFFERED

    def _on_switch(self, switch: Callable[..., None], enabled: object, *args: Any) -> None:
        if self._switching:
            return switch(enabled, *args)
        if self._recording:
            self._switch(False)  # so that their history holds none of our events
        switch(enabled, *args)
        self._theirs = bool(enabled)
        self._is_theirs_for_good &= self._theirs
        self._gap = Escape(_THEIRS)
        return None


def stamp(text: str) -> None:
    """The history keeps `text` with each of this thread's events, from now on."""
    _calls._cuda_setMemoryMetadata(text)


def snapshot() -> dict[str, Any]:
    taken: dict[str, Any] = _calls._cuda_memorySnapshot(None)
    return taken


def segments_of(pool: tuple[int, int]) -> list[dict[str, Any]]:
    """In place of `MemPool.snapshot`, which has the fault that `_snapshot_of` avoids."""
    return list(_snapshot_of(*pool)["segments"])


def _snapshot_of(*pool_and_options: int) -> Any:
    """Up to 2.14, torch drops a reference to each of these that it never took. Left alone, that
    frees a number or `False` while it is still in use. A reference too many does no harm."""
    for each in pool_and_options:
        _add_reference(each)
    return _calls._cuda_memorySnapshot(pool_and_options)


def _pinned_log(taken: dict[str, Any], start: float, end: float, most: int) -> PinnedLog | None:
    if len(events := taken["host_traces"]) >= most and events[0]["time_us"] > start:
        return None
    segments = taken["host_segments"]
    # From 2.16, an allocation is logged with the size that was asked for, and torch locks more.
    # A block's size is on its segment, which is either still there or has its end in the log.
    sizes = {segment["address"]: segment["total_size"] for segment in segments}
    for event in reversed(events):
        if event["action"] == "segment_free":
            sizes[event["addr"]] = event["size"]
        else:
            event["size"] = sizes.get(event["addr"], event["size"])
    unread = [event for event in events if start < event["time_us"] <= end]
    return PinnedLog(unread, sum(segment["allocated_size"] for segment in segments))


def _index_of(bookmark: str | None, events: list[Event]) -> int | None:
    if bookmark is None:
        return None
    return next((i for i, event in enumerate(events) if event["user_metadata"] == bookmark), None)


def live_blocks() -> dict[int, dict[int, int]] | None:
    """By device, the size of the block at each address."""
    sizes: dict[int, dict[int, int]] = {}
    try:
        for device, block in _blocks():
            if block["state"] == "active_allocated":
                sizes.setdefault(device, {})[block["address"]] = block["requested_size"]
    except (AttributeError, KeyError):
        return None
    return sizes


def pending_frees() -> Counter[int]:
    """By device, the bytes that the program has freed and that still wait for a stream."""
    sizes: Counter[int] = Counter()
    for device, block in _blocks():
        if block["state"] not in ("active_allocated", "inactive"):
            sizes[device] += block["requested_size"]
    return sizes


def in_own_pools(device: int) -> int:
    """The requested bytes outside the default pool. Only a pool's own allocator can unmap any."""
    segments = _snapshot_of(0, 0, False)["segments"]
    on_device = (each for each in segments if each["device"] == device)
    return sum(each["requested_size"] for each in on_device if any(each["segment_pool_id"]))


def _blocks() -> Iterator[tuple[int, dict[str, Any]]]:
    for segment in _snapshot_of(0, 0, False)["segments"]:  # all pools, no history
        yield from ((segment["device"], block) for block in segment["blocks"])


def is_enabled() -> bool:
    return bool(getattr(torch._C, "_cuda_isHistoryEnabled", bool)())
