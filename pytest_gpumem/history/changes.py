"""What became of each entry between two versions of the baselines."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args
from urllib.parse import unquote

from pytest_gpumem.baselines.differences import (
    CapacityChange,
    Difference,
    capacity_changes,
    differences,
    headline,
)
from pytest_gpumem.baselines.entries import GROUPS, Entry, Record, recorded_sizes, records
from pytest_gpumem.baselines.layout import SIMULATED, Key
from pytest_gpumem.baselines.likeness import pair_sections
from pytest_gpumem.baselines.lines import Document
from pytest_gpumem.data.figures import CLOSE
from pytest_gpumem.data.sizes import Allowance, format_size
from pytest_gpumem.history import versions
from pytest_gpumem.history.pairing import Pairing
from pytest_gpumem.history.repository import split

Status = Literal["grew", "lost capacity", "added", "improved", "renamed", "changed", "removed"]
STATUSES: tuple[Status, ...] = get_args(Status)
"""In the order in which a reviewer needs them."""

_OTHER_FACTS = ("bits", "failed_allocations", "escaped", "gave_back")


@dataclass(slots=True)
class Change:
    pairing: Pairing
    folder: str
    key: Key
    """The new one, unless the entry was removed."""
    old_key: Key | None
    old: Entry
    new: Entry
    """Either is empty where there was no entry."""
    status: Status = "changed"
    moved: list[Difference] = field(default_factory=list)
    capacities: list[CapacityChange] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    is_traced: bool = False
    """Both entries have been given whatever traces there are."""
    size: int = 0
    """In bytes: the largest rise or fall, or else the entry's peak."""

    @property
    def filing(self) -> tuple[str, str, str]:
        """Its model or module, its quantization and its card, as the user wrote them."""
        return filing_of(self.key.file)

    @property
    def old_folder(self) -> str:
        return split(self.pairing.old.stem)[0] if self.pairing.old else self.folder

    @property
    def former_name(self) -> str:
        """Empty unless it was renamed, or filed under another model or quantization."""
        if not (old := self.old_key):
            return ""
        if old[:2] == self.key[:2]:
            return "" if self.old_folder == self.folder else f"{old.nodeid} in {self.old_folder}"
        if old.nodeid != self.key.nodeid:
            return old.nodeid
        return "{} under {}, {}".format(old.nodeid, *filing_of(old.file)[:2])

    def exceeds(self, allowance: Allowance | None) -> bool:
        """As in the gate, an allowance narrows no wide tolerance, and None is the default."""
        if self.status == "improved":  # whatever rose is small, and within its default tolerance
            return False
        on_real_card = not self.key.file.endswith(SIMULATED)
        return any(each.is_loss for each in self.capacities) or any(
            each.new > each.old and each.is_beyond(allowance, on_real_card=on_real_card)
            for each in self.moved
        )


@functools.cache
def filing_of(file: str) -> tuple[str, str, str]:
    owner, quant, gpu = (unquote(part.replace("--", "/")) for part in file.split("/"))
    return owner, quant, gpu


def changes_of(pairings: Sequence[Pairing], old_version: str, new_version: str) -> list[Change]:
    """What grew most comes first. The versions' names are for errors, as in `tests_in`."""
    before = versions.parse((each.old for each in pairings if each.old), old_version)
    after = versions.parse((each.new for each in pairings if each.new), new_version)
    changes: list[Change] = []
    for pairing in pairings:
        old = before[pairing.old[:2]] if pairing.old else {}
        new = after[pairing.new[:2]] if pairing.new else {}
        changes += filter(_is_news, _entries(pairing, old, new))
    return sorted(changes, key=lambda c: (STATUSES.index(c.status), -c.size, c.folder, c.key))


def _entries(pairing: Pairing, old: Document, new: Document) -> Iterator[Change]:
    """A test has an entry for each number of cards that it was recorded on."""
    folder = split((pairing.new or pairing.old).stem)[0]  # type: ignore[union-attr]
    unused = {key.cards: key for key in old}
    counts = {key.cards for key in new}
    for key, entry in new.items():
        others = (cards for cards in unused if cards not in counts)
        if was := unused.pop(key.cards if key.cards in unused else next(others, ""), None):
            yield _compared(Change(pairing, folder, key, was, old[was], entry))
        elif "kind" in entry and pairing.joins_others:  # an import with no line left nothing
            size = recorded_sizes(entry, "residual")[0]
            moved = [Difference("test", "", "residual", 0, size)]
            yield Change(pairing, folder, key, None, {}, entry, "grew", moved, size=size)
        else:
            change = Change(pairing, folder, key, None, {}, entry, "added")
            change.size, change.capacities = headline(entry).size, capacity_changes({}, entry)
            yield change
    for key in unused.values():
        yield Change(
            pairing, folder, key, key, old[key], {}, "removed", size=headline(old[key]).size
        )


def _compared(change: Change) -> Change:
    old, new = _with_new_names(change), change.new
    moved = differences(old, new, only_moved=True)
    if old.get("fixtures", {}).keys() != new.get("fixtures", {}).keys():
        moved += _of_other_fixtures(old, new)
    # Chance moves the wide figures, so a small change in one is told only if there is no other.
    change.moved = [d for d in moved if d.figure in CLOSE or d.is_beyond(None)] or moved
    change.capacities = capacity_changes(old, new)
    if change.old_key and change.old_key.cards != change.key.cards:
        change.remarks.append(f"it now uses {change.key.cards}, and used {change.old_key.cards}")
    if old.get("rules") == new.get("rules"):
        change.remarks += _other_facts(old, new)
    rise = max((d.new - d.old for d in change.moved), default=0)
    fall = max((d.old - d.new for d in change.moved), default=0)
    if any(each.is_loss for each in change.capacities):
        change.status = "lost capacity"
    elif rise > 0 and (rise >= fall or change.exceeds(None)):
        change.status, change.size = "grew", rise
    elif any(d.figure == "peak" and d.kind == "test" and not d.new for d in change.moved):
        change.remarks.append("it no longer uses the GPU; check whether it fell back to the CPU")
    elif fall > 0 or any(each.is_gain and each.old is not None for each in change.capacities):
        change.status, change.size = "improved", fall
    elif change.former_name:
        change.status = "renamed"
    return change


def _is_news(change: Change) -> bool:
    """A file's new format, or a library's new version, is none."""
    return bool(change.status != "changed" or change.remarks or change.capacities)


def _with_new_names(change: Change) -> Entry:
    """The old entry, with the new names of its phases and fixtures. Remarks on them."""
    old = change.old
    for kind, group in GROUPS.items():
        before, after = old.get(group, {}), change.new.get(group, {})
        if before.keys() == after.keys():
            continue
        gone, come = sorted(before.keys() - after.keys()), sorted(after.keys() - before.keys())
        pairs = pair_sections(gone, come)
        if kind == "fixture" and len(gone) != len(come):  # merged or split, so no guess will do
            pairs = [pair for pair in pairs if pair.likely]
        former = {come[j]: gone[i] for i, j, _ in pairs}
        change.remarks += [f"{kind} {name!r} was {was!r}" for name, was in former.items()]
        for word, names, side in (("new", come, after), ("dropped", gone, before)):
            lone = (n for n in names if n not in former and n not in former.values())
            change.remarks += [f"{word} {kind} {n!r}: {format_size(_peak(side[n]))}" for n in lone]
        kept = {name: record for name, record in before.items() if name not in former.values()}
        old = old | {group: kept | {name: before[was] for name, was in former.items()}}
    return old


def _of_other_fixtures(old: Entry, new: Entry) -> list[Difference]:
    """A phase is part of its test's figures, a fixture is not. One with no line took nothing."""
    before, after = old.get("fixtures", {}), new.get("fixtures", {})
    if old.get("rules") != new.get("rules"):  # the older rules watched fewer fixtures
        return []
    gone, come = sorted(before.keys() - after.keys()), sorted(after.keys() - before.keys())
    then, now = sum(_peak(before[name]) for name in gone), sum(_peak(after[name]) for name in come)
    return [Difference("fixture", " + ".join(come or gone), "peak", then, now)] * (then != now)


def _peak(record: Record) -> int:
    return recorded_sizes(record, "peak")[0]


def _other_facts(old: Entry, new: Entry) -> Iterator[str]:
    """Those that the gate also holds a test to."""
    before = {(kind, name): record for kind, name, record in records(old)}
    for kind, name, now in records(new):
        was = before.get((kind, name), now)
        for fact in _OTHER_FACTS:
            if was.get(fact) != now.get(fact):
                show = format_size if fact == "gave_back" else str
                values = (show(each[fact]) if fact in each else "none" for each in (was, now))
                where = f" of {kind} {name!r}" if name else ""
                yield "{}{} went from {} to {}".format(fact, where, *values)
