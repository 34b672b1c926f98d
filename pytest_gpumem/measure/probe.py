"""Reads one process at each boundary, and says what it did since the one before."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pytest_gpumem.measure import allocator, autograd, cards, devices, first_imports, history
from pytest_gpumem.measure.allocator import UNUSED
from pytest_gpumem.measure.measurement import Needs
from pytest_gpumem.measure.non_torch import NonTorchGauge
from pytest_gpumem.measure.settling import Levels, Readings, Settling, levels_of
from pytest_gpumem.measure.steps import Step
from pytest_gpumem.measure.trace import outline


@dataclass
class Cut:
    """What happened since the last cut."""

    steps: dict[int, Step] = field(default_factory=dict)
    logs: list[history.Log] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    workspace_notes: list[str] = field(default_factory=list)
    """Of interest only to a section that leaves the workspaces out."""
    unknown: dict[str, str] = field(default_factory=dict)


class Probe:
    """A guest measures a program from another thread, on behalf of another process."""

    _host_pid = 0  # a fork inherits its parent's probes, and does not use them

    def __init__(self, context_bytes: int | None, *, guest: bool = False) -> None:
        first_imports.prevent_frame_cycles()
        self._allocator = allocator.instance()
        self._reader = self._allocator.new_reader()
        self._history = history.instance()
        self._autograd = autograd.instance()
        self._guest = guest
        self._logging = self._tracing = False
        self._last: Readings = {}
        self._at_rest = True
        self._bare = True  # no workspace or pending free was left at the last cut
        self.non_torch = NonTorchGauge(context_bytes)
        self.clean: Levels | None = None
        """The last level known to hold no garbage."""
        self.young_since: int | None = None
        """While `collections()` is this, all that was made since is in the youngest generation."""

    def prepare(self, needs: Needs) -> None:
        """Switch on what is needed, and off what is not."""
        if not self._guest:
            Probe._host_pid = os.getpid()
        self._logging, self._tracing = needs.trace or needs.peak_without_workspaces, needs.trace
        if self._owns_history:
            self._history.restart(self._logging, with_frames=needs.trace)
        if needs.non_torch:
            self.non_torch.watch_for_first_context()
        else:
            self.non_torch.stop_watching()

    def cut(
        self,
        clean: Levels | None = None,
        *,
        collect: bool = True,
        empty_cache: bool = False,
        settle: bool = True,
    ) -> Cut:
        """Garbage is collected unless the level is `clean`. Without `settle`, nothing is freed."""
        cut = Cut()
        if self._reader.bypassed:
            cut.unknown["peak"], self._reader.bypassed = allocator.DISABLED, False
        if reason := allocator.blind_spot():
            cut.unknown["peak"] = reason
            return cut
        if settle:
            allocator.free_what_was_lent()
        if settle and not self._guest:
            self._autograd.wait()
        start, now = self._last, self._take()
        levels = levels_of(now)
        workspaces: Levels = {}
        collected: Levels = {}
        if self._logging or empty_cache or (levels and not self._is_settled(now, clean, collect)):
            settling = Settling(now, self._take, cut.notes, cut.unknown)
            if settle:
                settling.drain_streams()
                workspaces = settling.free_workspaces()
            bare = settling.readings
            if self._logging and self._owns_history:
                cut.logs.append(self._history.drain())
            if settle and collect:
                collected = settling.collect(clean, self.young_since)
            if settle and empty_cache:
                settling.empty_cache()
            if cut.logs and settling.readings is not bare:
                cut.logs.append(self._history.drain())
            now, levels = settling.readings, levels_of(settling.readings)
            self._bare = settle and not (cut.notes or cut.unknown)
        if settle and collect:
            self.clean, self._at_rest = levels, True
        else:
            self._at_rest &= not settle and _counts(start) == _counts(now)
        self._last = now
        self._add_steps(cut, start, workspaces, collected)
        return cut

    def levels(self) -> dict[int, int]:
        """The requested bytes at the last cut, on each device that has a context."""
        return {device: reading.requested for device, reading in self._last.items()}

    def peaks(self) -> dict[int, int]:
        """As `levels`, for the highest that they had been since the cut before."""
        return {device: reading.requested_peak for device, reading in self._last.items()}

    def glance(self) -> dict[int, Step]:
        """The rises since the last cut, without making one."""
        steps = {}
        for device, now in self._look().items():
            before = self._last.get(device, UNUSED)
            steps[device] = Step(
                rise=max(now.requested_peak - before.requested, 0),
                rise_without_workspaces=None,
                reserved_rise=max(now.reserved_peak - before.reserved, 0),
                non_torch_change=None,
                in_use=now.requested_peak > 0,
            )
        return steps

    def activity(self) -> object:
        """Something that changes with each allocation and each free."""
        return _counts(self._look())

    def at_rest(self) -> bool:
        """Whether settling would be in vain, since nothing has happened after the last time."""
        return self._at_rest and self.activity() == _counts(self._last)

    @property
    def _owns_history(self) -> bool:
        """There is one history, and a pytest that is itself a measured child needs it more."""
        return not (self._guest and Probe._host_pid == os.getpid())

    def _look(self) -> Readings:
        in_use = [] if allocator.blind_spot() else devices.in_use()
        return {device: self._allocator.look(device, self._reader) for device in in_use}

    def _take(self) -> Readings:
        return {d: self._allocator.take(d, self._reader) for d in devices.in_use()}

    def _is_settled(self, now: Readings, clean: Levels | None, collect: bool) -> bool:
        """Whether there is nothing to free, since nothing has happened after the last time."""
        levels = levels_of(now)
        unmoved = levels == levels_of(self._last) and _counts(now) == _counts(self._last)
        no_garbage = levels == clean or not collect
        return self._bare and unmoved and no_garbage and not self._allocator.graph_alive

    def _add_steps(self, cut: Cut, start: Readings, workspaces: Levels, collected: Levels) -> None:
        if self._guest and not cards.is_initialized():
            return
        for device, card in enumerate(cards.visible()):
            before, after = start.get(device, UNUSED), self._last.get(device, UNUSED)
            rise = max(after.requested_peak - before.requested, 0)
            step = cut.steps[device] = Step(
                rise=rise,
                rise_without_workspaces=None if workspaces.get(device) else rise,
                change=after.requested - before.requested,
                collected=collected.get(device, 0),
                reserved_rise=max(after.reserved_peak - before.reserved, 0),
                reserved_change=after.reserved - before.reserved,
                non_torch_change=self.non_torch.change(device, card, after.reserved),
                in_use=after.requested_peak > 0,
                failed_allocations=max(after.failed_allocations - before.failed_allocations, 0),
            )
            if step.non_torch_change is None:
                cut.unknown["non_torch"] = self.non_torch.why_unknown
            if cut.logs:
                self._replay(cut, device, workspaces.get(device, 0))

    def _replay(self, cut: Cut, device: int, workspaces: int) -> None:
        """Add to a step what only the allocator's history can tell."""
        step, log = cut.steps[device], cut.logs[0]
        events = log.events.get(device, [])
        if workspaces:
            history.flag_workspaces(events, workspaces)
        if workspaces and log.gap:
            cut.workspace_notes.append(f"cuBLAS workspaces were taken to be in the peak: {log.gap}")
            step.rise_without_workspaces = max(step.rise - workspaces, 0)
        elif workspaces:  # subtracting them would miss a peak that came first
            step.rise_without_workspaces = max(_path(e for e in events if "workspace" not in e))
        if not log.gap:
            step.dip = min(_path(events))
        if self._tracing:
            step.outline = outline(events)


def _path(events: Iterable[history.Event]) -> Iterator[int]:
    """The levels that `events` lead through, from zero."""
    return itertools.accumulate(map(history.level_change, events), initial=0)


def _counts(readings: Readings) -> dict[int, int]:
    return {device: reading.events for device, reading in readings.items() if reading.events}
