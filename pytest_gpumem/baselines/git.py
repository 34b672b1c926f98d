"""The versions of a conflicted file that git keeps in its index."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from pytest_gpumem.baselines.store import BaselineError

BASE, OURS, THEIRS = 1, 2, 3
"""git's numbers for the versions. A rebase swaps the last two, which a merge does not mind."""


class Repository:
    def __init__(self, inside: Path) -> None:
        """Raises a BaselineError if git does not take the folder `inside` for part of one."""
        self.top = inside
        self.top = Path(os.fsdecode(self._git("rev-parse", "--show-toplevel").rstrip(b"\r\n")))
        self.unmerged: dict[Path, dict[int, str]] = {}
        """For each conflicted file, the object of each version that it has."""
        for line in os.fsdecode(self._git("ls-files", "--unmerged", "-z")).split("\0")[:-1]:
            facts, _, path = line.partition("\t")
            _, blob, stage = facts.split()
            self.unmerged.setdefault(self.top / path, {})[int(stage)] = blob

    def versions(self, file: Path) -> dict[int, bytes]:
        # With the filters, such as Git LFS's, that a checkout would apply.
        path = f"--path={file.relative_to(self.top).as_posix()}"
        blobs = self.unmerged[file].items()
        return {stage: self._git("cat-file", "--filters", path, blob) for stage, blob in blobs}

    def stage(self, file: Path) -> None:
        """Tell git that `file` is resolved, as it now is or by its absence."""
        self._git("update-index", "--add", "--remove", "--", str(file.relative_to(self.top)))

    def _git(self, *words: str) -> bytes:
        try:
            done = subprocess.run(["git", *words], cwd=self.top, capture_output=True)
        except OSError as error:
            raise BaselineError(f"git cannot be run: {error.strerror}") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise BaselineError(f"git {words[0]} says: {said}")
        return done.stdout
