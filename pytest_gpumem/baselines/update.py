"""Changing baselines. Only the controlling process calls these."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_gpumem.baselines import lines
from pytest_gpumem.baselines.differences import (
    CapacityChange,
    Difference,
    Figure,
    capacity_changes,
    differences,
)
from pytest_gpumem.baselines.entries import (
    GROUPS,
    OF_TEARDOWN,
    TRACE_KEYS,
    Entry,
    count_key,
    entry_of,
    figures_of,
    find_record,
    has_older_rules,
    left_behind_by,
    left_by,
    recorded_sizes,
    records,
    repeatable_sizes,
    row_id,
)
from pytest_gpumem.baselines.layout import SIMULATED, Key, file_of
from pytest_gpumem.baselines.migrate import mark_as_older
from pytest_gpumem.baselines.store import BaselineError, Store
from pytest_gpumem.data.environment import STANDARD
from pytest_gpumem.data.figures import BESIDE_WORKSPACE, CLOSE, FIGURES, WIDE, is_notable
from pytest_gpumem.data.results import Result
from pytest_gpumem.data.sizes import DEFAULT_TOLERANCE, Allowance


@dataclass
class Changes:
    added: list[Key] = field(default_factory=list)
    changed: dict[Key, list[Difference]] = field(default_factory=dict)
    capacities: list[tuple[Key, CapacityChange]] = field(default_factory=list)
    """Those that came, went or moved by more than their tolerance."""
    unchanged: int = 0
    pruned: list[Key] = field(default_factory=list)
    orphaned: set[str] = field(default_factory=set)
    """The holders of shared state that only those accounted for."""
    left_out: list[str] = field(default_factory=list)
    """The tests that failed, were skipped or were not measured."""
    kept: list[tuple[Key, str, str, str]] = field(default_factory=list)
    """The figures that were not measured, and stay as recorded: each one's section and name."""
    dropped: list[tuple[Key, str, str]] = field(default_factory=list)
    """The sections that no longer run: each one's kind and name."""
    new_sections: list[tuple[Key, Figure]] = field(default_factory=list)
    """Those that an older entry lacked, each with its peak."""
    files: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Why some files or entries were left as they were."""


def update(
    results: Iterable[Result],
    store: Store,
    changes: Changes,
    is_unused: Callable[[Key, Entry], bool] = lambda *_: False,
    *,
    all_or_nothing: bool = False,
) -> None:
    """Record `results`, which have their stored names, and drop the entries that are unused.

    A damaged file or two results that disagree hold back only their own part, unless
    `all_or_nothing` is set.
    """
    gathered = _gather(results, changes)
    if all_or_nothing and changes.errors:
        return
    try:
        with store.editing(changes.files) as document:
            for key, (entry, result) in gathered.items():
                try:
                    store.require_whole(key.file, traces=True)
                    _remember_inheriting(entry, document.get(key, {}), document)
                    document[key] = _updated(key, entry, document.get(key), result, changes)
                except BaselineError as error:
                    changes.errors.append(str(error))
            if all_or_nothing and changes.errors:
                raise BaselineError(changes.errors.pop())
            state = {holder for entry in document.values() for holder, _ in left_by(entry)}
            unused = [k for k, e in document.items() if k not in gathered and is_unused(k, e)]
            for key in unused:
                del document[key]
            changes.pruned += unused
            state -= {holder for entry in document.values() for holder, _ in left_by(entry)}
            changes.orphaned |= set() if gathered else state
    except BaselineError as error:
        changes.errors.append(str(error))
    changes.errors = list(dict.fromkeys(changes.errors))


def entries_of(result: Result) -> Iterator[tuple[Key, Entry]]:
    """What recording `result` would write."""
    nodeid, is_test = result["nodeid"], result["kind"] == "test"
    if not result["gpu"]:
        return
    file, found = file_of(nodeid, result["model"], result["quant"], result["gpu"]), {}
    if entry := entry_of(result) if is_test and result["recordable"] else None:
        found[Key(file, nodeid, count_key(result["gpus_used"], result["world_size"]))] = entry
    opted_out = result["recordable"] and not (entry and "peak" in entry)
    if (opted_out or result["outcome"] in ("skipped", "xfailed")) and (
        left := left_behind_by(result)
    ):
        found[Key(file, row_id(nodeid, "test") if is_test else nodeid, count_key(1))] = left
    for key, entry in found.items():
        if result["migrated_from"]:
            mark_as_older(entry, result["migrated_from"])
        yield key, entry


def _gather(results: Iterable[Result], changes: Changes) -> dict[Key, tuple[Entry, Result]]:
    gathered: dict[Key, tuple[Entry, Result]] = {}
    conflicts: dict[Key, str] = {}
    for result in results:
        if not (result["recordable"] and result["gpu"]):
            changes.left_out.append(result["nodeid"])
        for key, entry in entries_of(result):
            if difference := _disagreement(gathered.setdefault(key, (entry, result))[0], entry):
                conflicts[key] = f"for {key.nodeid} on {result['gpu']}: {difference}"
            elif left_by(entry):
                gathered[key] = entry, result
    changes.errors += [f"conflicting figures {why}" for why in conflicts.values()]
    return {key: found for key, found in gathered.items() if key not in conflicts}


def _disagreement(one: Entry, other: Entry) -> str | None:
    if one is other or bool(left_by(one)) != bool(left_by(other)):
        return None  # one built shared state and the other inherited it; the gate allows for either
    first, second = figures_of(one), figures_of(other)
    for key in sorted(first.keys() | second.keys()):
        if key[2] in CLOSE and first.get(key) != second.get(key):  # chance moves the others
            kind, name, figure = key
            a, b = (
                " and ".join(f"{size:,} B" for size in side.get(key, [])) or "missing"
                for side in (first, second)
            )
            where = f" of {kind} {name!r}" if name else ""
            return f"{figure}{where} is {a} in one result and {b} in another"
    return None


def _updated(key: Key, new: Entry, old: Entry | None, result: Result, changes: Changes) -> Entry:
    if old is None:
        changes.added.append(key)
        return new
    if is_renewed := has_older_rules(old) and not has_older_rules(new):
        old = _under_newer_rules(old, new)
    sections = {("test", ""): result}
    sections |= {(kind, s["name"]): s for kind, group in GROUPS.items() for s in result[group]}  # type: ignore[literal-required]
    before, after = ({(k, n): record for k, n, record in records(e)} for e in (old, new))
    changes.dropped += [(key, *section) for section in before if section not in after]
    changes.new_sections += [
        (key, Figure(*section, "peak", recorded_sizes(record, "peak")[0]))
        for section, record in after.items()
        if section not in before and "peak" in record
    ]
    is_news = before.keys() != after.keys() or _is_due(new, old)
    tolerances: dict[tuple[str, str], Allowance | None] = {}
    for section in before.keys() & after.keys():
        was, now, data = before[section], after[section], sections[section]
        tolerances[section] = Allowance(**data["tolerance"]) if data["tolerance"] else None
        now |= {k: v for k, v in was.items() if k not in (*lines.FIELDS, *GROUPS.values())}
        for figure in (f for f in FIGURES if f in was and f not in now):
            # Otherwise one run with a gap would switch a gate off for good.
            changes.kept.append((key, *section, figure))
            now[figure] = was[figure]
            if figure in was.get("corrections", {}):
                now.setdefault("corrections", {})[figure] = was["corrections"][figure]
        is_news |= any(was.get(name) != now.get(name) for name in ("escaped", "bits"))
        is_news |= was.keys() & {"failed_allocations"} != now.keys() & {"failed_allocations"}
        given_back = was.get("gave_back", 0), now.get("gave_back", 0)
        is_news |= is_notable("non_torch", max(given_back) - min(given_back))
        is_news |= was.keys() & FIGURES != now.keys() & FIGURES
        is_news |= left_by(was) != left_by(now) and "migrated_from" not in was
        beside, allowed = was.get(BESIDE_WORKSPACE), tolerances[section] or DEFAULT_TOLERANCE
        is_news |= beside is not None and now.get(BESIDE_WORKSPACE, 0) - beside > allowed.of(beside)
    moved = [each for each in differences(old, new) if each.old != each.new]
    beyond = [
        each
        for each in moved
        if each.is_beyond(
            tolerances[each.kind, each.name],
            sections[each.kind, each.name]["also_gate"],
            on_real_card=not key.file.endswith(SIMULATED),
        )
    ]
    moved = [each for each in moved if each.figure in CLOSE or each in beyond]
    capacities = [each for each in capacity_changes(old, new) if each.is_loss or each.is_gain]
    changes.capacities += [(key, each) for each in capacities]
    if is_news or beyond or capacities:
        changes.changed[key] = moved
        return new
    if is_renewed:
        changes.changed[key] = []
    else:
        changes.unchanged += 1
    return _with_same_figures(old, new, is_exact=not moved)


def _under_newer_rules(old: Entry, new: Entry) -> Entry:
    """`old` gains what its rules did not watch, and keeps its own figures and traces."""
    entry = copy.deepcopy(old) | {"rules": new["rules"]}
    for kind, name, now in records(new):
        if (record := find_record(entry, kind, name)) is not None:
            added = (*WIDE, "found", "failed_allocations", "escaped")
            record |= {key: now[key] for key in added if key in now and key not in record}
        elif kind == "fixture" and (name.endswith(OF_TEARDOWN) or not now["peak"]):
            entry.setdefault("fixtures", {})[name] = now
    return entry


def _remember_inheriting(new: Entry, old: Entry, document: lines.Document) -> None:
    """Recorded alone, a test builds state that it used to inherit. Its new figures cannot tell the
    loader's temporaries from its own work, but the old ones can."""
    before = {(kind, name): record for kind, name, record in records(old)}
    for kind, name, now in records(new):
        was, state = before.get((kind, name), {}), now.get("state", {})
        if "building" not in state or "own_peak" not in was:
            continue
        then, height = was.get("state", {}), state["building"]["before"]
        built = state["left"].keys() - then.get("left", {}).keys()
        states = (record.get("state", {}) for e in document.values() for *_, record in records(e))
        builders = (each for each in states if built & each.get("left", {}).keys())
        if "inheriting" in then and then.get("building", {}).get("before") == height:
            own_peak = then["inheriting"]
        elif built and any(each.get("building", {}).get("before") == height for each in builders):
            own_peak = repeatable_sizes(was, "own_peak")[0]
        else:
            continue
        now["state"] = state | {"inheriting": max([own_peak, *state["building"]["bursts"]])}


def _is_due(new: Entry, old: Entry) -> bool:
    """A merge has marked it, or it lacks something that would now be recorded."""
    asked_for = new["environment"].keys() - STANDARD - old.get("environment", {}).keys()
    is_fuller = old.get("migrated_from") == 1 != new.get("migrated_from")
    has_more_children = new.get("children", 0) > old.get("children", 0)
    return bool(old.get("record_again") or asked_for or is_fuller or has_more_children)


def _with_same_figures(old: Entry, new: Entry, is_exact: bool) -> Entry:
    """`old`, with the new trace if that is of use, and with today's names for its holders."""
    entry, after = copy.deepcopy(old), {(kind, name): r for kind, name, r in records(new)}
    for kind, name, record in records(entry):
        now = after[kind, name]
        if now.keys() & TRACE_KEYS and (is_exact or not record.keys() & TRACE_KEYS):
            for key in TRACE_KEYS:
                record.pop(key, None)
            record |= {key: now[key] for key in TRACE_KEYS if key in now}
        if "migrated_from" not in now and record.pop("migrated_from", None):
            record.pop("state", None)
            record |= {"state": now["state"]} if "state" in now else {}
    if "migrated_from" not in new:
        entry.pop("migrated_from", None)
    return entry
