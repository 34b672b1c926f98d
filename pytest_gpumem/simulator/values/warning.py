"""Say at once that the program has read a skipped value, since it may now loop for ever.

This writes to stderr. A Python warning would not be seen until the test had ended, and would
fail it under `-W error`.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from . import places

_MESSAGE = (
    "\npytest-gpumem: {place} read a value that the simulated GPU did not compute. If the program "
    "now hangs, it may be waiting for that value to change: bound the loop, or raise the value "
    "limit if the work was too large.\n"
)

_descriptor = 2
_places: set[str] = set()
_last_test: str | None = None


def keep_stderr() -> Callable[[], None]:
    """Write to what stderr is now, even once pytest captures it, until the result is called."""
    global _descriptor
    before, kept = _descriptor, os.dup(2)
    _descriptor = kept

    def release() -> None:
        global _descriptor
        _descriptor = before
        os.close(kept)

    return release


def warn_of_read() -> None:
    """There is one warning for each test at most, and one for each line of the program."""
    global _last_test
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    if test != _last_test and (place := places.caller_of_torch()) not in _places:
        _places.add(place)
        _last_test = test
        with contextlib.suppress(OSError):
            os.write(_descriptor, os.fsencode(_MESSAGE.format(place=place)))
