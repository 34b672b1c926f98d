"""Each change to the baselines in the history of the current branch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_gpumem.baselines.layout import (
    OF_OLDER_FORMATS,
    OF_TRACES,
    SUFFIX,
    file_at,
    looks_like_baselines,
)
from pytest_gpumem.data.jsonfile import DamagedFile
from pytest_gpumem.history import versions
from pytest_gpumem.history.changes import Change, changes_of, filing_of
from pytest_gpumem.history.pairing import Pairing, pair_tests
from pytest_gpumem.history.repository import Commit, Repository, split
from pytest_gpumem.history.versions import Stored, Tests

Warn = Callable[[str], None]


class Revision(NamedTuple):
    commit: Commit
    changes: list[Change]


def log(repository: Repository, pattern: str, warn: Warn) -> list[Revision]:
    """Newest first. A test that matches `pattern` is followed back through its earlier names."""
    matches, earlier_names, revisions = _matcher(pattern), set[tuple[str, str]](), []
    for commit, pairings in reversed(list(_pairings(repository, warn))):
        chosen = [
            pairing
            for pairing in pairings
            if (pairing.new and pairing.new[:2] in earlier_names)
            or any(map(matches, filter(None, pairing[:2])))
        ]
        earlier_names -= {each.new[:2] for each in chosen if each.new}
        earlier_names |= {each.old[:2] for each in chosen if each.old and not each.is_guess}
        try:
            changes = changes_of(chosen, f" before {commit.id[:7]}", f" at {commit.id[:7]}")
        except DamagedFile as error:
            warn(f"commit {commit.id[:7]} is left out: {error}")
            continue
        revisions += [Revision(commit, changes)] if changes else []
    return revisions


def _matcher(pattern: str) -> Callable[[Stored], bool]:
    """Only `*` is special, since ids are full of brackets."""
    parts = re.compile(".*".join(map(re.escape, filter(None, pattern.split("*")))), re.DOTALL)
    by_stem: dict[str, bool] = {}

    def matches(test: Stored) -> bool:
        if test.stem not in by_stem:
            by_stem[test.stem] = bool(parts.search("/".join(filing_of(split(test.stem)[1]))))
        return by_stem[test.stem] or bool(parts.search(test.nodeid))

    return matches


def _pairings(repository: Repository, warn: Warn) -> Iterator[tuple[Commit, list[Pairing]]]:
    """Oldest first, so that each version of a file is read once."""
    latest: dict[str, Tests] = {}  # by path

    def tests_of(stem: str) -> Tests:
        older, newer = latest.get(stem + OF_OLDER_FORMATS), latest.get(stem + SUFFIX, {})
        return older | newer if older else newer

    for commit in repository.commits():
        blobs = {path: blob for path, blob in commit.blobs.items() if not path.endswith(OF_TRACES)}
        before = {stem: tests_of(stem) for stem in map(file_at, blobs)}
        for path, blob in blobs.items():
            if looks_like_baselines(data := repository.blob(blob, path)) or latest.get(path):
                try:
                    when = f" at {commit.id[:7]}"
                    latest[path] = versions.tests_in(data, path, when, repository.top)
                except DamagedFile as error:  # the next whole version is compared with the last
                    warn(f"a version is left out: {error}")

        def sources(path: str, at: str = commit.id) -> tuple[bytes, bytes]:
            return repository.blob(f"{at}^:{path}", path), repository.blob(f"{at}:{path}", path)

        yield commit, pair_tests(((s, old, tests_of(s)) for s, old in before.items()), sources)
