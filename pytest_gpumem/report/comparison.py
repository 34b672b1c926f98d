"""Two runs side by side: two branches, two cards or two versions of a library."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from pytest_gpumem.baselines.differences import CapacityChange
from pytest_gpumem.baselines.traces import grown_sites, routes_by_site, sizes_by_site
from pytest_gpumem.data.figures import FIGURES, OF_HOST
from pytest_gpumem.data.results import OUT_OF_MEMORY, Result, Results, SectionData, Site
from pytest_gpumem.data.sizes import Allowance
from pytest_gpumem.report import overview

Status = Literal[
    "lost capacity", "grew", "not measured", "shrank", "gained capacity", "removed", "added", "same"
]
STATUSES: tuple[Status, ...] = get_args(Status)


class Key(NamedTuple):
    nodeid: str
    card: str | None  # only for a test that one of the runs has on several cards
    phase: str | None
    repeat: int
    rank: int  # of the device, as in the gate: 1 is the busiest, and stands for the whole


@dataclass(frozen=True)
class Side:
    test: Result
    section: SectionData
    rank: int

    @cached_property
    def ran_out(self) -> bool:
        """Whether memory ran out, which leaves a peak far below what the work needs."""
        whole, name = self.section is self.test, self.section["name"]
        if any(self.section is fixture for fixture in self.test["fixtures"]):
            return False
        points = (point for sweep in self.test["sweeps"] for point in sweep["points"])
        return any(point["out_of_memory"] and point["phase"] == name for point in points) or any(
            failure["check"] == OUT_OF_MEMORY and (whole or failure["phase"] == name)
            for failure in self.test["failures"]
        )

    @property
    def stopped_early(self) -> bool:
        """It failed by itself or was skipped, so a low figure is no gain."""
        stopped = self.test["outcome"] != "passed" and not self.test["failures"]
        return stopped and self.section is self.test

    def figure(self, name: str) -> int | None:
        if self.ran_out or self.stopped_early:
            return None
        figures: Mapping[str, Any] = self.section
        size: int | None = figures[name]
        if self.rank > 1:
            devices: Iterable[Mapping[str, Any]] = self.section["devices"].values()
            sizes = [device[name] for device in devices]
            size = None if None in sizes else sorted(sizes, reverse=True)[self.rank - 1]
        # As in baselines, freeing older memory is no credit: having less to free is no rise.
        return size and max(size, 0)


@dataclass(frozen=True)
class Pair:
    """A test or phase, as each run has it."""

    key: Key
    old: Side | None
    new: Side | None

    @property
    def label(self) -> str:
        nodeid, card, phase, repeat, rank = self.key
        return (
            nodeid
            + (f" > {phase}" if phase is not None else "")
            + (f" on {card}" if card else "")
            + (f" (run {repeat})" if repeat > 1 else "")
            + (f" (card {rank}, busiest first)" if rank > 1 else "")
        )

    @property
    def is_fixture(self) -> bool:
        sides = filter(None, (self.old, self.new))
        return any(side.section is each for side in sides for each in side.test["fixtures"])

    def figures(self, name: str) -> tuple[int | None, int | None]:
        return (
            self.old.figure(name) if self.old else None,
            self.new.figure(name) if self.new else None,
        )

    def rise(self, name: str) -> int | None:
        old, new = self.figures(name)
        return None if old is None or new is None else new - old

    @cached_property
    def gated(self) -> list[str]:
        """The figures that baselines would compare in both runs."""
        first, *others = (overview.gated_figures(s.section) for s in (self.old, self.new) if s)
        names = (name for name in first if all(name in other for other in others))
        # Pinned memory is of no one card, and the busiest stands for the whole.
        return [name for name in names if self.key.rank == 1 or name not in OF_HOST]

    @cached_property
    def capacities(self) -> list[CapacityChange]:
        """Those that differ between the two runs."""
        if not (self.old and self.new) or self.key.rank > 1:
            return []
        old, new = (
            {name: each["number"] for name, each in side.section["capacities"].items()}
            for side in (self.old, self.new)
        )
        changes = (CapacityChange("", "", name, old.get(name), new.get(name)) for name in old | new)
        return [each for each in changes if each.old != each.new]

    @property
    def status(self) -> Status:
        if not (self.old and self.new):
            return "added" if self.new else "removed"
        if any(each.is_loss for each in self.capacities) and not self.new.stopped_early:
            return "lost capacity"
        rises = [self.rise(name) for name in self.gated]
        if any(rise and rise > 0 for rise in rises):
            return "grew"
        # An older release's results have no own_peak, and what was left behind has no peak.
        was_lost = any(
            old is not None and new is None for old, new in map(self.figures, self.gated)
        )
        if was_lost or self.rise("residual") is None:
            return "not measured"
        if any(rises):
            return "shrank"
        return "gained capacity" if any(each.is_gain for each in self.capacities) else "same"

    @property
    def remark(self) -> str:
        """A test that stopped early has a low peak that is no gain."""
        stopped = [
            f"{'ran out of memory' if side.ran_out else side.test['outcome']} in {name}"
            for name, side in (("old", self.old), ("new", self.new))
            if side and (side.ran_out or side.test["outcome"] != "passed")
        ]
        return ", ".join(stopped)

    def exceeds(self, allowance: Allowance) -> bool:
        """Whether a figure rose by more than `allowance`, or was known and no longer is. A loss
        of capacity counts too."""
        if self.status == "lost capacity":
            return True
        return self.new is not None and any(
            old is not None and (new is None or new - old > allowance.of(old))
            for old, new in map(self.figures, self.gated)
        )

    def grown_sites(self) -> list[tuple[int, Site]]:
        """Return the lines that hold more than they did, with how much, if both were traced."""
        old, new = (side.section["trace"] if side else None for side in (self.old, self.new))
        if not (old and new):
            return []
        traced = (name for name in self.gated if FIGURES[name].sites)
        name = max(traced, key=lambda name: self.rise(name) or 0)
        before, after = (trace[FIGURES[name].sites or "peak"] for trace in (old, new))
        grown = grown_sites(after, sizes_by_site(before), routes_by_site(before))
        return [(rise, site) for rise, site, _ in grown if rise > grown[0][0] // 100]


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]  # largest rise first
    environment: dict[str, tuple[str | None, str | None]]  # what differs
    simulated: list[str]  # which of "old" and "new" hold simulated figures

    @property
    def overlaps(self) -> bool:
        """Whether the runs have any figure in common."""
        return any(pair.rise("peak") is not None for pair in self.pairs)


def compare(old: Results, new: Results) -> Comparison:
    by_card = _on_several_cards(old) | _on_several_cards(new)
    before, after = _index(old, by_card), _index(new, by_card)
    pairs = [Pair(key, before.get(key), after.get(key)) for key in before | after]
    common = {key.nodeid for key in before.keys() & after.keys()}
    pairs = [pair for pair in pairs if _is_worth_a_row(pair, common)]
    pairs.sort(
        key=lambda pair: (
            STATUSES.index(pair.status),
            -max(abs(pair.rise(name) or 0) for name in pair.gated),
            pair.label,
        )
    )
    was, now = overview.environment(old), overview.environment(new)
    return Comparison(
        pairs,
        {key: (was.get(key), now.get(key)) for key in was | now if was.get(key) != now.get(key)},
        [
            name
            for name, results in (("old", old), ("new", new))
            if overview.simulation_notice(results["tests"])
        ],
    )


def _is_worth_a_row(pair: Pair, common_tests: set[str]) -> bool:
    if pair.key.rank > 1:  # a lighter card can balloon and still not be the busiest
        return pair.status == "grew"
    # Every test lists the fixtures that it shares.
    return not pair.is_fixture or (pair.key.nodeid in common_tests and pair.status != "same")


def _on_several_cards(results: Results) -> set[str]:
    cards = defaultdict(set)
    for test in results["tests"]:
        cards[test["nodeid"]].add(test["gpu"])
    return {nodeid for nodeid, found in cards.items() if len(found) > 1}


def _index(results: Results, by_card: set[str]) -> dict[Key, Side]:
    sides = {}
    repeats: Counter[tuple[str, str | None, str | None]] = Counter()
    for test in results["tests"]:
        card = test["gpu"] if test["nodeid"] in by_card else None
        for name, section in (
            (None, test),
            *((phase["name"], phase) for phase in test["phases"]),
            *((f"fixture {fixture['name']}", fixture) for fixture in test["fixtures"]),
        ):
            identity = test["nodeid"], card, name
            repeats[identity] += 1
            for rank in range(1, max(min(test["gpus_used"], len(section["devices"])), 1) + 1):
                sides[Key(*identity, repeats[identity], rank)] = Side(test, section, rank)
    return sides
