"""Whose code a stack frame is."""

from __future__ import annotations

import functools
import os
import re
import sysconfig
from pathlib import Path
from typing import Any, Final

Frame = dict[str, Any]  # filename, line and name, as torch gives them

USER: Final = "(user)"
COMPILED: Final = "compiled code"

_OUR_FOLDER = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
# Inductor names a file by its hash, in a cache that each process may keep somewhere else.
_GENERATED = re.compile(r"/[a-z2-7]{2}/c[a-z2-7]{51}\.py$")


@functools.cache
def owner_of(filename: str) -> str | None:
    """USER, COMPILED, a library's name, or None for plumbing that never explains an allocation."""
    if filename.startswith((_OUR_FOLDER, "<")):
        return None
    if _GENERATED.search(filename):
        return COMPILED
    if inside := _inside_package_folder(filename):
        return None if inside[0] in ("_pytest", "pluggy") else inside[0].removesuffix(".py")
    return None if filename.startswith(_STANDARD_LIBRARY) else USER


@functools.cache
def short_path(filename: str, root: Path) -> str:
    if inside := _inside_package_folder(filename):
        return "/".join(inside)
    path = Path(filename)
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else filename


def is_of_autograd_thread(frames: list[Frame]) -> bool:
    """Those threads start in C++, so that their stacks lack the bottom that Python's have."""
    return not frames or frames[-1]["name"] not in ("_bootstrap", "<module>", "_run_module_as_main")


def _inside_package_folder(filename: str) -> tuple[str, ...]:
    parts = Path(filename).parts
    after = [index + 1 for index, part in enumerate(parts) if part in _PACKAGE_FOLDERS]
    return parts[after[-1] :] if after else ()
