"""Finds a test's baselines from any working directory.

pytest's root directory, and with it every node id, can depend on where pytest is started. So
baselines belong to a *project*: the nearest folder above the test that already has some. Their ids
are relative to that folder.
"""

from __future__ import annotations

import functools
import itertools
import os
import posixpath
import re
from pathlib import Path

from pytest_gpumem.baselines.checkout import Checkout, repository_of
from pytest_gpumem.baselines.layout import file_of, module_of

ROOT_CONFTEST = "conftest.py"
"""Its row also stands for plugins, and for whichever conftest.py files pytest loads first."""

_LOOKS_LIKE_OURS = re.compile(rb'"(test|tests)"\s*:')


class Project:
    def __init__(self, root: Path, folder: Path, rootdir: Path) -> None:
        """`folder` has its baselines, and `rootdir` is pytest's."""
        self.root, self.folder, self.rootdir = root, folder, rootdir
        self.checkout = Checkout.at(root)

    @functools.cached_property
    def has_baselines(self) -> bool:
        return _has_baselines(self.folder)

    def id_of(self, nodeid: str) -> str:
        """From pytest's id to the project's."""
        module, separator, name = nodeid.partition("::")
        if self.root == self.rootdir or module == ROOT_CONFTEST or not module:
            return nodeid
        module = os.path.relpath(self.rootdir / module, self.root).replace(os.sep, posixpath.sep)
        return module + separator + name

    def id_of_older(self, nodeid: str) -> str:
        """Before format 3, ids were pytest's even in a folder that several projects share."""
        module = module_of(nodeid)
        is_pytests = self.root != self.rootdir and (self.rootdir / module).exists()
        return self.id_of(nodeid) if is_pytests and not (self.root / module).exists() else nodeid

    def place_of(
        self, nodeid: str, model: str | None, quant: str | None, gpu: str
    ) -> tuple[str, str]:
        """The file and the id under which a test of this run is stored."""
        portable, stored = self.checkout.portable, self.checkout.portable(self.id_of(nodeid))
        return file_of(stored, portable(model or ""), portable(quant or ""), gpu), stored


class Projects:
    def __init__(self, rootdir: Path, folder: Path, has_settings: bool) -> None:
        """`folder` is as the user gave it. `has_settings` says that pytest found an ini file."""
        self._rootdir, self._folder = rootdir, folder
        self._git = repository_of(rootdir)
        self._at = functools.cache(self._nearest)
        self._is_outside = folder.is_absolute() or ".." in folder.parts
        if self._is_outside:  # other projects may share it, so ids start above them all
            path = Path(os.path.normpath(rootdir / folder))
            common = (
                Path(os.path.commonpath([rootdir, path.parent])) if ".." in folder.parts else None
            )
            self.main = Project(common or self._git or rootdir, path, rootdir)
        else:
            is_root = has_settings or (rootdir / "setup.py").exists()
            root = rootdir if is_root else self._git or rootdir
            self.main = self._at(rootdir) or Project(root, root / folder, rootdir)
        self.top = self._git or self.main.root
        """All that lies under it is the user's own code."""

    def of(self, nodeid: str) -> Project:
        if "/" not in (module := module_of(nodeid)) or module.startswith(".."):
            return self.main
        return self.around(self._rootdir / module)

    def around(self, file: Path) -> Project:
        return self.main if self._is_outside else self._at(file.parent) or self.main

    def _nearest(self, place: Path) -> Project | None:
        if _has_baselines(place / self._folder):
            return Project(place, place / self._folder, self._rootdir)
        return None if place in (self._git, place.parent) else self._at(place.parent)


def _has_baselines(folder: Path) -> bool:
    """Many projects have a folder of that name for something else."""
    files = itertools.islice(filter(Path.is_file, folder.glob("*/*/*.json*")), 20)
    return any(_LOOKS_LIKE_OURS.search(file.read_bytes().replace(b"\0", b"")) for file in files)
