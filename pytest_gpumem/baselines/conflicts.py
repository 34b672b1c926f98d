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
from pytest_gpumem.baselines.layout import BaselineFile
from pytest_gpumem.baselines.merge import Conflict, merge
from pytest_gpumem.baselines.store import BaselineError, Document, Store, checked
from pytest_gpumem.data import jsonfile

_NAMES = {BASE: "the common ancestor's version", OURS: "our version", THEIRS: "their version"}
_WITHOUT_RENAMES = "if git took another file for this one, abort, and merge with `-X no-renames`"
_MARKER = re.compile(r"([<|=>])\1{6,}(?: |\Z)")
_SIDES_AFTER = {"<": [OURS], "|": [], "=": [THEIRS], ">": [OURS, THEIRS]}


class Conflicted(NamedTuple):
    file: Path
    repository: Repository | None
    """None if git's index does not have the conflict, and only the file's markers do."""


class Resolution(NamedTuple):
    file: Path
    entries: int = 0
    conflicts: Sequence[Conflict] = ()
    staged: bool = False
    error: str | None = None
    """Why the file was left as it was, if so."""


def anywhere(baselines_folder: Callable[[], Path]) -> list[Conflicted]:
    """Those of the repository around this folder; failing that, the project's that have markers."""
    try:
        repository = Repository(Path.cwd())
    except BaselineError as error:
        if marked := _with_markers(baselines_folder()):
            return marked
        raise BaselineError(
            f"no file under {baselines_folder()} has conflict markers, and {error}"
        ) from None
    return _unmerged(repository, repository.top) or _with_markers(baselines_folder())


def among(files: Iterable[Path]) -> list[Conflicted]:
    found = []
    for given in files:
        file = Path(os.path.realpath(given))
        repository = None
        with contextlib.suppress(BaselineError):  # its markers may yet do
            repository = Repository(next(filter(os.path.isdir, file.parents)))
        if repository and file in repository.unmerged:
            found.append(Conflicted(file, repository))
        elif file.is_dir():
            found += _under(file)
        elif not file.exists():
            raise BaselineError(f"{given}: no such file")
        elif _has_markers(file):
            found.append(Conflicted(file, None))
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


def _under(folder: Path) -> list[Conflicted]:
    with contextlib.suppress(BaselineError):
        if unmerged := _unmerged(Repository(folder), folder):
            return unmerged
    return _with_markers(folder)


def _unmerged(repository: Repository, folder: Path) -> list[Conflicted]:
    files = (file for file in repository.unmerged if file.is_relative_to(folder))
    return [Conflicted(file, repository) for file in files if _is_baseline_file(file, repository)]


def _resolve(file: Path, repository: Repository | None) -> Iterator[Resolution]:
    name = os.path.relpath(file)
    texts = repository.versions(file) if repository else _between_markers(file.read_bytes())
    versions = {n: _document(text, f"{name} ({_NAMES[n]})") for n, text in texts.items()}
    merges = {
        home: merge(found.get(BASE), found.get(OURS), found.get(THEIRS))
        for home, found in _by_home(versions, file).items()
    }
    if repository and _was_edited(file, [*versions.values(), merges[file].document]):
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
        yield Resolution(home, entries, conflicts, staged=repository is not None)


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
    if not file.exists() or _has_markers(file):
        return False
    try:
        tests = _document(file.read_bytes(), "")["tests"]
    except BaselineError:
        return True
    return all(tests != document["tests"] for document in known)


def _is_baseline_file(file: Path, repository: Repository) -> bool:
    if file.suffix != ".json":
        return False
    for text in repository.versions(file).values():
        with contextlib.suppress(jsonfile.DamagedFile):
            content = jsonfile.parse(text, "")
            if isinstance(content, dict) and {"format", "gpu", "tests"} <= content.keys():
                return True
    return False


def _with_markers(folder: Path) -> list[Conflicted]:
    files = (folder / path for path in Store(folder).paths())
    return [Conflicted(file, None) for file in files if _has_markers(file)]


def _has_markers(file: Path) -> bool:
    try:
        jsonfile.read(file)
    except jsonfile.DamagedFile as error:
        return isinstance(error, jsonfile.ConflictedFile)
    return False


def _between_markers(data: bytes) -> dict[int, bytes]:
    """Each side's text. Markers do not tell what the ancestor had, so nothing counts as deleted."""
    lines: dict[int, list[str]] = {OURS: [], THEIRS: []}
    sides = [OURS, THEIRS]
    for line in re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "surrogatepass")):
        if marker := _MARKER.match(line):
            sides = _SIDES_AFTER[marker[1]]
        else:
            for side in sides:
                lines[side].append(line)
    return {side: "\n".join(text).encode("utf-8", "surrogatepass") for side, text in lines.items()}
