"""Reads one process at each boundary, and says what it did since the one before."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.measure import (
    allocator,
    autograd,
    cards,
    collector,
    devices,
    first_imports,
    history,
    holders,
    interludes,
    workspaces,
)
from pytest_gpumem.measure.allocator import UNUSED, Reading
from pytest_gpumem.measure.blocks import Move
from pytest_gpumem.measure.interludes import Interludes
from pytest_gpumem.measure.measurement import Needs
from pytest_gpumem.measure.non_torch import NonTorchGauge
from pytest_gpumem.measure.replay import Boundary, replay
from pytest_gpumem.measure.settling import Freed, Levels, Readings, Settling, levels_of
from pytest_gpumem.measure.steps import Step
from pytest_gpumem.measure.tracing import tracer
from pytest_gpumem.measure.tracing.trace import outline

GRAPH_ALIVE = "a CUDA graph is alive, so cuBLAS workspaces were not freed, and peak may lack one"

_RACED = "another thread was allocating at a boundary"
_IS_A_HOST = "it is a pytest that measures its own tests"
_REPLAYED = ("alloc", "free_requested")
_USUAL_WORKSPACES = 2  # the main thread's and autograd's
_NOTHING_FREED = Freed()


@dataclass
class Cut:
    """What happened since the last cut."""

    steps: dict[int, Step] = field(default_factory=dict)
    moves: dict[int, list[Move]] = field(default_factory=dict)
    log: history.Log | None = None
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
        self._workspaces = workspaces.instance()
        self._interludes = interludes.instance()
        self._collector = collector.instance()
        self._guest = guest
        self._recording = self._tracing = False
        self._tracer: tracer.Tracer | None = None
        self._last: Readings = {}
        self._history_start: dict[int, tuple[int, int]] = {}  # the allocations and frees before it
        self._at_rest = True
        self._bare = True  # no workspace or pending free was left at the last cut
        self._kept_workspaces: dict[int, set[int]] = {}  # the addresses on each device
        self.non_torch = NonTorchGauge(context_bytes)
        self.clean: Levels | None = None
        """The last level known to hold no garbage."""

    def prepare(self, needs: Needs, measuring: bool) -> None:
        """Switch on what is needed, and off what is not."""
        if not self._guest:
            Probe._host_pid = os.getpid()
            self._interludes.watch_collections(measuring)
        wanted = measuring and self._owns_history, measuring and needs.trace
        if wanted != (self._recording, self._tracing):
            self._recording, self._tracing = wanted
            if self._tracer and self._owns_history:
                self._tracer.stop()
            self._tracer = tracer.instance() if all(wanted) else None
            if self._owns_history:
                self._history.restart(*wanted)
                self._note_history_start()
            if self._tracer and not self._guest:
                self._tracer.watch()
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
        """Without `settle`, nothing is freed.

        No garbage is looked for at the level `clean`. Objects older than the test are searched for
        it only if `thorough` says so of the level that is left.
        """
        cut = Cut()
        if self._reader.bypassed:
            cut.unknown["peak"], self._reader.bypassed = allocator.DISABLED, False
        if reason := allocator.blind_spot():
            cut.unknown["peak"] = reason
            return cut
        # Freeing or waiting would end another thread's capture, or abort after a sticky error.
        settle = settle and not (devices.captures or devices.broken)
        if settle:
            allocator.free_what_was_lent()
        if settle and not self._guest:
            self._autograd.wait()
        start, settling = self._last, Settling(self._take(), self._take)
        moved = _counts(settling.readings) != _counts(start)
        if settle:
            self._settle(settling, moved, clean if collect else None, collect and thorough)
        if settle and empty_cache:
            settling.empty_cache()
        self._last = now = settling.readings
        if settling.cannot_free_workspaces:
            cut.unknown["residual"] = "this torch cannot free its cuBLAS workspaces"
        if settle and self._workspaces.held_by_graph and levels_of(now):
            cut.notes.append(GRAPH_ALIVE)
        self._bare = settle and not (cut.notes or cut.unknown)
        if settle and collect:
            self.clean, self._at_rest = levels_of(now), True
        else:
            self._at_rest &= not settle and _counts(start) == _counts(now)
        self._add_steps(cut, start, settling, is_quiet=settle or not self._guest)
        return cut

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

    def live_blocks(self) -> dict[tuple[int, int], int] | None:
        if not self.levels_now():
            return {}
        return None if self._history.is_theirs else history.live_blocks()

    def glance(self) -> dict[int, Step]:
        """The rises since the last cut, without making one."""
        if self._tracer:
            self._tracer.keep_up()
        steps = {}
        for device, now in self._look().items():
            before = self._last.get(device, UNUSED)
            steps[device] = Step(
                rise=max(now.requested_peak - before.requested, 0),
                rise_without_workspaces=None,
                own_rise=None,
                reserved_rise=max(now.reserved_peak - before.reserved, 0),
                non_torch_change=None,
                in_use=now.requested_peak > 0,
            )
        return steps

    def activity(self) -> object:
        """Something that changes with each allocation and each free."""
        return _counts(self._look())

    def activity_at_last_cut(self) -> object:
        return _counts(self._last)

    def may_be_inside_cublas(self) -> bool:
        """Whether the last that happened on some device is the allocation of a workspace."""
        sizes, latest = self._workspaces.sizes(), self._history.latest_events()
        return any(event["action"] == "alloc" and event["size"] in sizes for event in latest)

    def at_rest(self) -> bool:
        """Whether settling would be in vain, since nothing has happened after the last time."""
        return self._at_rest and self.activity() == _counts(self._last)

    @property
    def _owns_history(self) -> bool:
        """There is one history, and a pytest that is itself a measured child needs it more."""
        return not (self._guest and Probe._host_pid == os.getpid())

    def _note_history_start(self) -> None:
        """They differ from the last reading's counts if another thread has allocated since."""
        if self._recording:
            is_alone = not self._guest and threading.active_count() == 1
            readings = self._last if is_alone else self._look()
            self._history_start = {d: (now.allocations, now.frees) for d, now in readings.items()}
            if self._tracer:
                self._tracer.start_from(self._history_start)

    def _look(self) -> Readings:
        in_use = [] if allocator.blind_spot() else devices.in_use()
        return {device: self._allocator.look(device, self._reader) for device in in_use}

    def _take(self) -> Readings:
        return {device: self._allocator.take(device, self._reader) for device in devices.in_use()}

    def _settle(
        self,
        settling: Settling,
        moved: bool,
        clean: Levels | None,
        thorough: Callable[[Levels], bool] | bool,
    ) -> None:
        """With `thorough` False, no garbage is collected."""
        if moved or not self._bare:
            settling.drain_streams()
            settling.free_workspaces()
        levels = levels_of(settling.readings)
        if not (callable(thorough) and levels):
            return

        def collect_older() -> None:
            if thorough(levels_of(settling.readings)):
                self._collector.collect_all()

        had_graph, has_worked = self._workspaces.held_by_graph, moved or not self._at_rest
        if self._guest and levels != clean:
            settling.collect(clean, partial(collector.collect, 0), collector.collect)
        # New garbage can hide behind older memory that was freed, so look whenever it is cheap.
        elif levels != clean or (has_worked and self._collector.is_cheap and not self._guest):
            settling.collect(clean, self._collector.collect_recent, collect_older)
        if had_graph and not self._workspaces.held_by_graph:
            settling.free_workspaces()

    def _add_steps(self, cut: Cut, start: Readings, settling: Settling, is_quiet: bool) -> None:
        if self._guest and not devices.has_started():
            return
        history_start = self._history_start
        events = {d: now.events - start.get(d, UNUSED).events for d, now in self._last.items()}
        pauses = self._interludes.take() if self._owns_history else {}
        if any(events.values()) and self._recording:
            most, labeller = max(events.values()), self._tracer
            cut.log = labeller.drain(most, look=is_quiet) if labeller else self._history.drain(most)
            self._note_history_start()
        elif any(events.values()):
            cut.log = history.Log({}, _IS_A_HOST, _IS_A_HOST)
        for device, card in enumerate(cards.visible()):
            before, after = start.get(device, UNUSED), self._last.get(device, UNUSED)
            rise = max(after.requested_peak - before.requested, 0)
            step = cut.steps[device] = Step(
                rise=rise,
                rise_without_workspaces=rise,
                change=after.requested - before.requested,
                collected=settling.garbage.get(device, _NOTHING_FREED).size,
                reserved_rise=max(after.reserved_peak - before.reserved, 0),
                reserved_change=after.reserved - before.reserved,
                non_torch_change=self.non_torch.change(device, card, after.reserved),
                in_use=after.requested_peak > 0,
                failed_allocations=max(after.failed_allocations - before.failed_allocations, 0),
            )
            if step.non_torch_change is None:
                cut.unknown["non_torch"] = self.non_torch.why_unknown
            if cut.log and events.get(device):
                replayed = [e for e in cut.log.events.get(device, ()) if e["action"] in _REPLAYED]
                counts = before.allocations, before.frees
                is_whole = history_start.get(device, (0, 0)) == counts and len(replayed) == (
                    after.allocations + after.frees - sum(counts)
                )
                if gap := cut.log.gap or (None if is_whole else _RACED):
                    self._make_do(cut, gap, device, settling, pauses.get(device))
                    _flag_last_frees(replayed, after, device, settling)
                else:
                    self._replay(cut, replayed, device, counts, settling, pauses.get(device))
            if settling.workspaces:
                self._kept_workspaces.pop(device, None)

    def _make_do(
        self, cut: Cut, gap: str, device: int, settling: Settling, pauses: Interludes | None
    ) -> None:
        """Fill in a step from the counters alone."""
        step = cut.steps[device]
        step.own_rise, cut.unknown["own_peak"] = None, gap
        if pauses and pauses.collections:
            cut.unknown["collected"] = gap
        if freed := settling.workspaces.get(device, _NOTHING_FREED).size:
            cut.workspace_notes.append(f"cuBLAS workspaces were taken to be in the peak: {gap}")
            step.rise_without_workspaces = step.steady_rise = max(step.rise - freed, 0)

    def _replay(
        self,
        cut: Cut,
        events: list[history.Event],
        device: int,
        counts: tuple[int, int],
        settling: Settling,
        pauses: Interludes | None,
    ) -> None:
        """Fill in a step with what only the allocator's history can tell."""
        step = cut.steps[device]
        kept = self._kept_workspaces.setdefault(device, set())
        newly_kept = (
            {} if self._bare or "residual" in cut.unknown else self._unfreed(device, events)
        )
        boundary = Boundary(
            *counts,
            settling.workspaces.get(device, _NOTHING_FREED).frees,
            settling.garbage.get(device, _NOTHING_FREED).frees,
            kept | newly_kept.keys(),
        )
        found = replay(events, boundary, pauses)
        kept -= {event["addr"] for event in events if event["action"] != "alloc"}
        kept |= newly_kept.keys()

        step.rise, step.rise_without_workspaces = found.rise, found.rise_without_workspaces
        step.steady_rise, step.dip, step.workspaces = found.steady_rise, found.dip, found.workspaces
        step.change += found.older_workspaces_freed - sum(newly_kept.values())
        step.collected += found.collected
        step.rise_beside_workspace = found.rise_beside_workspace
        cut.moves[device] = found.moves
        if found.compilers_scratch:
            cut.notes.append(
                f"peak leaves out {format_size(found.compilers_scratch)} that a compiler took for "
                "tuning, as it does only while its cache is cold"
            )
        if self._tracing:
            step.outline = outline(events)

    def _unfreed(self, device: int, events: list[history.Event]) -> dict[int, int]:
        """The new workspaces that must stay, known by their size and by having no tensor."""
        if devices.broken or (self._guest and not self._workspaces.held_by_graph):
            return {}
        last, sizes = {event["addr"]: event for event in events}, self._workspaces.sizes()
        found = {
            address: event["size"]
            for address, event in last.items()
            if event["action"] == "alloc" and event["size"] in sizes
        }
        if self._guest:  # it must not list objects, which can break another thread's work
            room = _USUAL_WORKSPACES - len(self._kept_workspaces.get(device, ()))
            return dict(list(found.items())[:room])
        tensors = holders.blocks_of_tensors(self._collector.recent_objects() if found else ())
        for address in {address for where, address in tensors if where == device}:
            found.pop(address, None)
        return found


def _flag_last_frees(
    events: list[history.Event], after: Reading, device: int, settling: Settling
) -> None:
    """For a trace's sake, where the events are not whole: their end can still be counted back."""
    frees = after.frees - sum(event["action"] != "alloc" for event in events)
    freed = (kind.get(device, _NOTHING_FREED) for kind in (settling.workspaces, settling.garbage))
    replay(events, Boundary(0, frees, *(each.frees for each in freed)), None)


def _counts(readings: Readings) -> dict[int, int]:
    return {device: reading.events for device, reading in readings.items() if reading.events}
