"""Changing baselines. Only the controlling process calls these."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem.baselines.entries import (
    Entry,
    count_key,
    entry_of,
    figures_of,
    left_behind_by,
    records,
    row_id,
    subject_of,
)
from pytest_gpumem.baselines.layout import BaselineFile, module_of
from pytest_gpumem.baselines.shared_state import left_by
from pytest_gpumem.baselines.store import BaselineError, Store
from pytest_gpumem.baselines.traces import TRACE_KEYS
from pytest_gpumem.data.results import Result


@dataclass
class Changes:
    added: int = 0
    changed: int = 0
    unchanged: int = 0
    pruned: int = 0
    left_out: list[str] = field(default_factory=list)
    """The tests that failed, were skipped or were not measured."""
    files: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Why some files or entries were left as they were."""

    def __str__(self) -> str:
        counts = f"{self.added} added, {self.changed} changed, {self.unchanged} unchanged"
        pruned = f", {self.pruned} pruned" if self.pruned else ""
        left_out = f", {len(self.left_out)} not recorded" if self.left_out else ""
        files = f"{len(self.files)} file{'' if len(self.files) == 1 else 's'} written"
        summary = f"baselines: {counts}{pruned}{left_out}; {files}"
        if not self.left_out:
            return summary
        return f"{summary}\nfailed, skipped or not measured: {some_of(self.left_out)}"


def some_of(nodeids: list[str], shown: int = 3) -> str:
    more = f" and {len(nodeids) - shown} more" if len(nodeids) > shown else ""
    return ", ".join(nodeids[:shown]) + more


@dataclass
class Suite:
    """What collection found, before any test was deselected."""

    nodeids: set[str] = field(default_factory=set)
    collected: set[str] = field(default_factory=set)
    """Modules and other collectors that ran to their end."""
    skipped: set[str] = field(default_factory=set)

    def has_lost(self, nodeid: str, entry: Entry, root: Path) -> bool:
        if "kind" in entry:
            nodeid = subject_of(nodeid)
        if entry.get("kind") == "import":
            return not (root / nodeid).exists()
        if nodeid in self.nodeids:
            return False
        if any(nodeid.startswith((f"{skipped}::", f"{skipped}/")) for skipped in self.skipped):
            return False
        # A file that exists and was not collected is ignored on this machine, not gone.
        module = module_of(nodeid)
        return module in self.collected or not (root / module).exists()


class _Key(NamedTuple):
    nodeid: str
    cards: str


def update(results: Iterable[Result], folder: Path) -> Changes:
    """Record what can be recorded. A damaged file or a conflict holds back only its own part."""
    store, changes = Store(folder), Changes()
    for file, entries in _gather(results, changes).items():
        try:
            with store.locked():
                _update_file(store, file, entries, changes)
        except BaselineError as error:
            changes.errors.append(str(error))
    return changes


def drop_stale_rows(
    results: list[Result], ran: set[str], gpus: Iterable[str], folder: Path, changes: Changes
) -> None:
    """Drop what the files and tests that `ran` once left behind, and no longer do."""
    current = {key.nodeid for entries in _gather(results, Changes()).values() for key in entries}

    def is_stale(nodeid: str, entry: Entry) -> bool:
        return "kind" in entry and nodeid not in current and subject_of(nodeid) in ran

    store = Store(folder)
    for path in (path for gpu in gpus for path in store.paths(gpu)):
        with contextlib.suppress(BaselineError), store.locked():  # damage is told elsewhere
            _prune_file(store, path, is_stale, changes)


def accept(results: list[Result], folder: Path) -> Changes:
    """Record saved results, perhaps of several jobs. A conflict or damage changes nothing."""
    store, trial = Store(folder), Changes()
    for file in _gather(results, trial):
        try:
            store.document(file)
        except BaselineError as error:
            trial.errors.append(str(error))
    changes = trial if trial.errors else update(results, folder)
    if changes.errors:
        raise BaselineError("\n".join(changes.errors))
    return changes


def prune(suite: Suite, gpus: Iterable[str], folder: Path, root: Path, changes: Changes) -> None:
    """Drop the entries of tests that are gone from the files of these `gpus`."""
    store = Store(folder)
    for path in (path for gpu in gpus for path in store.paths(gpu)):
        try:
            with store.locked():
                _prune_file(store, path, partial(suite.has_lost, root=root), changes)
        except BaselineError as error:
            if str(error) not in changes.errors:
                changes.errors.append(str(error))


def _prune_file(
    store: Store, path: str, is_lost: Callable[[str, Entry], bool], changes: Changes
) -> None:
    document = store.read(path)
    tests = document["tests"] if document else {}
    lost = [nodeid for nodeid in tests if is_lost(nodeid, next(iter(tests[nodeid].values()), {}))]
    if document and lost:
        for nodeid in lost:
            del document["tests"][nodeid]
        store.write(path, document)
        changes.pruned += len(lost)
        changes.files = sorted({*changes.files, store.folder / path})


def _gather(results: Iterable[Result], changes: Changes) -> dict[BaselineFile, dict[_Key, Entry]]:
    files: defaultdict[BaselineFile, dict[_Key, Entry]] = defaultdict(dict)
    conflicts: dict[tuple[BaselineFile, _Key], str] = {}
    for result in results:
        if not (result["recordable"] and result["gpu"]):
            changes.left_out.append(result["nodeid"])
        for key, entry in _entries_of(result):
            file = BaselineFile.of(
                key.nodeid, result["model"], result["quant"], result["gpu"] or ""
            )
            if difference := _difference(files[file].setdefault(key, entry), entry):
                conflicts[file, key] = difference
            elif left_by(entry):
                files[file][key] = entry
    for (file, key), difference in conflicts.items():
        del files[file][key]
        changes.errors.append(f"conflicting figures for {key.nodeid} on {file.gpu}: {difference}")
    return files


def _entries_of(result: Result) -> Iterator[tuple[_Key, Entry]]:
    nodeid, is_test = result["nodeid"], result["kind"] == "test"
    if not result["gpu"]:
        return
    entry = entry_of(result) if is_test and result["recordable"] else None
    if entry:
        yield _Key(nodeid, count_key(result["gpus_used"], result["world_size"])), entry
    opted_out = result["recordable"] and not (entry and "peak" in entry)
    if (opted_out or result["outcome"] in ("skipped", "xfailed")) and (
        left := left_behind_by(result)
    ):
        yield _Key(row_id(nodeid, "test") if is_test else nodeid, count_key(1)), left


def _difference(one: Entry, other: Entry) -> str | None:
    if bool(left_by(one)) != bool(left_by(other)):
        return None  # one built shared state and the other inherited it; the gate allows for either
    first, second = figures_of(one), figures_of(other)
    for key in sorted(first.keys() | second.keys()):
        if first.get(key) != second.get(key):
            kind, name, figure = key
            a, b = (
                " and ".join(f"{size:,} B" for size in side.get(key, [])) or "missing"
                for side in (first, second)
            )
            where = f" of {kind} {name!r}" if name else ""
            return f"{figure}{where} is {a} in one result and {b} in another"
    return None


def _update_file(
    store: Store, file: BaselineFile, entries: dict[_Key, Entry], changes: Changes
) -> None:
    document = store.document(file)
    added = changed = 0
    for (nodeid, count), entry in entries.items():
        by_count = document["tests"].setdefault(nodeid, {})
        if count not in by_count:
            added += 1
        elif _is_news(entry, by_count[count]):
            changed += 1
        else:
            continue
        by_count[count] = entry
    if added or changed:
        store.write(file.path, document)
        changes.files.append(store.folder / file.path)
    changes.added += added
    changes.changed += changed
    changes.unchanged += len(entries) - added - changed


def _is_news(new: Entry, old: Entry) -> bool:
    """Other library versions are no reason to rewrite a file, nor is a run without a trace."""
    if figures_of(new) != figures_of(old) or new.get("children", 0) > old.get("children", 0):
        return True
    before = {(kind, name): record for kind, name, record in records(old)}
    return any(
        left_by(record) != left_by(before[kind, name])
        or any(record[key] != before[kind, name].get(key) for key in record.keys() & TRACE_KEYS)
        for kind, name, record in records(new)
    )
