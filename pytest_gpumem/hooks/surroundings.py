"""What a test finds on the card: its fixtures, and what imports and earlier tests have left."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from pytest_gpumem.config.marker import stable_nodeid
from pytest_gpumem.data.notes import Note
from pytest_gpumem.hooks.instruments import Instruments
from pytest_gpumem.hooks.wide_fixtures import Instance
from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.measurement import Measurement
from pytest_gpumem.parallel import items

_STARVING_SHARE = 20  # a twentieth of the card
_stale_key = pytest.StashKey[Any]()
"""The widest node whose fixtures must be set up afresh; None once they have been."""


class SurroundingsOfItem:
    """Implements `Surroundings`, for a test that is being measured."""

    def __init__(self, item: pytest.Item, instruments: Instruments) -> None:
        assert instruments.meter
        assert instruments.state
        assert instruments.wide_fixtures
        self._item, self._inventory = item, instruments.meter.inventory
        self._state, self._wide = instruments.state, instruments.wide_fixtures

    def older_blocks(self, fn: object) -> tuple[list[Block], list[Block]]:
        of_fixtures = {
            b for each in self._wide.used_by(self._item) for b in each.setup.blocks_left()
        }
        of_fixtures.update(block for _, block in self._grown())
        values = getattr(self._item, "funcargs", None) or {}
        reached = self._state.reached_from([fn, *values.values()])
        ours: list[Block] = []
        others: list[Block] = []
        for block in (b for b in self._inventory.all_blocks() if b.holder is not None):
            is_import = block.left_by is not None and "::" not in block.left_by
            is_reached = not block.in_child and (block.device, block.address) in reached
            (ours if block in of_fixtures or is_import or is_reached else others).append(block)
        return ours, others

    def growth_of_fixtures(self) -> list[Block]:
        return [] if _stale_key in self._item.stash else [block for _, block in self._grown()]

    def ask_for_fresh_fixtures(self) -> Note:
        grown = self._grown()
        instances = dict.fromkeys(instance for instance, _ in grown)
        nodes = (instance.node for instance in instances)
        self._item.stash[_stale_key] = min(nodes, key=lambda node: len(node.listchain()))
        names = ", ".join(repr(instance.setup.name) for instance in instances)
        size = sum(block.size for block in {block for _, block in grown})
        return Note("fixtures_have_grown", names=names, size=size)

    def starved_by(self, measurement: Measurement, asked_for: int) -> Note | None:
        """For a test that ran out of memory, unless an empty card would not have served it."""
        outside = measurement.found.get("non_torch", 0)
        left = Counter({t: min(n, outside) for t, n in self._state.left_outside_torch.items()})
        for block in self._inventory.all_blocks():
            left[block.left_by or ""] += block.size
        del left[""], left[self._item.nodeid], left[stable_nodeid(self._item)]
        capacity = max(measurement.card_memory.values(), default=0)
        if not left or (+left).total() < capacity // _STARVING_SHARE or asked_for > capacity:
            return None
        [(culprit, size)] = left.most_common(1)
        return Note("starved", size=size, culprit=culprit) if size > 0 else None

    def _grown(self) -> list[tuple[Instance, Block]]:
        """What earlier tests have added to the fixtures that this one uses."""
        left = [block for block in self._inventory.all_blocks() if block.left_by]
        return [
            (instance, block)
            for instance in (self._wide.used_by(self._item) if left else ())
            for block in left
            if _is_part_of(block, instance)
        ]


def _is_part_of(block: Block, fixture: Instance) -> bool:
    if block.in_child:  # which has no holders, so any server's block may be this one's
        return bool(fixture.setup.processes)
    named = re.compile(rf"fixture {re.escape(fixture.setup.name)}\b")
    return any(map(named.match, (block.name, *block.aliases)))


class FreshFixtures:
    """Runs a test again if it has asked for that.

    A buffer that an earlier test grew looks just like one that any first call would have built.
    Only a fixture that is set up afresh can tell a search which it is.
    """

    def __init__(self) -> None:
        self._item: pytest.Item | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._item = item
        outcome = yield
        if (node := item.stash.get(_stale_key, None)) is not None:
            item.stash[_stale_key] = None
            if failed_teardown := items.tear_down(item, keeping=node.parent):
                item.ihook.pytest_runtest_logreport(report=failed_teardown)
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        return outcome

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        if self._item and self._item.stash.get(_stale_key, None) is not None:
            if report.when == "call":
                report.outcome = "rerun"  # type: ignore[assignment]
                vars(report).pop("wasxfail", None)
            vars(report).pop("gpumem", None)
        yield
