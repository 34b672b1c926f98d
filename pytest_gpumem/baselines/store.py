"""Reading and writing baseline files."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Final

from pytest_gpumem.baselines.checkout import NOWHERE, Checkout
from pytest_gpumem.baselines.entries import Entry
from pytest_gpumem.baselines.layout import BaselineFile
from pytest_gpumem.baselines.schema import validated
from pytest_gpumem.data import jsonfile
from pytest_gpumem.data.log import log
from pytest_gpumem.data.schema import Mismatch

FORMAT: Final = 2

Document = dict[str, Any]


class BaselineError(Exception):
    """Baselines cannot be read or changed. The message names the file and the cause."""


def checked(content: object, name: str) -> Document:
    """`content`, if it can be that of a baseline file."""
    try:
        return validated(jsonfile.check_format(content, name, FORMAT))
    except jsonfile.DamagedFile as error:
        raise BaselineError(str(error)) from None
    except Mismatch as error:
        raise BaselineError(f"{name}: {error}") from None


class Store:
    """A baselines folder. Each file is read once."""

    def __init__(
        self, folder: Path, copies: Mapping[str, bytes] | None = None, checkout: Checkout = NOWHERE
    ) -> None:
        """`copies` stands in for the folder's files on a machine that cannot see them."""
        self.folder = folder
        self.checkout = checkout
        self._copies = copies
        self._documents: dict[BaselineFile, Document | str] = {}
        self._cards: list[str] | None = None

    def copies(self) -> dict[str, bytes]:
        return {path: (self.folder / path).read_bytes() for path in self.paths()}

    def paths(self, gpu: str = "*") -> list[str]:
        if self._copies is not None:
            return sorted(path for path in self._copies if Path(path).match(f"{gpu}.json"))
        files = filter(Path.is_file, self.folder.glob(f"*/*/{gpu}.json"))
        return sorted(path.relative_to(self.folder).as_posix() for path in files)

    def nodeids(self, gpus: Iterable[str]) -> set[str]:
        """The tests that have a baseline on one of `gpus`, in a file that can be read."""
        found = (each for gpu in gpus for each in self.tests_of(gpu))
        return {nodeid for _, nodeid, by in found for entry in by.values() if "kind" not in entry}

    def entries(self, file: BaselineFile, nodeid: str) -> dict[str, Entry]:
        """The test's entries, by how many cards it used."""
        found: dict[str, Entry] = self.document(file)["tests"].get(nodeid, {})
        portable = self.checkout.portable_file(file), self.checkout.portable(nodeid)
        if portable == (file, nodeid):
            return found
        # Older entries have the checkout's path in their names.
        return {**found, **self.document(portable[0])["tests"].get(portable[1], {})}

    def cards_with(self, file: BaselineFile, nodeid: str) -> list[str]:
        """The cards for which the test that `file` is for has a baseline."""
        if self._cards is None:
            self._cards = sorted({Path(path).stem for path in self.paths()})
        found = []
        for gpu in self._cards:
            with contextlib.suppress(BaselineError):
                found += [gpu] * bool(self.entries(file._replace(gpu=gpu), nodeid))
        return found

    def tests_of(self, gpu: str) -> Iterator[tuple[str, str, dict[str, Entry]]]:
        """The path, node id and entries of each test in the files of `gpu` that can be read."""
        for path in self.paths(gpu):
            with contextlib.suppress(BaselineError):  # the tests that need it will say why
                for nodeid, by_count in (self.read(path) or {}).get("tests", {}).items():
                    yield path, nodeid, by_count

    def document(self, file: BaselineFile) -> Document:
        """The file's content, or that of an empty one if there is no such file."""
        if file not in self._documents:
            try:
                self._documents[file] = self._load(file)
            except BaselineError as error:
                self._documents[file] = str(error)
        document = self._documents[file]
        if isinstance(document, str):
            raise BaselineError(document)
        return document

    def read(self, path: str) -> Document | None:
        name = str(self.folder / path)
        try:
            if self._copies is not None and path in self._copies:
                content = jsonfile.parse(self._copies[path], name)
            elif self._copies is None and (self.folder / path).exists():
                content = jsonfile.read(self.folder / path)
            else:
                return None
        except jsonfile.ConflictedFile as error:
            raise BaselineError(f"{error} with `pytest-gpumem resolve`") from None
        except jsonfile.RepeatedKey as error:
            raise BaselineError(f"{error}, or merge them with `pytest-gpumem resolve`") from None
        except jsonfile.DamagedFile as error:
            raise BaselineError(str(error)) from None
        except OSError as error:
            raise BaselineError(f"{name}: {error}") from None
        document = checked(content, name)
        log.debug("read the baselines of %d tests from %s", len(document["tests"]), name)
        return document

    def write(self, path: str, document: Document) -> None:
        """Replace a file whole, or delete it if it has no tests left."""
        target = self.folder / path
        try:
            if document["tests"]:
                text = json.dumps(document | {"format": FORMAT}, indent=2, sort_keys=True) + "\n"
                jsonfile.write_atomically(target, text)
                return
            target.unlink(missing_ok=True)
        except OSError as error:
            raise BaselineError(f"{target}: cannot be written: {error.strerror}") from None
        with contextlib.suppress(OSError):  # not empty
            target.parent.rmdir()
            target.parent.parent.rmdir()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this from reading a file to writing it: another run's update would be lost."""
        with contextlib.ExitStack() as held:
            # Windows and some network file systems lock no folder. Writes are atomic even so.
            with contextlib.suppress(ImportError, OSError):
                import fcntl

                self.folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(self.folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def _load(self, file: BaselineFile) -> Document:
        heading = {key: value for key, value in file._asdict().items() if value is not None}
        document = self.read(file.path) or {"format": FORMAT, **heading, "tests": {}}
        # Guards against a copied file, and against names that a file system takes for one.
        for key, expected in heading.items():
            if document.get(key, expected) != expected:
                raise BaselineError(
                    f'{self.folder / file.path}: "{key}" is {document[key]!r}, '
                    f"but this is the place for {expected!r}; move or delete the file"
                )
        return document
