"""Merges two versions of a baseline file, entry by entry."""

from __future__ import annotations

import json
from typing import NamedTuple

from pytest_gpumem.baselines.differences import capacity_changes, differences, plain_figures_of
from pytest_gpumem.baselines.entries import Entry, left_by, records
from pytest_gpumem.baselines.layout import Key
from pytest_gpumem.baselines.lines import Document


class Conflict(NamedTuple):
    key: Key
    ours: Entry | None
    theirs: Entry | None


def merge(base: Document, ours: Document, theirs: Document) -> tuple[Document, list[Conflict]]:
    """An entry goes only if one side deleted it and the other left it alone. One that the sides
    disagree on keeps gating, by the lower of its two versions, and is marked."""
    merged, conflicts = {}, []
    for key in sorted(ours.keys() | theirs.keys()):
        old, one, other = base.get(key), ours.get(key), theirs.get(key)
        changed = [entry for entry in (one, other) if entry != old]
        if len(changed) < 2:
            entry = changed[0] if changed else old
        elif one and other and _agree(one, other):
            entry = max(one, other, key=_fullness)
        else:
            conflicts.append(Conflict(key, one, other))
            entry = min(filter(None, changed), key=_height) | {"record_again": True}
        if entry:
            merged[key] = entry
    return merged, conflicts


def _agree(one: Entry, other: Entry) -> bool:
    """Library versions may differ, and one may have more figures than the other."""
    left = [{(kind, name): left_by(r) for kind, name, r in records(e)} for e in (one, other)]
    has_same_figures = all(each.old == each.new for each in differences(one, other))
    return left[0] == left[1] and has_same_figures and not capacity_changes(one, other)


def _fullness(entry: Entry) -> tuple[object, ...]:
    text = json.dumps(entry, sort_keys=True)
    is_older, is_marked = "migrated_from" in entry, "record_again" in entry
    return not is_marked, not is_older, entry.get("children", 0), len(text), text


def _height(entry: Entry) -> tuple[object, ...]:
    figures = plain_figures_of(entry)
    peak, residual = (sum(figures.get(("test", "", name), ())) for name in ("peak", "residual"))
    capacity = sum(each.new or 0 for each in capacity_changes({}, entry))  # higher is stricter
    return (
        -capacity,
        peak,
        residual,
        sum(map(sum, figures.values())),
        json.dumps(entry, sort_keys=True),
    )
