"""Finds the baselines that went unused because a test, a phase or a fixture has another name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_gpumem.baselines.differences import Difference, Figure, differences, headline
from pytest_gpumem.baselines.entries import GROUPS, Entry, count_key
from pytest_gpumem.baselines.layout import Key, file_of, gpu_of, module_of
from pytest_gpumem.baselines.likeness import Name, Pair, pair_sections, pair_up
from pytest_gpumem.baselines.store import Store
from pytest_gpumem.baselines.suite import CollectedTests
from pytest_gpumem.baselines.update import entries_of
from pytest_gpumem.data.results import Result

_Recorded = dict[tuple[str, str], dict[str, Entry]]
"""As `Store.tests_on` gives it."""


class Rename(NamedTuple):
    old: str
    new: str
    likely: bool
    differences: Sequence[Difference]
    """Empty if the new one was not measured."""
    was: Figure
    owner: tuple[str, str] | None
    """The id and card of the result that it is about."""


class _Test(NamedTuple):
    """An unused baseline, or an heir: a test that has none. An heir may not have run."""

    key: Key
    entry: Entry | None = None
    owner: tuple[str, str] | None = None


@dataclass
class Renames:
    pairs: list[Rename] = field(default_factory=list)
    unpaired: dict[str, Figure] = field(default_factory=dict)
    """The tests that are gone, if some test that ran has no baseline and is in no pair either."""
    named: set[str] = field(default_factory=set)
    """The old tests in either."""
    replaced: set[tuple[str, str]] = field(default_factory=set)
    """The folder and id of each old case that was surely renamed, and is no other job's."""


class Predecessor(NamedTuple):
    """A recorded test that is gone, and that a test with no baseline seems to have replaced."""

    name: str
    entries: Mapping[str, Entry]
    is_likely: bool


def find_predecessors(
    store: Store, collected: CollectedTests, gpu: str
) -> dict[str, list[Predecessor]]:
    """By the id of each collected test that has no baseline. Names alone decide, so this is known
    before any test runs. Where the pairing is a guess, every candidate is listed."""
    recorded = store.tests_on(gpu)
    pairing = _Pairing(
        recorded, gpu, _heirs(collected.measured, recorded, gpu, collected), collected
    )
    claimed = {pair.old for pair in pairing.pairs if pair.likely}
    unclaimed: defaultdict[str, set[int]] = defaultdict(set)
    for i, old in enumerate(pairing.unused):
        if i not in claimed and old.key.nodeid in pairing.gone:
            unclaimed[module_of(old.key.nodeid)].add(i)
    for i, j, likely in pairing.pairs:
        if not likely:
            unclaimed[pairing.heirs[j].key.nodeid.partition("[")[0]].add(i)
    found = {}
    for i, j, likely in pairing.pairs:
        heir = pairing.heirs[j].key.nodeid
        rivals = () if likely else unclaimed[module_of(heir)] | unclaimed[heir.partition("[")[0]]
        keys = (pairing.unused[each].key for each in sorted({i, *rivals}))
        found[heir] = [Predecessor(_title(key, heir), recorded[key[:2]], likely) for key in keys]
    return found


def find_renames(
    results: Iterable[Result], store: Store, collected: CollectedTests, pruning: bool
) -> Renames:
    """Pruning loses the old figures, so then an heir counts even if it did not run."""
    found = Renames()
    heirs: dict[str, list[_Test]] = {gpu: [] for gpu in store.cards() if pruning}
    for result in results:
        for key, entry in entries_of(result):
            gpu = gpu_of(key.file)
            recorded, owner = store.tests_on(gpu).get(key[:2]), (result["baseline_id"], gpu)
            if not recorded:
                heirs.setdefault(gpu, []).append(_Test(key, entry, owner))
            elif key.cards in recorded:
                found.pairs += _of_sections(recorded[key.cards], entry, owner)
    for gpu, ran in heirs.items():
        _of_tests(store.tests_on(gpu), gpu, ran, collected, pruning, found)
    return found


class _Pairing:
    """One card's unused baselines, each with the heir that seems to have taken its place."""

    def __init__(
        self, recorded: _Recorded, gpu: str, known: list[_Test], collected: CollectedTests
    ) -> None:
        """`known` has the heirs that a test may have moved to from a file outside this run."""
        self.unused: list[_Test] = []
        self.gone: set[str] = set()
        self.functions_in_use: set[str] = set()
        new_names = {heir.key.nodeid.rpartition("::")[2] for heir in known}
        for (file, nodeid), entries in recorded.items():
            cards, entry = next(iter(entries.items()))
            fate = collected.fate(file, nodeid, entry)
            is_named = nodeid.rpartition("::")[2] in new_names
            if fate == "in use" and not (is_named and collected.has_left_its_module(nodeid)):
                self.functions_in_use.add(nodeid.partition("[")[0])
            else:
                self.unused.append(_Test(Key(file, nodeid, cards), entry))
                self.gone |= {nodeid} if fate != "not generated" else set()
        # Without these, a test that a subset run picks would inherit the baseline of one it drops.
        waiting = collected.measured.keys() - {heir.key.nodeid for heir in known}
        self.heirs = known + _heirs(waiting if self.unused else (), recorded, gpu, collected)
        places = {nodeid: place for place, nodeid in enumerate(collected.measured)}
        self.old_names = [name_of(old.key, 0) for old in self.unused]
        self.new_names = [name_of(heir.key, places.get(heir.key.nodeid, 0)) for heir in self.heirs]
        pairs = sorted(pair_up(self.old_names, self.new_names), key=lambda pair: pair.new)
        self.pairs = list(filter(self._is_plausible, pairs))

    def _is_plausible(self, pair: Pair) -> bool:
        """A function that has kept some of its cases has only gained or lost others."""
        old, heir = self.unused[pair.old].key.nodeid, self.heirs[pair.new].entry or {}
        if (self.unused[pair.old].entry or {}).get("kind") != heir.get("kind"):
            return False  # as a test, and the row of what an import left
        return pair.likely or old in self.gone or old.partition("[")[0] not in self.functions_in_use


def _heirs(
    nodeids: Iterable[str], recorded: _Recorded, gpu: str, collected: CollectedTests
) -> list[_Test]:
    keys = (Key(collected.measured[each] + gpu, each, count_key(1)) for each in sorted(nodeids))
    return [_Test(key) for key in keys if key[:2] not in recorded]


def _of_tests(
    recorded: _Recorded,
    gpu: str,
    ran: list[_Test],
    collected: CollectedTests,
    pruning: bool,
    found: Renames,
) -> None:
    pairing = _Pairing(recorded, gpu, ran, collected)
    unused, gone = pairing.unused, pairing.gone
    lone_old, lone_new = dict(enumerate(unused)), dict(enumerate(pairing.heirs))
    for i, j, likely in pairing.pairs:
        old, heir = unused[i].key, pairing.heirs[j]
        if old.nodeid not in gone and old.nodeid.partition("[")[0] not in pairing.functions_in_use:
            source = collected.source(module_of(old.nodeid)) or ""
            if _is_in(source, pairing.new_names[j], pairing.old_names[i]):
                found.replaced.add((old.file.rpartition("/")[0], old.nodeid))
        if heir.entry or likely or pruning:
            lone_old.pop(i, None)
            del lone_new[j]
        if heir.entry or pruning:
            new = heir.key.nodeid
            names = _title(old, new), new if old.nodeid != new else f"under {_folder(heir.key)}"
            before = recorded[old[:2]].get(heir.key.cards) or unused[i].entry or {}
            sections = list(_of_sections(before, heir.entry or {}, None))
            changes = differences(before, heir.entry or {})
            changes += [each for section in sections for each in section.differences]
            is_likely = likely and all(section.likely for section in sections)
            found.pairs.append(Rename(*names, is_likely, changes, headline(before), heir.owner))
            found.named.add(old.nodeid)
    for key, lone, _ in lone_old.values() if any(h.entry for h in lone_new.values()) else ():
        if key.nodeid in gone:
            found.unpaired[key.nodeid] = headline(lone or {})
            found.named.add(key.nodeid)


def _title(old: Key, new: str) -> str:
    """With its model and quantization, if nothing else tells it from the `new` test."""
    return f"{old.nodeid} under {_folder(old)}" if old.nodeid == new else old.nodeid


def _folder(key: Key) -> str:
    return key.file.rpartition("/")[0]


def _is_in(source: str, new: Name, old: Name) -> bool:
    """Whether what changed is written in the test's module, and so came from no variable."""
    words = (set(re.findall(r"[^\W_]+", f"{n.parameters} {n.filed}")) for n in (new, old))
    return next(words) - next(words) - {"none"} <= set(re.findall(r"[^\W_]+", source))


def name_of(key: Key, place: int) -> Name:
    """A folder that is only named after the module says nothing more."""
    owner, quant, _ = key.file.split("/")
    is_by_module = file_of(key.nodeid, None, None, "_").startswith(f"{owner}/")
    return Name.of(key.nodeid, quant if is_by_module else f"{owner}/{quant}", place)


def _of_sections(old: Entry, new: Entry, owner: tuple[str, str] | None) -> Iterator[Rename]:
    for kind, group in GROUPS.items():
        before, after = old.get(group, {}), new.get(group, {})
        gone, come = sorted(before.keys() - after.keys()), sorted(after.keys() - before.keys())
        for i, j, likely in pair_sections(gone, come):
            if kind == "fixture" and not likely and len(gone) != len(come):
                continue  # merged or split, so only their sum means anything
            changes = differences(before[gone[i]], after[come[j]])
            changes = [change._replace(kind=kind, name=come[j]) for change in changes]
            names = f"{kind} {gone[i]!r}", f"{kind} {come[j]!r}"
            yield Rename(*names, likely, changes, headline(before[gone[i]]), owner)
