"""Merges two versions of a baseline file, entry by entry."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from pytest_gpumem.baselines.differences import is_format_1, plain_figures_of
from pytest_gpumem.baselines.entries import Entry, figures_of, records
from pytest_gpumem.baselines.layout import Key
from pytest_gpumem.baselines.schema import RECORD_AGAIN
from pytest_gpumem.baselines.shared_state import left_by
from pytest_gpumem.baselines.store import Document


class Conflict(NamedTuple):
    key: Key
    ours: Entry | None
    theirs: Entry | None


class Doubt(NamedTuple):
    """An entry that was kept and marked, since it may be wrong."""

    key: Key
    why: str


class Merged(NamedTuple):
    document: Document
    conflicts: list[Conflict]


def merge(base: Document | None, ours: Document | None, theirs: Document | None) -> Merged:
    """None stands for a file that is absent.

    An entry goes only if one side deleted it and the other left it alone. One that the sides
    disagree on keeps gating, by the lower of its two versions, and is marked.
    """
    before, left, right = map(entries_in, (base, ours, theirs))
    tests: dict[str, dict[str, Entry]] = {}
    conflicts = []
    for key in sorted(left.keys() | right.keys()):
        old, one, other = before.get(key), left.get(key), right.get(key)
        if one and other and _agree(one, other):
            changed = [entry for entry in (one, other) if entry != old]
            entry: Entry | None = max(changed or [one], key=_fullness)
        elif one == old:
            entry = other
        elif other == old:
            entry = one
        else:
            conflicts.append(Conflict(key, one, other))
            entry = guess(filter(None, (one, other)))
        if entry:
            tests.setdefault(key.nodeid, {})[key.cards] = entry
    return Merged((theirs or {}) | (ours or {}) | {"tests": tests}, conflicts)


def guess(versions: Iterable[Entry]) -> Entry:
    """The lowest, marked."""
    return min(versions, key=_height) | {RECORD_AGAIN: True}


def entries_in(document: Document | None) -> dict[Key, Entry]:
    tests = document["tests"] if document else {}
    return {Key(nodeid, cards): e for nodeid in tests for cards, e in tests[nodeid].items()}


def _agree(one: Entry, other: Entry) -> bool:
    """Versions and traces may differ, and format 1 has only some of the figures."""
    if is_format_1(one) != is_format_1(other):
        older, newer = map(plain_figures_of, sorted((one, other), key=is_format_1, reverse=True))
        known = {figure for _, _, figure in older}
        return older == {key: sizes for key, sizes in newer.items() if key[2] in known}
    left = [{(kind, name): left_by(r) for kind, name, r in records(e)} for e in (one, other)]
    return figures_of(one) == figures_of(other) and left[0] == left[1]


def _fullness(entry: Entry) -> tuple[object, ...]:
    text = json.dumps(entry, sort_keys=True)
    marked, children = entry.get(RECORD_AGAIN), entry.get("children", 0)
    return not marked, not is_format_1(entry), children, len(text), text


def _height(entry: Entry) -> tuple[object, ...]:
    figures = plain_figures_of(entry)
    peak, residual = (sum(figures.get(("test", "", name), ())) for name in ("peak", "residual"))
    return peak, residual, sum(map(sum, figures.values())), json.dumps(entry, sort_keys=True)
