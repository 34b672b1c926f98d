"""The versions that git has of each file of a merge, whether stopped or committed."""

from __future__ import annotations

import contextlib
import functools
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
        self.top = Path(self._text("rev-parse", "--show-toplevel"))
        self.unmerged: dict[Path, dict[int, str]] = {}
        """For each conflicted file, the object of each version that it has."""
        for line in self._text("ls-files", "--unmerged", "-z").split("\0")[:-1]:
            facts, _, path = line.partition("\t")
            _, blob, stage = facts.split()
            self.unmerged.setdefault(self.top / path, {})[int(stage)] = blob
        self.blended: dict[Path, dict[int, str]] = {}
        """The same for those that git merged line by line, and that nobody has touched since."""
        with contextlib.suppress(BaselineError):  # no merge is under way, or git keeps no record
            self.blended = self._blended()

    @functools.cached_property
    def files(self) -> dict[Path, dict[int, str]]:
        return self.blended | self.unmerged

    @functools.cache  # noqa: B019 - each costs a process, and the command soon ends
    def versions(self, file: Path) -> dict[int, bytes]:
        # With the filters, such as Git LFS's, that a checkout would apply.
        path = f"--path={self._path(file)}"
        blobs = self.files[file].items()
        return {stage: self._git("cat-file", "--filters", path, blob) for stage, blob in blobs}

    def stage(self, file: Path) -> None:
        """Tell git that `file` is resolved, as it now is or by its absence."""
        self._git("update-index", "--add", "--remove", "--", str(file.relative_to(self.top)))

    def last_change(self, file: Path, commit: str) -> list[str]:
        """The commit that gave `file` the text that it has in `commit`, and then its parents."""
        path = f":(literal){self._path(file)}"
        found = self._text("rev-list", "-1", commit, "--", path)
        return [found, *self._text("rev-parse", f"{found}^@").split()] if found else []

    def text_in(self, file: Path, commit: str) -> bytes | None:
        if not self._text("ls-tree", commit, "--", self._path(file)):
            return None
        return self._git("cat-file", "--filters", f"{commit}:{self._path(file)}")

    def commit_named(self, name: str) -> str:
        return self._text("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")

    def ancestors(self, one: str, other: str) -> list[str]:
        return self._text("merge-base", "--all", one, other).split()

    def replay(self, file: Path, base: str, ours: str, theirs: str) -> bytes | None:
        """What merging these commits leaves in `file`. None if git is older than 2.38."""
        # It writes only objects that nothing refers to. The stand-in makes `base` the ancestor.
        nobody = "-c", "user.name=gpumem", "-c", "user.email=gpumem@example.invalid"
        try:
            stand_in = self._text(*nobody, "commit-tree", f"{ours}^{{tree}}", "-p", base, "-m", "-")
            merged = self._git("merge-tree", "--write-tree", stand_in, theirs, allowed=1)
            return self.text_in(file, merged.partition(b"\n")[0].decode())
        except BaselineError:
            return None

    def _path(self, file: Path) -> str:
        return file.relative_to(self.top).as_posix()

    def _blended(self) -> dict[Path, dict[int, str]]:
        theirs, bases = self._incoming()
        if len(bases) != 1:
            return {}
        commits = {BASE: bases[0], OURS: "HEAD", THEIRS: theirs}
        on_both_sides = set.intersection(
            *(self._changed("--diff-filter=M", bases[0], side) for side in ("HEAD", theirs))
        )
        # AUTO_MERGE is the tree that git wrote to the disk as it stopped.
        return {
            self.top / path: {stage: f"{commit}:{path}" for stage, commit in commits.items()}
            for path in sorted(on_both_sides - self._changed("AUTO_MERGE"))
            if self.top / path not in self.unmerged
        }

    def _incoming(self) -> tuple[str, list[str]]:
        """The commit that is being merged in, and the ancestors from which its changes count."""
        if self._has("MERGE_HEAD"):
            return "MERGE_HEAD", self.ancestors("HEAD", "MERGE_HEAD")
        picked = "REBASE_HEAD" if self._has("rebase-merge") else "CHERRY_PICK_HEAD"
        return picked, self._text("rev-parse", f"{picked}^@").split()

    def _has(self, name: str) -> bool:
        return (self.top / self._text("rev-parse", "--git-path", name)).exists()

    def _changed(self, *words: str) -> set[str]:
        names = self._text("diff", "--name-only", "--no-renames", "-z", *words, "--", "*.json")
        return set(names.split("\0")[:-1])

    def _text(self, *words: str) -> str:
        return os.fsdecode(self._git(*words).rstrip(b"\r\n"))

    def _git(self, *words: str, allowed: int = 0) -> bytes:
        try:
            done = subprocess.run(["git", *words], cwd=self.top, capture_output=True)
        except OSError as error:
            raise BaselineError(f"git cannot be run: {error.strerror}") from None
        if done.returncode not in (0, allowed):
            said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise BaselineError(f"git {words[0]} says: {said}")
        return done.stdout
