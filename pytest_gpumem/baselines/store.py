"""Reading and writing one project's baselines.

An entry is filed by the names in its own lines, whichever file it was found in. So it does no harm
if git takes one file for another's new name, or if two names differ only in case.
"""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_gpumem.baselines import lines
from pytest_gpumem.baselines.entries import Entry
from pytest_gpumem.baselines.layout import OF_TRACES, SUFFIX, file_at, file_of, gpu_of
from pytest_gpumem.baselines.lines import Document
from pytest_gpumem.baselines.migrate import migrate
from pytest_gpumem.baselines.project import Project
from pytest_gpumem.data import jsonfile
from pytest_gpumem.data.log import log


class BaselineError(Exception):
    """Baselines cannot be read or changed. The message names the file and the cause."""


class Store:
    """Each file is read once, when its card is first asked about."""

    def __init__(self, project: Project, copies: Mapping[str, bytes] | None = None) -> None:
        """`copies` stands in for the folder's files on a machine that cannot see them."""
        self.project, self.folder = project, project.folder
        self.damage: dict[str, str] = {}
        """By path, why a file cannot be read."""
        self._copies = copies
        found = (p.relative_to(self.folder).as_posix() for p in self.folder.glob("*/*/*.json*"))
        paths = [path for path in (found if copies is None else copies) if file_at(path) != path]
        self.paths = sorted(paths)
        self._documents: dict[str, Document] = {}  # by path
        self._tests: dict[str, dict[tuple[str, str], dict[str, Entry]]] = {}  # by card
        self._traced: set[str] = set()

    @property
    def has_baselines(self) -> bool:
        return self.project.has_baselines if self._copies is None else bool(self._copies)

    def cards(self) -> list[str]:
        return sorted({gpu_of(file_at(path)) for path in self.paths})

    def tests_on(self, gpu: str) -> dict[tuple[str, str], dict[str, Entry]]:
        """By file and node id, and then by how many cards the test used. They may lack traces."""
        if gpu not in self._tests:
            tests = self._tests[gpu] = {}
            for (file, nodeid, cards), entry in self._merged(gpu).items():
                if gpu_of(file) == gpu:
                    tests.setdefault((file, nodeid), {})[cards] = entry
        return self._tests[gpu]

    def entries(self, file: str, nodeid: str) -> dict[str, Entry]:
        """A test's, with their traces. Raises a BaselineError if its file is damaged."""
        found = self.tests_on(gpu_of(file)).get((file, nodeid), {})
        if file not in self._traced:
            self.require_whole(file, traces=False)
            self._add_traces(file)
        return found

    def require_whole(self, file: str, *, traces: bool) -> None:
        for path, why in self.damage.items():
            if file_at(path).lower() == file.lower() and (traces or not path.endswith(OF_TRACES)):
                raise BaselineError(why)

    @contextlib.contextmanager
    def editing(self, written: list[Path]) -> Iterator[Document]:
        """Every entry, read afresh. Replace or delete some; files that change join `written`."""
        with self._locked():
            self.__init__(self.project)  # type: ignore[misc]
            document = self._merged(None)
            for file in {file_at(path) for path in self._documents}:
                self._add_traces(file)
            yield document
            self._save(document, written)
            self.__init__(self.project)  # type: ignore[misc]

    def _merged(self, gpu: str | None) -> Document:
        """Of two entries with one key, the one in its own file and the newest format counts."""
        document: Document = {}
        for path in self.paths:  # sorted, so .jsonl comes after .json
            if gpu in (None, gpu_of(file := file_at(path))) and not path.endswith(OF_TRACES):
                if path not in self._documents:
                    self._documents[path] = self._read(path)
                for key, entry in self._documents[path].items():
                    if key.file == file or key not in document:
                        document[key] = entry
        return document

    def _add_traces(self, file: str) -> None:
        self._traced.add(file)
        for path in self.paths:
            if path.lower() == file.lower() + OF_TRACES:
                lines.add_traces(self._documents.get(file_at(path) + SUFFIX, {}), self._read(path))

    def _read(self, path: str) -> Document:
        name = str(self.folder / path)
        try:
            data = jsonfile.read_bytes(Path(name)) if self._copies is None else self._copies[path]
            if path.endswith(SUFFIX):
                document = lines.parse(data, name, file_at(path))
            else:
                document = migrate(data, name, file_at(path), self.project.checkout.portable)
        except jsonfile.DamagedFile as error:
            is_conflict = isinstance(error, jsonfile.ConflictedFile)
            self.damage[path] = str(error) + " with `pytest-gpumem resolve`" * is_conflict
            return {}
        log.debug("read %d baselines from %s", len(document), name)
        for key in [key for key, entry in document.items() if "migrated_from" in entry]:
            if (nodeid := self.project.id_of_older(key.nodeid)) != key.nodeid:
                owner, rest = key.file.split("/", 1)
                if owner == file_of(key.nodeid, None, None, "_").split("/")[0]:
                    owner = file_of(nodeid, None, None, "_").split("/")[0]
                document[key._replace(file=f"{owner}/{rest}", nodeid=nodeid)] = document.pop(key)
        return document

    def _save(self, document: Document, written: list[Path]) -> None:
        blocked = {file_at(path).lower() for path in self.damage}
        before = {p: d for p, d in self._documents.items() if file_at(p).lower() not in blocked}
        origins = {key: path for path, found in before.items() for key in found}
        # Many file systems take two spellings for one name, so the first serves both.
        spelling: dict[str, str] = {}
        after: defaultdict[str, Document] = defaultdict(dict)
        for file in [*map(file_at, self.paths), *(key.file for key in document)]:
            path = ""
            for part in file.split("/"):
                path = spelling.setdefault(f"{path}/{part}".lower(), f"{path}/{part}")
        for key, entry in document.items():
            if key.file.lower() not in blocked:
                after[spelling["/" + key.file.lower()][1:] + SUFFIX][key] = entry
            elif key in origins:
                after[file_at(origins[key]) + SUFFIX][key] = entry
        # Files that gain entries go first, so that a run which is killed loses none that moves.
        for path in sorted(
            after, key=lambda path: after[path].keys() <= before.get(path, {}).keys()
        ):
            if after[path] != before.get(path):
                written += write(self.folder / path, after[path])
        for path in before.keys() - after.keys():
            write(self.folder / path, {})

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """From reading the files to writing them, or another run's update would be lost."""
        with contextlib.ExitStack() as held:
            # Windows and some network file systems lock no folder. Writes are atomic even so.
            with contextlib.suppress(ImportError, OSError):
                import fcntl

                self.folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(self.folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield


def write(path: Path, document: Document) -> list[Path]:
    """Replace a file and its traces, or delete those that would be empty. Return what changed."""
    figures, traces = lines.render(document)
    texts = {path: figures}
    if path.suffix == SUFFIX:
        texts = {Path(file_at(str(path)) + OF_TRACES): traces} | texts
    changed = []
    for target, text in texts.items():
        try:
            if not text:
                target.unlink(missing_ok=True)
            elif not target.is_file() or target.read_bytes() != text.encode():
                jsonfile.write_atomically(target, text)
                changed.append(target)
        except OSError as error:
            raise BaselineError(f"{target}: cannot be written: {error.strerror}") from None
    with contextlib.suppress(OSError):  # not empty
        path.parent.rmdir()
        path.parent.parent.rmdir()
    return changed
