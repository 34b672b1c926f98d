"""A section is the sum of the cuts that were made while it was active."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pytest_gpumem.data import capacities
from pytest_gpumem.data.figures import Figures
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.measure.ledger.blocks import Block, Key
from pytest_gpumem.measure.ledger.cut import HOST, Cut, DeviceCut, Escape
from pytest_gpumem.measure.ledger.figures import figures_of
from pytest_gpumem.measure.ledger.own_blocks import OwnBlocks
from pytest_gpumem.measure.ledger.processes import (
    Contribution,
    Life,
    Process,
    together,
    with_release,
)
from pytest_gpumem.measure.ledger.span import Step
from pytest_gpumem.measure.measurement import Measurement, Needs, ProcessFigures, numbered
from pytest_gpumem.measure.tracing.sites import Project
from pytest_gpumem.measure.tracing.trace import Trace


@dataclass
class _Account:
    """One process's part of a section."""

    process: Process
    totals: defaultdict[int, Step] = field(default_factory=lambda: defaultdict(Step))
    blocks: defaultdict[int, OwnBlocks] = field(default_factory=lambda: defaultdict(OwnBlocks))
    notes: dict[Note, None] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)

    def figures(self) -> ProcessFigures:
        """On the devices where it did something."""
        devices, host = _figures(self.totals, self.unknown), self.totals[HOST]
        uses_host = host["pinned"].rise or host["managed"].rise
        moved = {device: figures for device, figures in devices.items() if figures.moved}
        notes = list(self.notes)
        if reason := self.unknown.get("peak"):
            notes.append(Note("not_measured", reason=reason))
        shown = moved or dict(list(devices.items())[: 1 if uses_host else 0])
        return ProcessFigures(self.process.pid, self.process.command, shown, notes)


class OpenSection:
    """A test, phase or fixture that is being measured."""

    def __init__(self, measurement: Measurement, needs: Needs, epoch: int = 0) -> None:
        self.measurement, self.needs = measurement, needs
        self.epoch = epoch
        """The collector's, as it began."""
        self.trace: Trace | None = None
        self.paused: list[OpenSection] = []
        """The sections that wait for this one to end, and are charged nothing meanwhile."""
        self.totals: defaultdict[int, Step] = defaultdict(Step)
        """Of all processes together, by device."""
        self.workspaces: defaultdict[int, dict[str, int]] = defaultdict(dict)  # by stream
        self.notes: dict[Note, None] = {}  # an ordered set
        self.unknown: dict[str, str] = {}
        self.expected_failures = 0
        self.on_cards_at_start: int | None = None
        self._accounts: dict[Process | None, _Account] = {
            None: _Account(Process(os.getpid(), "pytest"))
        }
        self._troughs: defaultdict[int, int] = defaultdict(int)
        self._is_summed: dict[int, bool] = {}
        self._most_reserved = 0
        self._found: dict[str, int] = {}
        self._capacity_names: dict[str, int] = {}

    @property
    def devices(self) -> list[int]:
        return [device for device in self.totals if device != HOST]

    @property
    def holds_more(self) -> bool:
        """Than as it began, on some device."""
        return any(self.totals[device]["requested"].change > 0 for device in self.devices)

    def find_in_place(self, found: dict[str, int]) -> None:
        self.measurement.found = self._found = found

    def start_tracing(self, project: Project) -> None:
        self.needs = replace(self.needs, trace=True)
        self.trace = Trace(project)

    def add(self, contributions: list[Contribution], start: float, end: float) -> None:
        """Charge it with what each process did in that time."""
        lives: defaultdict[int, list[Life]] = defaultdict(list)
        for contribution in contributions:
            process = contribution.process
            if process and process not in self._accounts:
                self._accounts[process] = _Account(process)
            account = self._accounts[process]
            for device, step in self._charge(account, contribution).items():
                lives[device].append(Life(account.process, step))
        if self.trace:
            self.trace.end_stretch()
        for device, on_device in lives.items():
            step, is_summed = together(on_device)
            before, moved = self.totals[device]["requested"], step["requested"]
            if before.change + moved.rise > before.rise:
                self._is_summed[device] = is_summed
            self._troughs[device] = min(self._troughs[device], before.change + moved.low)
            if device != HOST and end > start and (moved.rise or moved.change or before.change):
                self._draw(device, step, contributions, start, end)
            self.totals[device] = self.totals[device].then(step)

    def take_trough(self, device: int) -> int:
        """The lowest level since the last call."""
        trough = self._troughs[device]
        self._troughs[device] = self.totals[device]["requested"].change
        return trough

    def level_in_this_process(self, device: int) -> int:
        return self._accounts[None].totals[device]["requested"].change

    def fill_in(self, now: float) -> Measurement:
        """Bring the measurement up to date."""
        measurement = self.measurement
        measurement.ended, measurement.pending = now, False
        if compiled := max((t["compilers_reserve"].rise for t in self.totals.values()), default=0):
            cached = self._found.get("reserved", 0) + compiled  # later work may have reused it
            measurement.found = {**self._found, "reserved": cached}
        measurement.devices = _figures(self.totals, self.unknown)
        measurement.totals, measurement.unknown = dict(self.totals), dict(self.unknown)
        measurement.processes = self._process_figures()
        measurement.own_blocks = {
            device: owns for device in self.devices if (owns := self._own_blocks(device))
        }
        if self.trace:
            measurement.trace = self.trace.summary(measurement.devices)
            measurement.pinned_sites = self.trace.pinned_sites()
            measurement.built_graph = self.trace.built_graph
            measurement.ran_backward = self.trace.ran_backward
        measurement.garbage_in_children = self._garbage_in_children()
        failed = sum(step["failed_allocations"].rise for step in self.totals.values())
        measurement.failed_allocations = failed - self.expected_failures
        measurement.coded_notes = [*self.notes, *self._notes_on_totals()]
        return measurement

    def blocks_gained(self, device: int) -> int | None:
        """How many more are alive than as it began. None if the allocator's history has a gap."""
        if "own_peak" in self.unknown:
            return None
        older = sum(len(own.older_freed) for own in self._own_blocks(device))
        return len(self.blocks_held(device)) - older

    def blocks_held(self, device: int) -> list[Block]:
        """Its own that are alive, each process's in the order of their allocation."""
        return [block for own in self._own_blocks(device) for block in own.live if block.alive]

    def older_keys_freed(self) -> list[Key]:
        owns = (own for device in self.devices for own in self._own_blocks(device))
        return [b.key for own in owns for b in own.older_freed if b.holder is not None]

    @property
    def swept_older_garbage(self) -> bool:
        return any(own.swept_older_garbage for d in self.devices for own in self._own_blocks(d))

    def _garbage_in_children(self) -> dict[int, int]:
        children = [account for process, account in self._accounts.items() if process]
        return {
            device: sum(child.totals[device]["swept"].change for child in children)
            for device in (self.devices if children else ())
        }

    def _own_blocks(self, device: int) -> list[OwnBlocks]:
        return [each.blocks[device] for each in self._accounts.values() if device in each.blocks]

    def _charge(self, account: _Account, contribution: Contribution) -> dict[int, Step]:
        """Add to one process's account, and return its step on each device."""
        steps: defaultdict[int, Step] = defaultdict(Step)
        self.measurement.child_phases += contribution.phases
        for cut in contribution.cuts:
            self._take_remarks(account, cut, is_child=contribution.process is not None)
            for device, part in cut.devices.items():
                steps[device] = steps[device].then(self._with_own_levels(account, device, part))
                if part.step["reserved"].rise > self._most_reserved:
                    self._most_reserved = part.step["reserved"].rise
                    self.measurement.allocator_settings = cut.allocator_settings
            if self.trace and (gap := self.trace.add(account.process, cut, account.blocks)):
                self.notes[Note("trace_incomplete", reason=gap)] = None
        for device in {*steps, *account.totals} if contribution.has_ended else ():
            steps[device] = with_release(steps[device], account.totals[device])
        for device, step in steps.items():
            account.totals[device] = account.totals[device].then(step)
        return steps

    def _with_own_levels(self, account: _Account, device: int, part: DeviceCut) -> Step:
        if not part.digest:
            return part.step
        self.workspaces[device] |= part.digest.workspaces
        account.blocks[device].sizes_dropped |= part.digest.sizes_passed
        return Step(part.step | account.blocks[device].follow(part.digest.moves))

    def _take_remarks(self, account: _Account, cut: Cut, is_child: bool) -> None:
        notes = [*cut.notes, *(cut.workspace_notes * self.needs.peak_without_workspaces)]
        for device, part in cut.devices.items():
            notes += [Note(note.code, **note.fields, device=device) for note in part.notes]
        for note in notes:
            if note.code == capacities.NOTE:
                name, capacity = capacities.from_note(note)
                self.measurement.capacities[numbered(name, self._capacity_names)] = capacity
            else:
                (account.notes if is_child else self.notes)[note] = None
        for figure, why in cut.unknown.items():
            account.unknown.setdefault(figure, why)
            if figure not in self.unknown or (
                isinstance(why, Escape) and not isinstance(self.unknown[figure], Escape)
            ):
                self.unknown[figure] = type(why)(f"{account.process}: {why}") if is_child else why

    def _process_figures(self) -> list[ProcessFigures]:
        """Of those that have something to show, oldest first; none unless a child has."""
        if len(self._accounts) == 1:
            return []
        accounts = sorted(self._accounts.values(), key=lambda account: account.process.started)
        shown = [f for account in accounts if (f := account.figures()).devices or f.coded_notes]
        return shown if any(process.pid != os.getpid() for process in shown) else []

    def _notes_on_totals(self) -> Iterator[Note]:
        host = self.totals[HOST]
        if host["pinned_by_timing"].rise and host["pinned"].rise >= MiB:
            yield Note("pinned_by_timing")
        for account in self._accounts.values():
            for note in account.notes:
                yield Note("in_child", process=str(account.process), cause=note)
        if host["managed"].rise:
            yield Note("managed", size=host["managed"].rise)
        for device in self.devices:
            step = self.totals[device]
            if self._is_summed.get(device):
                yield Note("summed_peaks", device=device)
            if step["requested"].low < 0:
                yield Note("dipped", device=device, depth=-step["requested"].low)
            if "own_peak" not in self.unknown and step["own_repeatable"].rise > step["own"].rise:
                yield Note("cycles_wait", device=device, size=step["repeatable"].rise)

    def _draw(
        self, device: int, step: Step, contributions: list[Contribution], start: float, end: float
    ) -> None:
        level, (rise, change, _) = self.totals[device]["requested"].change, step["requested"]
        parts = (cut.devices.get(device) for each in contributions for cut in each.cuts)
        moving = [part for part in parts if part and any(part.step["requested"])]
        outline = (len(moving) == 1 and moving[0].outline) or [(rise, change)]
        width, total = (end - start) / len(outline), step["total"].rise
        self.measurement.timeline.setdefault(device, []).extend(
            [start + i * width, start + (i + 1) * width, level + top, level + last]
            for i, (top, last) in enumerate(outline)
        )
        self.measurement.stages.setdefault(device, []).extend(
            (name, start + first * (end - start), start + last * (end - start))
            for name, first, last in (moving[0].stages if len(moving) == 1 else ())
        )
        self.measurement.timeline_from_zero.setdefault(device, []).extend(
            [min(total - rise + top, total), step["total_reserved"].rise] for top, _ in outline
        )


def _figures(totals: defaultdict[int, Step], unknown: dict[str, str]) -> dict[int, Figures]:
    host = totals[HOST]
    return {d: figures_of(totals[d], host, unknown) for d in sorted(totals) if d != HOST}
