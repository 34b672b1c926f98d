"""The allocator's own log of events, which a test may be recording too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pytest_gpumem.measure import autograd, cards, cuda_start
from pytest_gpumem.measure.autograd import BackwardPass
from pytest_gpumem.startup import patches

MAX_EVENTS = 100_000

_NOT_OFFERED = f"torch {torch.__version__} offers no allocator history"
_THEIRS = "the program was recording the allocator's history itself"

Event = dict[str, Any]


class Log(NamedTuple):
    """What happened since the last drain. `gap` says why events are missing, if any are."""

    events: dict[int, list[Event]]
    backward_passes: list[BackwardPass]
    gap: str | None = None


@functools.cache
def instance() -> History:
    patches.HISTORY.on_undo(instance.cache_clear)
    return History()


class History:
    def __init__(self) -> None:
        self._wanted = False
        self._with_frames = False
        self._recording = False
        self._queued = False
        self._switching = False
        self._theirs = cards.is_initialized() and _is_enabled()
        self._gap: str | None = None
        self._autograd = autograd.instance()
        for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
            patches.HISTORY.wrap(torch._C, name, self._on_switch)

    def restart(self, wanted: bool, with_frames: bool) -> None:
        """Forget all events, and from now on record them only if `wanted`."""
        self._wanted, self._with_frames = wanted, with_frames
        self._gap, self._autograd.passes = None, [] if wanted and with_frames else None
        if cards.is_initialized():
            self._apply()
        elif wanted and not self._queued:
            self._queued = True
            cuda_start.when_started(self._apply, until=patches.WAITING)

    def drain(self) -> Log:
        gap = self._gap
        try:
            traces = snapshot()["device_traces"] if self._recording else []
        except (AttributeError, KeyError):
            traces, gap = [], _NOT_OFFERED
        if any(len(events) >= MAX_EVENTS for events in traces):
            gap = f"the allocator's history overflowed its {MAX_EVENTS:,} events"
        log = Log(dict(enumerate(traces)), self._autograd.passes or [], gap)
        self.restart(self._wanted, self._with_frames)
        return log

    def _apply(self) -> None:
        if self._theirs:
            self._gap = _THEIRS
        elif self._wanted or self._recording:
            self._switch(self._wanted)

    def _switch(self, on: bool) -> None:
        self._switching = True
        try:
            torch.cuda.memory._record_memory_history(
                enabled="all" if on else None,
                context="alloc" if on and self._with_frames else None,
                stacks="python",
                max_entries=MAX_EVENTS,
                clear_history=True,
            )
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
    taken: dict[str, Any] = torch.cuda.memory._snapshot()
    return taken


def level_change(event: Event) -> int:
    """How `event` moves the requested bytes."""
    action = event["action"]
    size: int = event["size"]
    return size if action == "alloc" else -size if action == "free_completed" else 0


def flag_workspaces(events: list[Event], freed: int) -> None:
    """Flag the events of the cuBLAS workspaces, whose `freed` bytes were the last to be freed."""
    addresses = set()
    for event in reversed(events):
        if freed > 0 and event["action"] == "free_completed":
            freed -= event["size"]
            addresses.add(event["addr"])
            event["workspace"] = True
        elif event["action"] == "alloc" and event["addr"] in addresses:
            addresses.remove(event["addr"])
            event["workspace"] = True


def _is_enabled() -> bool:
    return bool(getattr(torch._C, "_cuda_isHistoryEnabled", bool)())
