"""Fixtures wider than one test are charged to themselves, whichever test happens to come first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpumem.baselines.entries import OF_TEARDOWN
from pytest_gpumem.checks.sharing.recording import shared_blocks
from pytest_gpumem.hooks.state import State
from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.measurement import Measurement, Needs

if TYPE_CHECKING:
    from pytest_gpumem.judge.attempt import Attempt, Baseline
    from pytest_gpumem.measure.heap.holders import Root
    from pytest_gpumem.measure.meter import Meter
    from pytest_gpumem.measure.section import OpenSection


@dataclass(eq=False)
class Instance:
    """A wider fixture, from one setup to its teardown."""

    setup: Measurement
    node: Any
    """The class, module or session that it lasts for."""
    is_used: bool = False
    """By a measured test."""
    users: list[tuple[str, str]] = field(default_factory=list)
    """The id and card of each test that keeps it in its baseline."""
    answerable: tuple[Attempt, Baseline] | None = None
    """The user whose baseline its teardown is compared with."""
    handed_out: list[Block] = field(default_factory=list)
    """What its setup put in globals or older fixtures, and was still there as teardown began."""
    teardown: Measurement | None = None


class WideFixtures:
    def __init__(self, meter: Meter, state: State) -> None:
        self._meter = meter
        self._state = state
        state.fixture_values = self._values
        self._live: dict[pytest.FixtureDef[Any], Instance] = {}
        self._got: dict[pytest.FixtureDef[Any], list[pytest.FixtureDef[Any]]] = {}
        """The fixtures behind each one that a later user's own record would not show."""
        self._pause: OpenSection | None = None
        self._tearing_down: dict[pytest.FixtureDef[Any], tuple[Instance, OpenSection]] = {}
        self.torn_down: list[Instance] = []
        """Those whose teardown has been measured, and not yet judged."""

    def before_any_setup(self, fixturedef: pytest.FixtureDef[Any], request: Any) -> None:
        self.resume_test()
        if fixturedef.argname in fixturedef.argnames:
            self._got[fixturedef] = [request._fixture_defs[fixturedef.argname]]

    @contextlib.contextmanager
    def measuring(self, fixturedef: pytest.FixtureDef[Any], request: Any) -> Iterator[None]:
        got, get = self._got.setdefault(fixturedef, []), request.getfixturevalue

        def get_and_note(argname: str) -> Any:
            __tracebackhide__ = True
            value = get(argname)
            if argname in request._fixture_defs:  # "request" itself is not
                got.append(request._fixture_defs[argname])
            return value

        request.getfixturevalue = get_and_note
        # Added first, so run last: after the fixture's own teardown.
        request.addfinalizer(lambda: self._end_teardown(fixturedef, request._pyfuncitem.nodeid))
        opened = self._meter.open(fixturedef.argname, Needs(), exclusive=True)
        try:
            yield
        finally:
            del request.getfixturevalue
            self._meter.settle_who_records(after_wider_fixture=True)
            measurement = self._meter.close(opened)
            nodeid = request._pyfuncitem.nodeid
            self._state.name(measurement.blocks_left(), nodeid, fixturedef.argname)
            self._state.name_pinned(measurement, nodeid)
            self._meter.count_as_held_before()
            self._live[fixturedef] = Instance(measurement, request.node)

    def begin_teardown(self, fixturedef: pytest.FixtureDef[Any], during_test: bool) -> None:
        # A new parameter replaces the fixture inside the next test's setup. pytest drops the old
        # value after the last hook of its teardown, so the pause lasts until the next setup.
        if during_test and self._pause is None:
            self._pause = self._meter.open(fixturedef.argname, Needs(), exclusive=True)
        if (instance := self._live.get(fixturedef)) and instance.is_used:
            name = fixturedef.argname + OF_TEARDOWN
            section = self._meter.open(name, Needs(), exclusive=True)
            self._tearing_down[fixturedef] = instance, section
            instance.handed_out = [b for b in shared_blocks(instance.setup) if b.alive]

    def resume_test(self) -> None:
        if self._pause:
            self._meter.suspect_garbage(old=True)
            self._meter.close(self._pause)
            self._pause = None

    def used_by(self, item: pytest.Item) -> list[Instance]:
        """Those that it got through `getfixturevalue` or an override are included."""
        found = list(fixtures_of(item).values())
        for fixturedef in found:  # it grows meanwhile
            found += [other for other in self._got.get(fixturedef, ()) if other not in found]
        return [self._live[each] for each in dict.fromkeys(found) if each in self._live]

    def _end_teardown(self, fixturedef: pytest.FixtureDef[Any], nodeid: str) -> None:
        self._live.pop(fixturedef, None)
        if fixturedef in self._tearing_down:
            instance, section = self._tearing_down.pop(fixturedef)
            instance.teardown = self._meter.close(section)
            self._state.name(instance.teardown.blocks_left(), nodeid, fixturedef.argname)
            self._state.tally_release(instance.teardown, instance.handed_out)
            self.torn_down.append(instance)
        self._got.pop(fixturedef, None)
        self._meter.suspect_garbage(old=True)

    def _values(self) -> list[Root]:
        from pytest_gpumem.measure.heap.holders import Root  # it imports torch

        return [
            Root(f"fixture {each.argname}", result[0], each.func.__module__)
            for each in self._live
            if (result := each.cached_result)
        ]


def fixtures_of(item: pytest.Item) -> dict[str, pytest.FixtureDef[Any]]:
    """pytest has no public record of the fixtures that a test really got."""
    return getattr(getattr(item, "_request", None), "_fixture_defs", {})
