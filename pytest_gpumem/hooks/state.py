"""Gives each block that outlives its test, fixture or import the name of what holds it."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpumem.baselines.project import Project
from pytest_gpumem.checks.sharing.naming import Namer
from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.ledger.inventory import Inventory
from pytest_gpumem.measure.measurement import Measurement

if TYPE_CHECKING:
    from pytest_gpumem.hooks.judging import Judging
    from pytest_gpumem.measure.heap.holders import Holder, Root, Where


class State:
    def __init__(self, inventory: Inventory, judging: Judging) -> None:
        from pytest_gpumem.measure.heap.holders import Heap  # it imports torch

        self._inventory, self._judging = inventory, judging
        self._heap = Heap(judging.stores.projects.top)
        self._just_found: dict[Block, list[Holder]] = {}
        self._pinned: Counter[str] = Counter()  # the bytes under each holder, when last looked at
        self.left_outside_torch: Counter[str] = Counter()
        """By test. Whether it has been freed since is not known."""
        self.fixture_values: Callable[[], Iterable[Root]] = tuple
        """Those of the wider fixtures that are set up, oldest first."""

    def holders_of(self, blocks: Sequence[Block]) -> dict[Block, list[Holder]]:
        """Of those that the project's globals or fixtures hold. The first is the one to record."""
        wanted = [block for block in blocks if not block.in_child]
        found, self._just_found = self._just_found, {}
        if not found.keys() >= set(wanted):
            found, _ = self._find(wanted)
        return {block: holders for block in wanted if (holders := found[block])}

    def unreached(self, blocks: list[Block]) -> list[Block]:
        """Those to which no global or fixture leads. `name` comes next, and reuses the search."""
        self._just_found, reached = self._find([block for block in blocks if block.holder is None])
        return [block for block in blocks if (block.device, block.address) not in reached]

    def name(self, blocks: Iterable[Block], nodeid: str, fixture: str | None = None) -> None:
        """A block that `fixture` made, and that nothing older holds, is that fixture's alone."""
        blocks = [block for block in blocks if block.alive and block.holder is None]
        found, spellings = self.holders_of(blocks), self._speller(nodeid)
        for block in blocks:
            block.left_by = None if fixture else nodeid
            if not (holders := found.get(block)):
                block.private, block.name = (
                    fixture is not None,
                    f"made by fixture {fixture}" * bool(fixture),
                )
                self._inventory.assign(block, block.name)
                continue
            # A leak is often a list, so nothing is excused for being in one.
            names = [spellings(h) for h in holders if h is holders[0] or h.kind != "list"]
            block.name = names[0][0]
            block.aliases = tuple(sorted({each[0] for each in names} - {block.name}))
            known = self._judging.shared_state_on(block.device, nodeid)
            on_record = known.recorded_holder([name for each in names for name in each], block.size)
            self._inventory.assign(block, on_record, holders[0].kind)

    def name_pinned(self, measurement: Measurement, nodeid: str) -> None:
        """Pinned memory has no history on older torch, so it goes by each holder's total."""
        if not measurement.pinned_residual:
            measurement.pinned_before = dict(self._pinned)
            return
        spellings, before, self._pinned = self._speller(nodeid), self._pinned, Counter()
        for size, holder in self._heap.pinned(self._roots()):
            self._pinned[spellings(holder)[0]] += size
        measurement.pinned_before = dict(before)
        if measurement.pinned_residual > 0:
            measurement.pinned_left = dict(self._pinned - before)

    def tally_release(self, teardown: Measurement, blocks: list[Block]) -> None:
        """Of the setup's `blocks`. pytest still has the fixture's value, so one may be alive."""
        held = self.holders_of([block for block in blocks if block.alive])
        released, still_held = Counter[str](), Counter[str]()
        for block in blocks:
            (still_held if block in held else released)[block.name] += block.size
        teardown.released, teardown.still_held = dict(released), dict(still_held)

    def reached_from(self, values: Iterable[object]) -> set[Where]:
        from pytest_gpumem.measure.heap.holders import Root  # it imports torch

        return self._heap.find(set(), [Root("", value, "") for value in values])[1]

    def borrowers(self) -> dict[tuple[str, int], str]:
        return {key: block.borrower or "" for key, block in self._inventory.borrowed.items()}

    def lend(self, blocks: Iterable[Block], nodeid: str) -> None:
        for block in blocks:
            if block.alive and block.borrower is None:
                self._inventory.lend(block, nodeid)

    def _roots(self) -> list[Root]:
        return [*self._heap.globals(), *self.fixture_values()]

    def _find(self, blocks: list[Block]) -> tuple[dict[Block, list[Holder]], set[Where]]:
        wanted = {(block.device, block.address): block for block in blocks}
        found, reached = self._heap.find(set(wanted), self._roots())
        return {block: found.get(where, []) for where, block in wanted.items()}, reached

    def _speller(self, nodeid: str) -> Callable[[Holder], list[str]]:
        project = self._judging.stores.of(nodeid).project
        sources = functools.cache(lambda: list(map(_source, self._heap.own_modules.values())))
        namer = Namer(self._judging.test_ids, sources, project.checkout.portable)
        return functools.cache(
            lambda h: namer.spellings(h.name, self._module_name(h.module, project))
        )

    def _module_name(self, module: str, project: Project) -> str:
        """The project's own go by their paths, since pytest's names for them can repeat."""
        file = self._heap.own_modules.get(module)
        return os.path.relpath(file, project.root).replace(os.sep, "/") if file else module


def _source(file: str) -> str:
    try:
        return _read(file, os.stat(file).st_mtime_ns) if file.endswith(".py") else ""  # noqa: PTH116
    except OSError:
        return ""


@functools.cache
def _read(file: str, _modified: int) -> str:
    return Path(file).read_text("utf-8-sig", "replace")
