"""Running git."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from pytest_gpumem.baselines.store import BaselineError


def git(folder: Path, *words: str) -> bytes:
    """Its output. Raises a BaselineError with the first line of git's own complaint."""
    try:
        done = subprocess.run(["git", *words], cwd=folder, capture_output=True)
    except OSError as error:
        raise BaselineError(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise BaselineError(f"git {words[0]} says: {said}")
    return done.stdout


def top_of(folder: Path) -> Path:
    return Path(os.fsdecode(git(folder, "rev-parse", "--show-toplevel")).rstrip("\r\n"))


def commit_of(folder: Path, revision: str = "HEAD") -> str | None:
    """None if there is no such commit, no repository or no git."""
    try:
        found = git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except BaselineError:
        return None
    return found.decode().strip()
