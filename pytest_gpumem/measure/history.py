"""The allocator's own log of events, which a test may be recording too."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pytest_gpumem.measure import autograd, cuda_start, devices
from pytest_gpumem.measure.autograd import BackwardPass
from pytest_gpumem.startup import patches

MAX_EVENTS = 400_000
"""The most allocations and frees between two boundaries. It bounds the plugin's memory."""

_NOT_OFFERED = f"torch {torch.__version__} offers no allocator history"
_THEIRS = "the program was recording the allocator's history itself"
_ONLY_FOR_TRACES = ["free_completed", "segment_alloc", "segment_free", "snapshot"]
_ENTRIES_PER_EVENT = 3  # at most, with those

# Bound now, since tests mock them.
_record: Any = getattr(torch.cuda.memory, "_record_memory_history_impl", None)
_OPTIONS = set(inspect.signature(_record).parameters) if _record else set()
_snapshot = torch.cuda.memory._snapshot

_PINNED_TOO = "record_pinned_host_memory"
HAS_PINNED = _PINNED_TOO in _OPTIONS

Event = dict[str, Any]


class PinnedLog(NamedTuple):
    events: list[Event]
    level: int
    """The bytes in use at its end."""


class Log(NamedTuple):
    """What happened since the last drain. `gap` says why events are missing, if any are."""

    events: dict[int, list[Event]]
    backward_passes: list[BackwardPass]
    gap: str | None = None
    pinned: PinnedLog | None = None
    """The host allocator's, if it is whole."""


@functools.cache
def instance() -> History:
    """The one for this process, until its patches are undone."""
    patches.HISTORY.on_undo(instance.cache_clear)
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
        self._autograd = autograd.instance()
        for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
            patches.HISTORY.wrap(torch._C, name, self._on_switch)
        patches.HISTORY.on_undo(lambda: self.restart(wanted=False, with_frames=False))

    def restart(self, wanted: bool, with_frames: bool) -> None:
        """Forget all events, and from now on record them only if `wanted`."""
        self._wanted, self._with_frames = wanted, with_frames
        self._gap, self._autograd.passes = None, [] if wanted and with_frames else None
        if devices.has_started():
            self._apply()
        elif wanted and not self._queued:
            self._queued = True
            cuda_start.when_started(self._apply, until=patches.WAITING)

    def drain(self, events: int) -> Log:
        """`events` is the most allocations and frees that one device has had since then."""
        gap, traces, pinned = self._gap, [], None
        if events > MAX_EVENTS:
            gap = f"the allocator's history overflowed its {MAX_EVENTS:,} events"
        elif not (gap or self._recording):
            gap = "the allocator's history was off"
        # A trace can use part of a history. The figures cannot, and reading it is slow.
        if self._recording and (self._with_frames or not gap):
            try:
                taken = snapshot()
                traces, pinned = taken["device_traces"], None if self._gap else _pinned_log(taken)
            except (AttributeError, KeyError):
                gap = _NOT_OFFERED
        log = Log(dict(enumerate(traces)), self._autograd.passes or [], gap, pinned)
        self.restart(self._wanted, self._with_frames)
        return log

    def latest_events(self) -> list[Event]:
        """The last allocation or free on each device, left in the history."""
        traces = snapshot()["device_traces"] if self._recording else []
        moves = ([event for event in events if level_change(event)] for events in traces)
        return [events[-1] for events in moves if events]

    @property
    def is_theirs(self) -> bool:
        return self._theirs

    def _apply(self) -> None:
        if self._theirs:
            self._gap = _THEIRS
        elif self._wanted or self._recording:
            self._switch(self._wanted)

    def _switch(self, on: bool) -> None:
        lean = "skip_actions" in _OPTIONS and not self._with_frames
        options = {
            "context": "alloc" if on and self._with_frames else None,
            "stacks": "python",
            "max_entries": MAX_EVENTS * (1 if lean else _ENTRIES_PER_EVENT) + 1000,
            **({"skip_actions": _ONLY_FOR_TRACES} if lean and on else {}),
            **({_PINNED_TOO: True} if HAS_PINNED and on else {}),
        }
        self._switching = True
        try:
            if "clear_history" in _OPTIONS:
                options["clear_history"] = True
            elif on and self._recording:  # before torch 2.8, only switching it off empties it
                _record(enabled=None, **options)
            _record(enabled="all" if on else None, **options)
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
        self._gap = _THEIRS
        return None


def snapshot() -> dict[str, Any]:
    taken: dict[str, Any] = _snapshot()
    return taken


def _pinned_log(taken: dict[str, Any]) -> PinnedLog | None:
    if not HAS_PINNED or len(events := taken["host_traces"]) >= MAX_EVENTS:
        return None
    return PinnedLog(events, sum(segment["allocated_size"] for segment in taken["host_segments"]))


def live_blocks() -> dict[tuple[int, int], int] | None:
    """Each block's size, by device and address.

    It reads the history too, so ask only while that is empty: with C++ stacks it takes minutes.
    """
    try:
        return {
            (segment["device"], block["address"]): block["requested_size"]
            for segment in snapshot()["segments"]
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        }
    except (AttributeError, KeyError):
        return None


def level_change(event: Event) -> int:
    """How `event` moves the level. A free counts when asked for, however far behind the GPU is."""
    action = event["action"]
    size: int = event["size"]
    return size if action == "alloc" else -size if action == "free_requested" else 0


def is_enabled() -> bool:
    return bool(getattr(torch._C, "_cuda_isHistoryEnabled", bool)())
