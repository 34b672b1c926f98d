"""The line of the program behind what the value layer is doing."""

from __future__ import annotations

import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import FrameType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FIRST_FOLDER = f"{Path.cwd()}/"


def caller_of_torch() -> str:
    """It may be a library's."""
    return next((f"{file}:{line}" for file, line in _outside_torch()), "torch")


def users_line() -> str:
    """The innermost that belongs to no installed package."""
    for file, line in _outside_torch():
        if not (file.startswith((_STANDARD_LIBRARY, "<")) or "-packages/" in file):
            return f"{file.removeprefix(_FIRST_FOLDER)}:{line}"
    return caller_of_torch()


def _outside_torch() -> list[tuple[str, int]]:
    """Autograd's threads have no program below them, and mostly work for the main thread."""
    # No local may hold this function's own frame: the cycle would keep its callers' tensors.
    main = threading.main_thread().ident or 0
    return _lines_from(sys._getframe()) or _lines_from(sys._current_frames().get(main))


def _lines_from(innermost: FrameType | None) -> list[tuple[str, int]]:
    return [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(innermost)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("pytest_gpumem", "torch")
    ]
