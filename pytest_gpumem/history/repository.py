"""What `diff` and `log` ask of git. Paths are git's own: relative to the top, with slashes."""

from __future__ import annotations

import functools
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem.baselines.git import commit_of, git, top_of
from pytest_gpumem.baselines.layout import ENOUGH_TO_TELL, file_at, looks_like_baselines
from pytest_gpumem.baselines.store import BaselineError

_USUAL_FOLDER = ":(glob)**/baselines/**/*.json*"
_ANYWHERE = ("*.json", "*.jsonl")
_LFS_POINTER = b"version https://git-lfs."
_DEEPEN = "run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`"


class Commit(NamedTuple):
    id: str
    date: str
    subject: str
    blobs: dict[str, str]
    """The id of each file that it changed. A deleted file's is all zeros."""


class Repository:
    """Close it, since it keeps a process that reads blobs."""

    def __init__(self, here: Path, folder: Path | None = None) -> None:
        """With a `folder`, only the baselines under it are looked at."""
        self.top = top_of(here)
        self._within: list[str] = []
        if folder:
            if not (folder := folder.expanduser().resolve()).is_relative_to(self.top.resolve()):
                raise BaselineError(f"{folder} is outside the git repository {self.top}")
            self._within = [f":(literal){folder.relative_to(self.top.resolve()).as_posix()}"]
        pipe = subprocess.PIPE
        command = ["git", "cat-file", "--batch"]
        self._reader = subprocess.Popen(command, cwd=self.top, stdin=pipe, stdout=pipe)

    def close(self) -> None:
        self._reader.communicate()

    def commit(self, revision: str) -> str:
        if found := commit_of(self.top, revision):
            return found
        advice = f"; this clone is shallow, so {_DEEPEN}" if self._is_shallow() else ""
        raise BaselineError(f"git knows no revision {revision!r}{advice}")

    def merge_base(self) -> tuple[str, str]:
        """The main branch's name, and the commit at which this branch left it."""
        head = self.commit("HEAD")
        listing = ("for-each-ref", "--format=%(refname) %(symref)", "refs/heads", "refs/remotes")
        refs = dict(line.split(" ") for line in self._ask(*listing).splitlines())
        default = refs.get("refs/remotes/origin/HEAD", "").removeprefix("refs/remotes/origin/")
        # A shallow clone takes the one branch that it has for the default.
        for name in ("main", "master", *[default] * (not self._is_shallow())):
            # The local branch or a remote one may be behind, and git picks the nearer base.
            pattern = rf"refs/(heads|remotes/[^/]+)/{re.escape(name)}"
            if tips := [ref for ref in refs if re.fullmatch(pattern, ref)]:
                try:
                    return name, self._ask("merge-base", head, *tips).strip()
                except BaselineError:
                    problem = f"this branch has no commit in common with {name}"
                    break
        else:
            problem = "there is no branch named main or master"
        if self._is_shallow():
            raise BaselineError(f"this clone is shallow, and {problem}; {_DEEPEN}")
        raise BaselineError(f"{problem}; name a revision, as in `pytest-gpumem diff develop`")

    def changed_since(self, commit: str) -> list[str]:
        """The files that may be baselines and may differ in the working tree, even if untracked."""
        paths = "--", *(self._within or _ANYWHERE)
        changed = self._ask("diff-index", "--name-only", "--no-renames", "-z", commit, *paths)
        untracked = self._ask("ls-files", "--others", "--exclude-standard", "-z", *paths)
        return sorted(filter(_may_be_baselines, set((changed + untracked).split("\0"))))

    def commits(self) -> list[Commit]:
        """Those that changed a folder of baselines, oldest first. A merge stands for its branch."""
        head = self.commit("HEAD")
        if self._is_shallow():
            raise BaselineError(f"this clone is shallow, so it lacks the history; {_DEEPEN}")
        folders = [f":(literal){folder or '.'}" for folder in self.folders()]
        output = self._ask(
            *("log", "--first-parent", "--diff-merges=first-parent", "--reverse", "--root", "-z"),
            *("--raw", "--no-abbrev", "--no-renames", "--format=%H %cs %s", "--encoding=UTF-8"),
            *("--no-color", "--no-follow", "--no-show-signature"),  # whatever the user has set
            *(head, "--", *(self._within or [_USUAL_FOLDER, *folders])),
        )
        fields, commits = iter(output.split("\0")[:-1]), []
        for field in fields:
            if not field.lstrip().startswith(":"):
                name, date, subject = field.lstrip().split(" ", 2)
                commits.append(Commit(name, date, subject, {}))
            elif _may_be_baselines(path := next(fields)):
                commits[-1].blobs[path] = field.split()[3]
        return commits

    def folders(self) -> list[str]:
        """Those that have committed baselines in the working tree."""
        found: set[str] = set()
        for path in self._ask("ls-files", "-z", "--", *(self._within or _ANYWHERE)).split("\0"):
            is_new = _may_be_baselines(path) and split(path)[0] not in found
            if is_new and looks_like_baselines(self.on_disk(path, ENOUGH_TO_TELL)):
                found.add(split(path)[0])
        return sorted(found)

    def on_disk(self, path: str, most: int = -1) -> bytes:
        """Empty if there is no such file."""
        try:
            with (self.top / path).open("rb") as file:
                return file.read(most)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return b""
        except OSError as error:
            raise BaselineError(f"{path}: cannot be read: {error.strerror}") from None

    def blob(self, name: str, path: str) -> bytes:
        """`name` is a blob's id, or "COMMIT:PATH". Empty if there is no such file."""
        assert self._reader.stdin
        assert self._reader.stdout
        if "\n" in name or not name.strip("0"):
            return b""
        self._reader.stdin.write(os.fsencode(name) + b"\n")
        self._reader.stdin.flush()
        if not (header := self._reader.stdout.readline().split()):
            raise BaselineError(f"git cannot read {path}; the repository may be damaged")
        if not header[-1].isdigit():
            return b""
        data = self._reader.stdout.read(int(header[-1]) + 1)[:-1]
        # Git LFS may have to download the file, so that is never done for a data set.
        is_pointer = data.startswith(_LFS_POINTER)
        if is_pointer and looks_like_baselines(self.on_disk(path, ENOUGH_TO_TELL)):
            return git(self.top, "cat-file", "--filters", f"--path={path}", header[0].decode())
        return data

    def _is_shallow(self) -> bool:
        return self._ask("rev-parse", "--is-shallow-repository").strip() == "true"

    def _ask(self, *words: str) -> str:
        return git(self.top, *words).decode("utf-8", "surrogateescape")


@functools.cache
def split(path: str) -> tuple[str, str]:
    """The folder of baselines, and the file in it as `file_of` gives it."""
    *folder, owner, quant, gpu = file_at(path).split("/")
    return "/".join(folder), f"{owner}/{quant}/{gpu}"


def _may_be_baselines(path: str) -> bool:
    return path.count("/") >= 2 and file_at(path) != path
