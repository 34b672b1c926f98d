"""How the baselines in the working tree differ from those at a revision."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import NamedTuple

from pytest_gpumem.baselines import lines
from pytest_gpumem.baselines.layout import (
    ENOUGH_TO_TELL,
    OF_OLDER_FORMATS,
    OF_TRACES,
    file_at,
    looks_like_baselines,
)
from pytest_gpumem.data.jsonfile import DamagedFile
from pytest_gpumem.history import versions
from pytest_gpumem.history.changes import Change, changes_of
from pytest_gpumem.history.pairing import pair_tests
from pytest_gpumem.history.repository import Repository
from pytest_gpumem.history.versions import Tests

MOST_EXPLAINED = 200
"""Traces are long, so they are read only for this many entries: those that grew most."""


class Diff(NamedTuple):
    base: str
    """In words."""
    changes: list[Change]
    has_baselines: bool

    @property
    def on_other_cards(self) -> list[str]:
        """The tests that were dropped on one card and added on another, so were not compared."""
        removed, added = (
            {(c.folder, c.key.nodeid) for c in self.changes if c.status == status}
            for status in ("removed", "added")
        )
        return sorted(nodeid for _, nodeid in removed & added)


def diff(repository: Repository, revision: str | None) -> Diff:
    if revision is None:
        branch, commit = repository.merge_base()
        base = f"the merge base with {branch}"
    else:
        base, commit = revision, repository.commit(revision)
    when = f" at {commit[:7]}"

    def at_base(path: str) -> bytes:
        return repository.blob(f"{commit}:{path}", path)

    files: defaultdict[str, tuple[Tests, Tests]] = defaultdict(lambda: ({}, {}))
    for path in repository.changed_since(commit):  # sorted, so .jsonl replaces .json
        start = repository.on_disk(path, ENOUGH_TO_TELL)
        if not path.endswith(OF_TRACES) and any(
            map(looks_like_baselines, (start, old := at_base(path)))
        ):
            before, after = files[file_at(path)]
            before |= versions.tests_in(old, path, when, repository.top)
            after |= versions.tests_in(repository.on_disk(path), path, "", repository.top)
    pairings = pair_tests(
        ((stem, *sides) for stem, sides in files.items()),
        lambda path: (at_base(path), repository.on_disk(path)),
    )
    changes = changes_of(pairings, when, "")
    grown = [change for change in changes[:MOST_EXPLAINED] if change.status == "grew"]
    _add_traces(repository, grown, commit)
    base += "" if commit.startswith(base) else f" ({commit[:7]})"
    return Diff(base, changes, bool(files or repository.folders()))


def _add_traces(repository: Repository, changes: list[Change], commit: str) -> None:
    old: defaultdict[str, lines.Document] = defaultdict(dict)  # by stem
    new: defaultdict[str, lines.Document] = defaultdict(dict)
    for change in changes:
        if change.pairing.old and change.pairing.new and change.old_key:
            old[change.pairing.old.stem][change.old_key] = change.old
            new[change.pairing.new.stem][change.key] = change.new
            change.is_traced = True
    for side in (old, new):
        for stem, document in side.items():
            nodeids = {key.nodeid for key in document}
            for path in (stem + OF_OLDER_FORMATS, stem + OF_TRACES):
                is_old = side is old
                data = (
                    repository.blob(f"{commit}:{path}", path)
                    if is_old
                    else repository.on_disk(path)
                )
                with contextlib.suppress(DamagedFile):  # a missing or damaged trace is no loss
                    traces = versions.traces_in(data, path, nodeids, repository.top)
                    lines.add_traces(document, traces)
