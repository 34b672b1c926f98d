"""Resolves the baseline files that a merge left in conflict, from the versions in git's index."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem.baselines import lines
from pytest_gpumem.baselines.git import git, top_of
from pytest_gpumem.baselines.layout import OF_OLDER_FORMATS, OF_TRACES, SUFFIX, file_at
from pytest_gpumem.baselines.merge import Conflict, merge
from pytest_gpumem.baselines.migrate import migrate
from pytest_gpumem.baselines.store import BaselineError, write
from pytest_gpumem.data import jsonfile
from pytest_gpumem.data.secrets import without_secrets

# By git's numbers. A rebase swaps the last two, which a merge does not mind.
_STAGES = {1: "the common ancestor's version", 2: "our version", 3: "their version"}
_LOOKS_LIKE_OURS = re.compile(rb'"section"\s*:|"format"\s*:.*"tests"\s*:\s*\{', re.DOTALL)
_MARKERS = re.compile(rb"^\|{7,}.*?^={7,}|^[<=>]{7,}[^\n]*", re.DOTALL | re.MULTILINE)

Versions = dict[int, bytes]


class Resolution(NamedTuple):
    file: Path
    entries: int = 0
    conflicts: Sequence[Conflict] = ()
    error: str | None = None
    """Why the file was left as it was, if so."""


def resolve(among: Sequence[Path]) -> list[Resolution]:
    """Those at or under the given paths, or else all. One that cannot be resolved is left alone."""
    top = top_of(Path.cwd())
    unmerged: dict[Path, dict[str, Versions]] = {}  # by file and suffix
    for line in os.fsdecode(git(top, "ls-files", "--unmerged", "-z")).split("\0")[:-1]:
        facts, _, path = line.partition("\t")
        is_chosen = not among or any((top / path).is_relative_to(p.resolve()) for p in among)
        if is_chosen and (file := file_at(path)) != path:
            _, blob, stage = facts.split()
            # With the filters, such as Git LFS's, that a checkout would apply.
            data = git(top, "cat-file", "--filters", f"--path={path}", blob)
            unmerged.setdefault(top / file, {}).setdefault(path[len(file) :], {})[int(stage)] = data
    for given in among:  # one side may have deleted it
        if not given.exists() and Path(file_at(str(given.resolve()))) not in unmerged:
            raise BaselineError(f"{given}: no such file")
    resolutions = []
    for stem, by_suffix in unmerged.items():
        if any(_LOOKS_LIKE_OURS.search(data) for v in by_suffix.values() for data in v.values()):
            try:
                resolutions.append(_resolve(top, stem, by_suffix))
            except (BaselineError, jsonfile.DamagedFile, OSError) as error:
                resolutions.append(Resolution(stem, error=str(error)))
    return resolutions


def _resolve(top: Path, stem: Path, unmerged: dict[str, Versions]) -> Resolution:
    paths = {suffix: Path(f"{stem}{suffix}") for suffix in (OF_OLDER_FORMATS, SUFFIX, OF_TRACES)}
    on_disk = {suffix: path.read_bytes() for suffix, path in paths.items() if path.exists()}

    def parse(suffix: str, data: bytes, version: str) -> lines.Document:
        name, file = f"{os.path.relpath(paths[suffix])} ({version})", "/".join(stem.parts[-3:])
        if suffix == OF_OLDER_FORMATS:
            return migrate(data, name, file, without_secrets)
        # If git took this file for another's new name, even its index can have markers. The lines
        # between them are whole, and each names its own file.
        return lines.parse(_MARKERS.sub(b"", data), name, file)

    sides: list[lines.Document] = [{}, {}, {}]
    for suffix in (OF_OLDER_FORMATS, SUFFIX):
        versions, data = unmerged.get(suffix, {}), on_disk.get(suffix)
        if versions and data and data not in versions.values() and not re.search(b"<{7}", data):
            raise BaselineError(
                f"{os.path.relpath(paths[suffix])} was edited after the merge stopped, and is left "
                "as it is; `git add` it to keep that, or `git checkout --merge` it and try again"
            )
        if (
            data and not versions
        ):  # it stands for the side that converted the older file, if one did
            older = unmerged.get(OF_OLDER_FORMATS, {})
            versions = {stage: data for stage in (2, 3) if stage not in older}
        for stage, data in versions.items():
            sides[stage - 1] |= parse(suffix, data, _STAGES[stage])
    document, conflicts = merge(*sides)
    for data in [on_disk.get(OF_TRACES, b""), *unmerged.get(OF_TRACES, {}).values()]:
        with contextlib.suppress(jsonfile.DamagedFile):  # a trace is no loss
            lines.add_traces(document, parse(OF_TRACES, data, ""))
    write(paths[SUFFIX], document)
    write(paths[OF_OLDER_FORMATS], {})
    git(top, "update-index", "--add", "--remove", "--", *map(str, paths.values()))
    return Resolution(paths[SUFFIX], len(document), conflicts)
