"""Opens and closes sections, and charges them for what this process and its children do."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.measure import clock
from pytest_gpumem.measure.children.tracker import ChildTracker
from pytest_gpumem.measure.cuda import allocator, cards, devices
from pytest_gpumem.measure.cuda.nvml import Card
from pytest_gpumem.measure.heap import collector, garbage
from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.ledger.cut import Cut
from pytest_gpumem.measure.ledger.inventory import Inventory
from pytest_gpumem.measure.ledger.processes import Contribution
from pytest_gpumem.measure.measurement import Measurement, Needs
from pytest_gpumem.measure.probe import Probe
from pytest_gpumem.measure.section import OpenSection
from pytest_gpumem.measure.settling import Levels
from pytest_gpumem.measure.tracing.sites import Project

_WORTH_EMPTYING_FOR = 32 * MiB


class Meter:
    """Measures any number of nested or overlapping sections. It needs working counters."""

    def __init__(
        self,
        tracker: ChildTracker,
        context_bytes: int | None = None,
        trace_root: Path | None = None,
        own_code: tuple[str, ...] = (),
    ) -> None:
        """`context_bytes` is a context's cost, if known; `trace_root` turns tracing on."""
        self.inventory = Inventory()
        self.before_collecting: Callable[[], None] = lambda: None
        self.unreached: Callable[[list[Block]], list[Block]] = list
        """Of some blocks, those to which no global or fixture leads. The rest are no garbage."""
        self._probe = Probe(context_bytes)
        self._collector = collector.instance()
        self._tracker = tracker
        self._context_bytes = context_bytes
        self._traced = trace_root and Project(trace_root, own_code)
        self._lock = threading.RLock()
        self._active: list[OpenSection] = []
        self._outermost: OpenSection | None = None
        self._cards_at_start: list[Card] = []
        self._last_time = clock.now()
        self._suspects_old_garbage = False
        self._counted: object = {}  # the probe's activity when the inventory last caught up
        self._unclaimed: list[Block] = []
        self._rise_outside = 0
        tracker.attach(context_bytes)

    def open(self, name: str, needs: Needs, *, exclusive: bool = False) -> OpenSection:
        """Start a section. An exclusive one pauses all others, which are not charged for it.

        A test or a fixture starts with an empty cache, so that `reserved` is its own. A phase does
        so only if it needs to: that would mend the fragmentation that its test is to show.
        """
        with self._lock:
            first = not self._active
            with collector.paused():
                if first:
                    self._start_afresh()
                self._cut(
                    self._probe.clean,
                    lambda _: self._may_hold_garbage() if first else self._suspects_old_garbage,
                    empty_cache=needs.empty_cache or first or exclusive,
                )
                self._suspects_old_garbage = False
                measurement = Measurement(name, started=self._last_time)
                sizes = enumerate(card.memory for card in self._cards_at_start)
                measurement.card_memory = {device: size for device, size in sizes if size}
                measurement.older_by_holder = dict(self.inventory.by_holder)
                if first or exclusive:
                    measurement.held_before = dict(self.inventory.held)
                self._collector.before_section()
                section = OpenSection(measurement, needs, epoch=self._collector.epoch)
                section.find_in_place(self.inventory.standing())
                section.on_cards_at_start = self.inventory.on_cards()
                if self._traced:
                    section.start_tracing(self._traced)
                if exclusive:
                    section.paused, self._active = self._active, []
                self._active.append(section)
                self._prepare()
            if first:
                self._begin(section)
            return section

    def peek(self, section: OpenSection) -> Measurement:
        """The figures so far. No garbage is collected, so `residual` means nothing yet."""
        with self._lock, collector.paused():
            self._cut(collect=False)
            return section.fill_in(self._last_time)

    def settle(self) -> None:
        """Bring the open sections' totals up to date, with no garbage in them."""
        with self._lock, collector.paused():
            self._cut(self._probe.clean, lambda _: False)

    def set_objects_aside(self) -> None:
        """Spare the many boundaries to come a walk through what the test has imported or built."""
        with self._lock:
            self._collector.set_aside_again()

    def awaiting_collection(self, section: OpenSection, least: int) -> int:
        """The most that only garbage held on one device at the last boundary, after which the
        program must not have run. Looking is slow, so it is 0 where it cannot be `least`."""
        with self._lock, collector.paused():
            held = {device: section.blocks_held(device) for device in section.devices}
            if devices.broken or all(sum(b.size for b in each) < least for each in held.values()):
                return 0
            now, found = self._probe.levels_now(), garbage.blocks_in_cycles()
            # An automatic collection may have come since.
            sizes = Counter({d: then - now.get(d, 0) for d, then in self._probe.levels().items()})
            for block in itertools.chain(*held.values()):
                if not block.in_child and (block.device, block.address) in found:
                    sizes[block.device] += block.size
            return max([0, *sizes.values()])

    @property
    def is_measuring(self) -> bool:
        return bool(self._active)

    def may_hold_memory(self, section: OpenSection) -> bool:
        """False only if nothing of the section's own is left, and it was last seen unchanged."""
        with self._lock:
            has_moved = self._probe.activity() != self._probe.activity_at_last_cut()
            is_left = section.holds_more or any(map(section.blocks_held, section.devices))
            return has_moved or is_left or self._probe.holds_pinned()

    def note(self, note: Note) -> None:
        for section in self._active:
            section.notes[note] = None

    def card_names(self) -> list[str]:
        return [card.name for card in self._cards()]

    def close(self, section: OpenSection) -> Measurement:
        with self._lock, collector.paused():
            try:
                self._cut_at_end(section)
                if section is self._outermost:
                    self._note_what_lingers(section)
                measurement = section.fill_in(self._last_time)
                start, end = section.on_cards_at_start, self.inventory.on_cards()
                measurement.on_cards = None if start is None or end is None else (start, end)
                if section.paused:  # which are not to inherit its cache
                    self._cut(collect=False, empty_cache=True)
            finally:
                self.abandon(section)
            return measurement

    def abandon(self, section: OpenSection) -> None:
        """Stop a section without reading it."""
        with self._lock:
            for sections in (self._active, *(other.paused for other in self._active)):
                if section in sections:
                    sections.remove(section)
            self._active += section.paused
            section.paused = []
            if section is self._outermost:  # a timeout can strike while an inner one is opening
                self._active = []
            self._prepare()
            if section is self._outermost:
                self._outermost = None
                self._collector.end()

    def take_unclaimed(self, is_worth_collecting_for: Callable[[list[Block]], bool]) -> list[Block]:
        """The live blocks that were allocated outside every section, since the last call."""
        with self._lock, collector.paused():
            self._catch_up()
            if self._unclaimed and is_worth_collecting_for(self._unclaimed):
                self._collector.collect_recent()
                self._catch_up()
                if is_worth_collecting_for(self._unclaimed) and self._may_hold_garbage():
                    self._collector.collect_all()
                    self._catch_up()
            blocks, self._unclaimed = self._unclaimed, []
            return blocks

    def settle_who_records(self, after_wider_fixture: bool) -> None:
        self._probe.settle_who_records(after_wider_fixture)
        self._tracker.settle_who_records(after_wider_fixture)

    def count_as_held_before(self) -> None:
        """A wider fixture is set up after its first test has begun, and is older all the same."""
        if self._outermost:
            self._outermost.find_in_place(self.inventory.standing())
            measurement = self._outermost.measurement
            measurement.older_by_holder = dict(self.inventory.by_holder)
            measurement.held_before = dict(
                self.inventory.held + Counter(self._outermost.older_keys_freed())
            )

    def has_unseen_activity(self) -> bool:
        """Whether anything was allocated or freed outside every section."""
        moved = self._unclaimed or self._probe.activity() != self._counted
        return bool(moved) and not devices.broken

    def rise_outside_sections(self) -> int:
        """The highest rise on any device since the last section or call. Nothing is settled."""
        with self._lock, collector.paused():
            cut = self._probe.cut(collect=False, settle=False)
            rise, self._rise_outside = max(self._rise_outside, _highest_rise(cut)), 0
            return rise

    def expect_failed_allocations(self, count: int) -> None:
        """Tell the active sections that running out of memory so often was only a result."""
        with self._lock:
            for section in self._active:
                section.expected_failures += count

    def suspect_garbage(self, *, old: bool = False) -> None:
        """Collect at the next boundary: a cycle may have been dropped, which moves no level."""
        self._probe.clean = None
        self._suspects_old_garbage |= old

    def _start_afresh(self) -> None:
        self._cards_at_start = cards.visible()
        if self._tracker.forked:  # the tests themselves run in a fork, as under pytest-forked
            self._tracker = ChildTracker()
            self._tracker.start()
            self._tracker.attach(self._context_bytes)
        self.settle_who_records(after_wider_fixture=False)

    def _begin(self, section: OpenSection) -> None:
        self._outermost, allocator.instance().emptied = section, {}
        self._rise_outside *= not section.needs.whole_test
        at_start = self._probe.clean
        self._collector.begin(
            holds_memory=lambda: self._probe.levels_now() != at_start or self._probe.holds_pinned()
        )

    def _cut_at_end(self, section: OpenSection) -> None:
        """A full collection takes a third of a second, so it is run only where it can matter."""
        levels = self._probe.levels().items()
        start = {d: level - section.level_in_this_process(d) for d, level in levels}
        clean = None if self._probe.clean is None else {d: n for d, n in start.items() if n}
        is_test_that_left_memory = False

        def is_full_collection_due(left: Levels) -> bool:
            nonlocal is_test_that_left_memory
            suspected, self._suspects_old_garbage = self._suspects_old_garbage, False
            if section.needs.whole_test and not (suspected or self._probe.holds_pinned()):
                is_test_that_left_memory = True
                return False
            rise = max(level - start.get(device, 0) for device, level in left.items())
            limit = section.needs.residual_limit if section.epoch == self._collector.epoch else 0
            return suspected or section.needs.whole_test or (limit is not None and rise > limit)

        self._cut(clean, is_full_collection_due)
        if is_test_that_left_memory:
            blocks = self.inventory.of_this_process()
            doubtful = [block for block in self.unreached(blocks) if not block.has_unseen_holder]
            if doubtful or sum(block.size for block in blocks) != sum(
                self._probe.levels().values()
            ):
                self._cut(clean, lambda _: True)
            for block in doubtful:
                block.has_unseen_holder = True

    def _may_hold_garbage(self) -> bool:
        """Between tests. False if a global or a fixture leads to every live block."""
        self._catch_up()
        blocks = self.inventory.of_this_process()
        is_all = sum(block.size for block in blocks) == sum(self._probe.levels_now().values())
        return not is_all or self._probe.holds_pinned() or bool(self.unreached(blocks))

    def _note_what_lingers(self, section: OpenSection) -> None:
        if section.swept_older_garbage:
            section.notes[Note("older_garbage")] = None
        if section.holds_more and section.needs.whole_test and devices.uses_nccl():
            section.notes[Note("unwaited_collectives")] = None
        for device, then in allocator.instance().emptied.items():
            now = self._probe.reading(device)
            freed_since = min(then.requested - now.requested, now.reserved - now.requested)
            if now.allocations == then.allocations and freed_since >= _WORTH_EMPTYING_FOR:
                section.notes[Note("freed_after_emptying", size=freed_since, device=device)] = None

    def _cards(self) -> list[Card]:
        """A test may set CUDA_VISIBLE_DEVICES for a child's sake, and that renumbers nothing."""
        if self._active and not devices.has_started():
            return self._cards_at_start
        return cards.visible()

    def _prepare(self) -> None:
        """Switch on what the active sections need, and off what they do not."""
        needs = Needs.of_all(section.needs for section in self._active)
        self._probe.prepare(needs, measuring=bool(self._active))
        self._tracker.prepare(needs, measuring=bool(self._active))

    def _cut(
        self,
        clean: Levels | None = None,
        thorough: Callable[[Levels], bool] = lambda _: False,
        *,
        collect: bool = True,
        empty_cache: bool = False,
    ) -> None:
        """Charge the active sections for the time since the last cut, and settle."""
        if collect:
            self.before_collecting()
        cut = self._probe.cut(clean, collect=collect, thorough=thorough, empty_cache=empty_cache)
        children = self._tracker.cut(self._devices_by_uuid, collect, empty_cache)
        contributions = [Contribution(None, [cut]), *children]
        for each in contributions:
            for each_cut in each.cuts:
                self.inventory.follow(each.process, each_cut)
        if self._active:
            self._counted = self._probe.activity_at_last_cut()
        elif cut.gap:
            self._rise_outside = _highest_rise(cut)
            self._catch_up()
        began, self._last_time = self._last_time, clock.now()
        for section in self._active:
            section.add(contributions, began, self._last_time)
        if ended := [Contribution(each.process) for each in children if each.has_ended]:
            waiting = [paused for section in self._active for paused in section.paused]
            for section in waiting:  # it grows meanwhile
                section.add(ended, began, began)
                waiting += section.paused
            for each in ended:
                self.inventory.forget(each.process)

    def _catch_up(self) -> None:
        """Bring the inventory up to date with what happened while no history was recorded."""
        if (activity := self._probe.activity()) != self._counted:
            self._counted, live = activity, self._probe.live_blocks()
            for device in devices.in_use() if live is not None else ():
                moves = self.inventory.match(None, device, (live or {}).get(device, {}))
                self._unclaimed += [m.block for m in moves if m.block and m.kind == "allocated"]
        self._unclaimed = [block for block in self._unclaimed if block.alive]

    def _devices_by_uuid(self) -> dict[str, int]:
        return {card.uuid: device for device, card in enumerate(self._cards())}


def _highest_rise(cut: Cut) -> int:
    return max((part.step["requested"].rise for part in cut.devices.values()), default=0)
