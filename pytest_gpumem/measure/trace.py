"""Replays the allocator's history to find the lines that hold memory."""

from __future__ import annotations

import gc
import itertools
import pickle
from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path

import torch

from pytest_gpumem.data.results import Site, TraceData
from pytest_gpumem.measure import history
from pytest_gpumem.measure.autograd import BackwardPass
from pytest_gpumem.measure.history import Event, Log
from pytest_gpumem.measure.sites import largest_sites

_OUTLINE_POINTS = 50
_EVENTS_KEPT = 100_000

Blocks = dict[int, Event]  # the allocation of each live block, by address


class Trace:
    """The blocks that one section allocated: those still live, and those live at its peak."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._live: defaultdict[int, Blocks] = defaultdict(dict)
        self._at_peak: dict[int, Blocks] = {}
        self._level: defaultdict[int, int] = defaultdict(int)
        self._peak: defaultdict[int, int] = defaultdict(int)
        self._collected: defaultdict[int, Blocks] = defaultdict(dict)
        self._reserving: defaultdict[int, Blocks] = defaultdict(dict)
        self._just_reserved: defaultdict[int, int] = defaultdict(int)  # for the next allocation
        self._out_of_memory: dict[int, Blocks] = {}
        self._backward_passes: list[BackwardPass] = []
        self._complete = True
        self.recent: defaultdict[int, deque[Event]] = defaultdict(
            lambda: deque(maxlen=_EVENTS_KEPT)
        )

    def add(self, log: Log) -> None:
        self._complete &= log.gap is None
        self._backward_passes += log.backward_passes
        for device, events in log.events.items():
            if events:
                self._replay(device, events)
                self.recent[device].extend(events)

    def summary(self) -> TraceData:
        def sites(blocks: Mapping[int, Blocks]) -> list[Site]:
            return largest_sites(blocks, self._backward_passes, self._root)

        out_of_memory = sites(self._out_of_memory)
        return {
            "peak": sites(self._at_peak),
            "own_peak": [],
            "parts": {"peak": {}},
            "residual": sites(self._live),
            "collected": sites(self._collected),
            "reserved": sites(self._reserving),
            "out_of_memory": out_of_memory[0] if out_of_memory else None,
            "complete": self._complete,
        }

    def awaits_backward(self) -> bool:
        """Whether a tensor made here is still attached to a graph, though no backward pass ran."""
        if self._backward_passes:
            return False
        addresses = {address for blocks in self._live.values() for address in blocks}
        return any(
            tensor.grad_fn is not None
            and tensor.layout is torch.strided
            and tensor.untyped_storage().data_ptr() in addresses
            for tensor in gc.get_referrers(torch.Tensor)  # get_objects can break another thread
            if type(tensor) is torch.Tensor and tensor.is_cuda
        )

    def save_snapshot(self, path: Path) -> None:
        """Write what PyTorch's memory viewer opens."""
        snapshot = history.snapshot()
        devices = range(len(snapshot["device_traces"]))
        snapshot["device_traces"] = [list(self.recent[device]) for device in devices]
        path.write_bytes(pickle.dumps(snapshot))

    def _replay(self, device: int, events: list[Event]) -> None:
        changes = map(history.level_change, events)
        levels = list(itertools.accumulate(changes, initial=self._level[device]))
        self._level[device], highest = levels[-1], max(levels)
        until_peak = 0
        if highest > self._peak[device]:
            self._peak[device], until_peak = highest, levels.index(highest)
            self._apply(device, events[:until_peak])
            self._at_peak[device] = dict(self._live[device])
        self._apply(device, events[until_peak:])

    def _apply(self, device: int, events: list[Event]) -> None:
        live = self._live[device]
        for event in events:
            if event["action"] == "alloc":
                live[event["addr"]] = event
                if taken := self._just_reserved.pop(device, 0):
                    _keep(self._reserving[device], {**event, "size": taken})
            elif event["action"] == "free_requested":
                if (allocation := live.pop(event["addr"], None)) and "garbage" in event:
                    _keep(self._collected[device], allocation)
            elif event["action"] in ("segment_alloc", "segment_map"):
                self._just_reserved[device] += event["size"]
            elif event["action"] == "oom":
                self._out_of_memory = {device: {0: event}}


def _keep(blocks: Blocks, event: Event) -> None:
    if len(blocks) < _EVENTS_KEPT:
        blocks[len(blocks)] = event


def outline(events: list[Event]) -> tuple[tuple[int, int], ...]:
    """The highest and last level in each of some equal slices of the time that `events` took."""
    if len(events) < 2:
        return ()
    first = events[0]["time_us"]
    duration = max(events[-1]["time_us"] - first, 0) + 1
    points, level = [(0, 0)], 0
    for event in events:
        reached = min((event["time_us"] - first) * _OUTLINE_POINTS // duration + 1, _OUTLINE_POINTS)
        points += [(level, level)] * (reached - len(points))
        level += history.level_change(event)
        points[-1] = max(points[-1][0], level), level
    return tuple(points)
