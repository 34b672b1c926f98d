"""Redoes, entry by entry, the merge whose conflict was committed, and keeps the edits since.

The text between markers is no good source: it lacks the ancestor, and git may have put one test's
figures under another's name.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem.baselines.entries import Entry
from pytest_gpumem.baselines.git import Repository
from pytest_gpumem.baselines.layout import Key
from pytest_gpumem.baselines.merge import Conflict, Doubt, entries_in, guess, merge
from pytest_gpumem.baselines.schema import RECORD_AGAIN
from pytest_gpumem.baselines.sides import has_two_sides, readings_of, sides_of, their_label
from pytest_gpumem.baselines.store import BaselineError, Document, checked
from pytest_gpumem.data import jsonfile

_Versions = dict[Key, list[Entry]]
"""The different entries that a text has for each key."""

_EDITED = "it was edited since, perhaps from the wrong version"
_UNEXPLAINED = "the committed text differs from what merging gives"


class Recovered(NamedTuple):
    document: Document
    conflicts: list[Conflict]
    doubts: list[Doubt]


class _Unknown(Exception):
    """History cannot tell."""


def recover(file: Path, name: str) -> Recovered | None:
    """None if git does not have that merge, as in a shallow clone."""
    file = file.resolve()
    try:
        repository = Repository(file.parent)
        committed = repository.text_in(file, "HEAD")
        if not (committed and has_two_sides(committed)):
            return None
        found = _History(repository, file).at("HEAD")
        found = _with_edits_between(found, committed, file.read_bytes())
        return found._replace(document=checked(found.document, name))
    except (_Unknown, BaselineError, jsonfile.DamagedFile):
        return None


class _History:
    def __init__(self, repository: Repository, file: Path) -> None:
        self._repository, self._file = repository, file

    def at(self, commit: str) -> Recovered:
        """What the file should have held in `commit`."""
        text = self._text(commit)
        if not has_two_sides(text):
            return Recovered(checked(jsonfile.parse(text, ""), ""), [], [])
        _, *parents = self._repository.last_change(self._file, commit)
        if len(parents) == 2:
            ours, theirs = parents
            return self._merged(text, self._ancestor(ours, theirs), ours, theirs, is_sure=True)
        if len(parents) != 1:
            raise _Unknown
        if has_two_sides(before := self._text(parents[0])):
            return _with_edits_between(self.at(parents[0]), before, text)
        # A rebase, a cherry-pick or a squash names the other side only in its markers.
        if not (label := their_label(text)):
            raise _Unknown
        theirs = self._repository.commit_named(label)
        is_picked = re.fullmatch("[0-9a-f]+", label) and theirs.startswith(label)
        base = f"{theirs}^" if is_picked else self._ancestor(parents[0], theirs)
        return self._merged(text, base, parents[0], theirs, is_sure=False)

    def _merged(self, text: bytes, base: str, ours: str, theirs: str, is_sure: bool) -> Recovered:
        """Unless it `is_sure` that these commits were merged, they must give just this `text`."""
        replayed = self._repository.replay(self._file, base, ours, theirs)
        is_untouched = replayed is not None and sides_of(replayed) == sides_of(text)
        if not (is_sure or is_untouched):
            raise _Unknown
        sides = self.at(ours), self.at(theirs)
        before = self.at(base).document if self._repository.text_in(self._file, base) else None
        document, conflicts = merge(before, sides[0].document, sides[1].document)
        marked = {key for key, entry in entries_in(document).items() if entry.get(RECORD_AGAIN)}
        conflicts += [each for side in sides for each in side.conflicts if each.key in marked]
        doubts = [each for side in sides for each in side.doubts if each.key in marked]
        found = Recovered(document, conflicts, doubts)
        if is_untouched:
            return found
        # Somebody edited it before the commit, or their git merged in another way.
        if replayed and has_two_sides(replayed):
            expected = _versions_in(replayed)
        else:
            expected = _versions(side.document for side in sides)
        return _with_doubts(found, expected, _versions_in(text))

    def _ancestor(self, one: str, other: str) -> str:
        found = self._repository.ancestors(one, other)
        if len(found) != 1:
            raise _Unknown
        return found[0]

    def _text(self, commit: str) -> bytes:
        text = self._repository.text_in(self._file, commit)
        if text is None:  # git took another file for this one
            raise _Unknown
        return text


def _with_edits_between(found: Recovered, old_text: bytes, new_text: bytes) -> Recovered:
    if sides_of(old_text) == sides_of(new_text):
        return found
    then, now = _versions_in(old_text), _versions_in(new_text)
    entries, doubts, settled = entries_in(found.document), [], set()
    fought = {conflict.key for conflict in found.conflicts}
    for key in sorted(then.keys() | now.keys()):
        old, new, right = then.get(key, []), now.get(key, []), entries.get(key)
        edits = [entry for entry in new if entry not in old]
        if not edits and (len(new) == len(old) or right is None or right in new):
            continue
        settled.add(key)
        if not new:
            del entries[key]
        elif len(edits) == 1 and right not in new and (right in old or key in fought or not old):
            entries[key] = edits[0]
        else:
            entries[key] = guess(edits or new)
            doubts.append(Doubt(key, _EDITED))
    return Recovered(
        _holding(entries, found.document),
        [each for each in found.conflicts if each.key not in settled],
        [*(each for each in found.doubts if each.key not in settled), *doubts],
    )


def _with_doubts(found: Recovered, expected: _Versions, actual: _Versions) -> Recovered:
    """Keeps and marks each entry whose text is unexpected, or that is unexpectedly absent."""
    entries, doubts = entries_in(found.document), []
    for key in sorted(entries.keys() | actual.keys()):
        versions = [entry for entry in actual.get(key, []) if entry not in expected.get(key, [])]
        if versions or (key in expected and key not in actual):
            entries[key] = guess([*versions, *([entries[key]] if key in entries else [])])
            doubts.append(Doubt(key, _UNEXPLAINED))
    return Recovered(_holding(entries, found.document), found.conflicts, found.doubts + doubts)


def _versions_in(text: bytes) -> _Versions:
    readings = (each for side in sides_of(text).values() for each in readings_of(side))
    return _versions(checked(jsonfile.parse(each, ""), "") for each in readings)


def _versions(documents: Iterable[Document]) -> _Versions:
    found: _Versions = {}
    for document in documents:
        for key, entry in entries_in(document).items():
            if entry not in found.setdefault(key, []):
                found[key].append(entry)
    return found


def _holding(entries: dict[Key, Entry], document: Document) -> Document:
    tests: dict[str, dict[str, Entry]] = {}
    for (nodeid, cards), entry in entries.items():
        tests.setdefault(nodeid, {})[cards] = entry
    return document | {"tests": tests}
