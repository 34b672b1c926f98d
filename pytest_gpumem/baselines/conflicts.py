"""Finds the baseline files that a merge left in conflict, and resolves them."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem.baselines.git import BASE, OURS, THEIRS, Repository
from pytest_gpumem.baselines.history import recover
from pytest_gpumem.baselines.layout import BaselineFile
from pytest_gpumem.baselines.merge import Conflict, Doubt, entries_in, merge
from pytest_gpumem.baselines.schema import RECORD_AGAIN
from pytest_gpumem.baselines.sides import has_markers, has_two_sides, readings_of, sides_of
from pytest_gpumem.baselines.store import BaselineError, Document, Store, checked
from pytest_gpumem.data import jsonfile

_NAMES = {BASE: "the common ancestor's version", OURS: "our version", THEIRS: "their version"}
_WITHOUT_RENAMES = (
    "if git took another file for this one, abort, and merge with `-X find-renames=100%`"
)


class Conflicted(NamedTuple):
    file: Path
    repository: Repository | None
    """None if git's index does not have the versions."""


class Resolution(NamedTuple):
    file: Path
    entries: int = 0
    conflicts: Sequence[Conflict] = ()
    staged: bool = False
    error: str | None = None
    """Why the file was left as it was, if so."""
    doubts: Sequence[Doubt] = ()

    @property
    def has_marks(self) -> bool:
        return bool(self.conflicts or self.doubts)


def anywhere(baselines_folder: Callable[[], Path]) -> list[Conflicted]:
    """Those of the repository around this folder; failing that, the project's."""
    try:
        repository = Repository(Path.cwd())
    except BaselineError as error:
        if found := _outside_the_index(baselines_folder()):
            return found
        raise BaselineError(
            f"no file under {baselines_folder()} has conflict markers, and {error}"
        ) from None
    # The index goes first, since the file with pytest's settings may be in conflict too.
    return _of_the_merge(repository, repository.top) or _outside_the_index(baselines_folder())


def among(paths: Iterable[Path]) -> list[Conflicted]:
    """A folder stands for the baseline files in it."""
    found = []
    for given in paths:
        path = Path(os.path.realpath(given))
        repository = None
        with contextlib.suppress(BaselineError):  # its markers may yet do
            repository = Repository(next(filter(os.path.isdir, (path, *path.parents))))
        if repository and path in repository.files:
            found.append(Conflicted(path, repository))
        elif path.is_dir():
            found += (repository and _of_the_merge(repository, path)) or _outside_the_index(path)
        elif not path.exists():
            raise BaselineError(f"{given}: no such file")
        elif has_two_sides(path):
            found.append(Conflicted(path, None))
        else:
            Store(given.parent).read(given.name)  # says so if it is damaged, or no baseline file
    return list({each.file: each for each in found}.values())


def resolve(found: Iterable[Conflicted]) -> list[Resolution]:
    """A file that cannot be resolved is left as it is, and holds back no other."""
    resolutions: list[Resolution] = []
    for file, repository in found:
        try:
            resolutions.extend(_resolve(file, repository))
        except (BaselineError, OSError) as error:
            resolutions.append(Resolution(file, error=str(error)))
    return resolutions


def _of_the_merge(repository: Repository, folder: Path) -> list[Conflicted]:
    """Also where git saw no conflict: entries look so alike that it can take one for another."""
    inside = (file for file in repository.files if file.is_relative_to(folder))
    return [Conflicted(file, repository) for file in inside if _is_baseline_file(file, repository)]


def _outside_the_index(folder: Path) -> list[Conflicted]:
    files = (folder / path for path in Store(folder).paths())
    return [
        Conflicted(file, None)
        for file in files
        if has_two_sides(file) and _looks_like_baselines(file.read_bytes())
    ]


def _resolve(file: Path, repository: Repository | None) -> Iterator[Resolution]:
    name = os.path.relpath(file)
    doubts: list[Doubt] = []
    if repository:
        texts = repository.versions(file).items()
        versions = {n: _document(text, f"{name} ({_NAMES[n]})") for n, text in texts}
    elif recovered := recover(file, name):
        document, conflicts, doubts = recovered
        Store(file.parent).write(file.name, document)
        yield Resolution(file, len(entries_in(document)), conflicts, doubts=doubts)
        return
    else:
        versions, doubts = _without_history(file.read_bytes(), name)
    merges = {
        home: merge(found.get(BASE), found.get(OURS), found.get(THEIRS))
        for home, found in _by_home(versions, file).items()
    }
    if repository and file in repository.blended:
        if not has_two_sides(file) and not _was_edited(file, [merges[file].document]):
            return  # git got it right
    elif repository and _was_edited(file, [*versions.values(), merges[file].document]):
        raise BaselineError(
            f"{name} was edited after the merge stopped, and is left as it is; `git add` it to "
            "keep that, or `git checkout --merge` it and run this again"
        )
    merges = {home: m for home, m in merges.items() if home == file or m.document["tests"]}
    for home, (document, _) in merges.items():
        if home != file and _was_edited(home, [document]):
            raise BaselineError(f"{name} has entries that belong in {home}; {_WITHOUT_RENAMES}")
    for home, (document, conflicts) in merges.items():
        Store(home.parent).write(home.name, document)
        if repository:
            repository.stage(home)
        entries = sum(map(len, document["tests"].values()))
        own = [doubt for doubt in doubts if doubt.key.nodeid in document["tests"]]
        yield Resolution(home, entries, conflicts, staged=repository is not None, doubts=own)


def _without_history(data: bytes, name: str) -> tuple[dict[int, Document], list[Doubt]]:
    """The two sides. Their ancestor is not known, so nothing counts as deleted."""
    readings = {
        side: [_document(each, f"{name} ({_NAMES[side]})") for each in readings_of(text)]
        for side, text in sides_of(data).items()
    }
    if not has_markers(data):
        return {OURS: readings[OURS][0], THEIRS: readings[THEIRS][-1]}, []
    merges = {side: merge(None, found[0], found[-1]) for side, found in readings.items()}
    ours, theirs = (entries_in(merges[side].document).keys() for side in (OURS, THEIRS))
    twice = {conflict.key for merged in merges.values() for conflict in merged.conflicts}
    # Such an entry may have been deleted, or git may have given it its neighbour's figures.
    whys = dict.fromkeys(ours ^ theirs, "only one side has it, and git's history cannot tell why")
    whys |= dict.fromkeys(twice, "it is there twice")
    for merged in merges.values():
        for key, entry in entries_in(merged.document).items():
            if key in whys:
                entry[RECORD_AGAIN] = True
    doubts = [Doubt(*each) for each in sorted(whys.items())]
    return {side: merged.document for side, merged in merges.items()}, doubts


def _by_home(versions: dict[int, Document], file: Path) -> dict[Path, dict[int, Document]]:
    """The versions, by the file that each one's heading names, and `file` last.

    Baseline files look so alike that git takes that of another module, model or card for a rename.
    """
    homes: dict[Path, dict[int, Document]] = {}
    for stage, document in versions.items():
        model, module, quant, gpu = (document.get(name) for name in BaselineFile._fields)
        home = file
        if all(isinstance(name, str) for name in (model or module, quant, gpu)):
            path = BaselineFile(model or None, None if model else module, str(quant), str(gpu)).path
            home = file.parent.parent.parent / path
        homes.setdefault(home, {})[stage] = document
    if len(homes) == 1 and len(versions) > 1:  # no rename, even if it is kept in an odd place
        return {file: versions}
    own = homes.pop(file, {})
    return homes | {file: own}


def _document(text: bytes, name: str) -> Document:
    try:
        return checked(jsonfile.parse(text, name), name)
    except jsonfile.ConflictedFile:
        raise BaselineError(f"{name} has conflict markers itself; {_WITHOUT_RENAMES}") from None
    except jsonfile.DamagedFile as error:
        raise BaselineError(str(error)) from None


def _was_edited(file: Path, known: list[Document]) -> bool:
    """git leaves markers, one side's version or no file. Anything else is somebody's work."""
    if not file.exists() or has_two_sides(file):
        return False
    try:
        tests = _document(file.read_bytes(), "")["tests"]
    except BaselineError:
        return True
    return all(tests != document["tests"] for document in known)


def _is_baseline_file(file: Path, repository: Repository) -> bool:
    versions = repository.versions(file).values() if file.suffix == ".json" else ()
    return any(map(_looks_like_baselines, versions))


def _looks_like_baselines(data: bytes) -> bool:
    """By its words, so that a damaged one is told of and not passed over."""
    text = data.decode(json.detect_encoding(data), "replace")
    return all(re.search(key, text) for key in (r'"format"\s*:', r'"tests"\s*:\s*\{'))
