"""A child's allocator history, sent to the parent so that its lines can be named too."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from pytest_gpumem.data.results import Site, TraceData
from pytest_gpumem.measure.autograd import BackwardPass
from pytest_gpumem.measure.children.totals import Contribution, Process
from pytest_gpumem.measure.history import Log
from pytest_gpumem.measure.sites import MAX_SITES
from pytest_gpumem.measure.trace import Trace

_ACTIONS = ("alloc", "free_requested", "segment_alloc", "segment_map", "oom")
_FIELDS = ("action", "addr", "size", "time_us", "workspace", "garbage")


def pack(log: Log, uuids: list[str]) -> dict[str, Any]:
    """Only what a `Trace` reads, with each distinct stack once."""
    stacks: dict[tuple[tuple[str, int, str], ...], int] = {}

    def packed(event: dict[str, Any]) -> dict[str, Any]:
        stack = tuple([(f["filename"], f["line"], f["name"]) for f in event.get("frames", ())])
        kept = {field: event[field] for field in _FIELDS if field in event}
        return {**kept, "stack": stacks.setdefault(stack, len(stacks))}

    events = {
        uuids[device]: [packed(event) for event in events if event["action"] in _ACTIONS]
        for device, events in log.events.items()
        if events
    }
    return {"events": events, "stacks": list(stacks), "passes": log.backward_passes, "gap": log.gap}


def unpack(packed: dict[str, Any]) -> Log:
    """By now the events are keyed by the parent's device numbers."""
    stacks = [
        [{"filename": filename, "line": line, "name": name} for filename, line, name in stack]
        for stack in packed["stacks"]
    ]
    events = {
        device: [{**event, "frames": stacks[event["stack"]]} for event in events]
        for device, events in packed["events"].items()
    }
    return Log(events, [BackwardPass(*fields) for fields in packed["passes"]], packed["gap"])


class ChildTraces:
    """One section's trace for each child."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._traces: dict[Process, Trace] = {}
        self._ended: set[Process] = set()
        self.untraced: dict[Process, None] = {}  # an ordered set

    def add(self, contributions: list[Contribution]) -> None:
        for contribution in contributions:
            logs = [unpack(packed) for packed in contribution.logs]
            if logs:
                trace = self._traces.setdefault(contribution.process, Trace(self._root))
                for log in logs:
                    trace.add(log)
            has_gap = any(log.gap for log in logs) or contribution.lower_bound or not logs
            if has_gap and any(step.rise for step in contribution.steps.values()):
                self.untraced[contribution.process] = None
            if contribution.ended != math.inf:
                self._ended.add(contribution.process)

    def merged_with(self, own: TraceData) -> TraceData:
        """The lines at each process's own peak, and those that living processes still hold."""
        peak, residual, out_of_memory = own["peak"], own["residual"], own["out_of_memory"]
        collected, reserved = own["collected"], own["reserved"]
        for process, trace in self._traces.items():
            theirs = trace.summary()
            peak = _merge(peak, theirs["peak"])
            collected = _merge(collected, theirs["collected"])
            reserved = _merge(reserved, theirs["reserved"])
            if process not in self._ended:
                residual = _merge(residual, theirs["residual"])
            out_of_memory = out_of_memory or theirs["out_of_memory"]
        return {
            "peak": peak,
            "own_peak": [],
            "parts": own["parts"],
            "residual": residual,
            "collected": collected,
            "reserved": reserved,
            "out_of_memory": out_of_memory,
            "complete": own["complete"] and not self.untraced,
        }


def _merge(ours: list[Site], theirs: list[Site]) -> list[Site]:
    if not (ours and theirs):
        return ours or theirs
    # A site with no line, such as a workspace, is nobody's fault and never leads.
    return sorted(ours + theirs, key=lambda site: (not site["line"], -site["size"]))[:MAX_SITES]
