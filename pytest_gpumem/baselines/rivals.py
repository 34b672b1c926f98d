"""Growth among renamed tests whose names do not say which took the place of which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pytest_gpumem.baselines.entries import OF_TEARDOWN, Entry, entry_of, repeatable_sizes
from pytest_gpumem.baselines.renames import find_predecessors
from pytest_gpumem.baselines.store import Store
from pytest_gpumem.baselines.suite import CollectedTests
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
            if len(heirs) > len(rivals):  # a test was split, so an old one may have two heirs
                continue
            ran = {heir: tests[heir] for heir in heirs if heir in tests}
            for with_fixtures in (False, True):
                old = {
                    each.name: max(_peak(e, with_fixtures) for e in each.entries.values())
                    for each in rivals
                }
                new = {name: _peak(_comparable(test), with_fixtures) for name, test in ran.items()}
                old, new = (
                    dict(sorted(side.items(), key=lambda each: -each[1])) for side in (old, new)
                )
                pairs = zip(old.values(), new.items(), strict=False)
                if any(now - then > _allowed(tests[name], then) for then, (name, now) in pairs):
                    yield old, new
                    break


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
