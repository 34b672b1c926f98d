"""Growth among renamed tests whose names do not say which took the place of which."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pytest_gpumem.baselines.differences import capacity_changes
from pytest_gpumem.baselines.entries import OF_TEARDOWN, Entry, entry_of, repeatable_sizes
from pytest_gpumem.baselines.renames import Predecessor, find_predecessors
from pytest_gpumem.baselines.store import Store
from pytest_gpumem.baselines.suite import CollectedTests
from pytest_gpumem.data.capacities import has_fallen
from pytest_gpumem.data.figures import allowed_change
from pytest_gpumem.data.results import Result
from pytest_gpumem.data.sizes import Allowance

Peaks = dict[str, int]
"""By test, the highest first."""


def outgrown(
    results: Iterable[Result], store: Store, collected: CollectedTests
) -> Iterator[tuple[Peaks, Peaks]]:
    """The old and new tests of each group in which one has grown, however they are paired.

    That is so if the nth highest of the new peaks is above the nth highest of the old.
    """
    return filter(None, itertools.starmap(_grown, _groups(results, store, collected)))


def lost_capacity(
    results: Iterable[Result], store: Store, collected: CollectedTests
) -> Iterator[tuple[str, list[str]]]:
    """Each capacity that has fallen in a group however it is paired, with the group's new tests.

    That is so if the nth lowest of the new numbers is below the nth lowest of the old.
    """
    for rivals, heirs in _groups(results, store, collected):
        old = _capacities(next(iter(each.entries.values())) for each in rivals)
        new = _capacities(entry_of(test) or {} for test in heirs.values())
        for name in new:
            if any(map(has_fallen, sorted(old[name]), sorted(new[name]))):
                yield name, list(heirs)


def _capacities(entries: Iterable[Entry]) -> defaultdict[str, list[float]]:
    numbers: defaultdict[str, list[float]] = defaultdict(list)
    for each in (each for entry in entries for each in capacity_changes({}, entry)):
        numbers[each.capacity].append(each.new or 0)
    return numbers


def _groups(
    results: Iterable[Result], store: Store, collected: CollectedTests
) -> Iterator[tuple[list[Predecessor], dict[str, Result]]]:
    """Old tests, and the new ones that ran and may each have replaced any of them."""
    by_card: defaultdict[str, dict[str, Result]] = defaultdict(dict)
    for result in results:
        # Only the judge can allow for shared state.
        if result["verdict"] == "no baseline" and result["gpu"] and not result["state"]:
            by_card[result["gpu"]][result["nodeid"]] = result
    for gpu, tests in by_card.items():
        groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        predecessors = find_predecessors(store, collected, gpu)
        for heir, rivals in predecessors.items():
            groups[tuple(each.name for each in rivals)].append(heir)
        for rivals, heirs in ((predecessors[heirs[0]], heirs) for heirs in groups.values()):
            if len(heirs) <= len(rivals):  # otherwise a test was split, and has two heirs
                yield rivals, {heir: tests[heir] for heir in heirs if heir in tests}


def _grown(rivals: list[Predecessor], heirs: dict[str, Result]) -> tuple[Peaks, Peaks] | None:
    """By the tests' own peaks, or else together with their fixtures'."""
    entries = {name: _comparable(test) for name, test in heirs.items()}
    for with_fixtures in (False, True):
        old = _highest_first(
            {r.name: max(_peak(e, with_fixtures) for e in r.entries.values()) for r in rivals}
        )
        new = _highest_first({name: _peak(e, with_fixtures) for name, e in entries.items()})
        pairs = zip(old.values(), new.items(), strict=False)
        if any(now - then > _allowed(heirs[name], then) for then, (name, now) in pairs):
            return old, new
    return None


def _highest_first(peaks: Peaks) -> Peaks:
    return dict(sorted(peaks.items(), key=lambda each: -each[1]))


def _comparable(test: Result) -> Entry:
    """Without a fixture that built shared state, which another order may have charged elsewhere."""
    entry = entry_of(test) or {}
    fixtures = entry.get("fixtures", {}).items()
    return entry | {"fixtures": {name: each for name, each in fixtures if "state" not in each}}


def _peak(entry: Entry, with_fixtures: bool) -> int:
    fixtures = entry.get("fixtures", {}).items() if with_fixtures else ()
    setups = (record for name, record in fixtures if not name.endswith(OF_TEARDOWN))
    return sum(sum(repeatable_sizes(each, "peak")) for each in (entry, *setups) if "peak" in each)


def _allowed(test: Result, recorded: int) -> int:
    given = test["tolerance"]
    return allowed_change("peak", recorded, Allowance(**given) if given else None)
