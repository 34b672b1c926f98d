"""Which baselines no test will ever read, going by what a run collected."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

from pytest_gpumem.baselines.checkout import Checkout
from pytest_gpumem.baselines.entries import Entry, subject_of
from pytest_gpumem.baselines.layout import BaselineFile, module_of

# With these a module can have tests that its text does not name.
_MAKES_NAMES = re.compile(rb"import\s+\*|\b(?:globals|locals|vars|setattr|exec|__name__)\s*[(\],]")


@dataclass
class Suite:
    """What collection found, before any test was deselected."""

    nodeids: set[str] = field(default_factory=set)
    """Those of the tests, and of the modules and classes that hold them."""
    collected: set[str] = field(default_factory=set)
    """The modules and classes of which `nodeids` has every member."""
    skipped: set[str] = field(default_factory=set)
    """Those that were skipped, or broke."""
    measured: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)
    """The model and quantization of each measured test."""


class Census:
    """Holds baselines against a suite, of which a run may have collected only a part."""

    def __init__(self, suite: Suite, root: Path, checkout: Checkout) -> None:
        self._root, self._checkout = root, checkout
        self._collected = suite.collected
        self._nodeids = set(map(checkout.portable, suite.nodeids | suite.skipped))
        self._measured = {
            checkout.portable(test): (test, *filed) for test, filed in suite.measured.items()
        }
        self._source = functools.cache(self._read)

    def is_unused(self, path: str, nodeid: str, entry: Entry) -> bool:
        """Whether the test of this entry, in the file at `path`, is gone or filed elsewhere."""
        if entry.get("kind") == "import":
            return self._source(subject_of(nodeid)) is None
        test = self._checkout.portable(subject_of(nodeid) if "kind" in entry else nodeid)
        if test not in self._measured:
            return self._is_gone(test)
        files = [BaselineFile.of(*self._measured[test], Path(path).stem)]
        files.append(self._checkout.portable_file(files[0]))
        if entry.get("kind") == "unmarked":  # by --gpumem-all it is measured in some runs only
            files.append(BaselineFile.of(test, None, None, files[0].gpu))
        # Some file systems keep a folder's first spelling.
        folders = {Path(file.path.lower()).parent for file in files}
        return Path(path.lower()).parent not in folders

    def has_left_its_module(self, nodeid: str) -> bool:
        """For a module that was not collected: whether its text no longer names the test."""
        module, _, name = nodeid.partition("::")
        if module in self._collected or not module.endswith(".py"):
            return False
        source, outermost = self._source(module), re.split(r"::|\[", name)[0]
        word = rb"\b%s\b" % re.escape(outermost.encode("ascii", "replace"))
        readable = source is not None and outermost.isascii() and outermost.isidentifier()
        return readable and not (
            re.search(word, source or b"") or _MAKES_NAMES.search(source or b"")
        )

    def _is_gone(self, nodeid: str) -> bool:
        module = module_of(nodeid)
        classes = nodeid.removeprefix(module).partition("[")[0].split("::")[1:-1]
        holders = ["::".join([module, *classes[:n]]) for n in range(len(classes), -1, -1)]
        for node in (nodeid, *holders):
            if node != nodeid and node in self._collected:
                return True
            if node in self._nodeids:  # and was skipped, broken or not looked into
                return False
        # A file that exists and was not collected is left out of this run, not gone.
        return self._source(module) is None

    def _read(self, module: str) -> bytes | None:
        try:
            return (self._root / module).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError):
            return b"import *"  # it is there, and may hold any test
