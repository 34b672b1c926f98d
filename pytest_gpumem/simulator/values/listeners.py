"""The Python side of standin/listeners.c."""

from __future__ import annotations

import atexit
import ctypes
from collections.abc import Callable
from ctypes import c_void_p
from enum import IntEnum
from typing import Any

from pytest_gpumem.simulator import native

from . import aliases, unknowns


class Knowledge(IntEnum):
    """How good some memory's values are, as other processes are told."""

    KNOWN = 0
    GUESSED = 1
    UNKNOWN = 2

    @classmethod
    def at(cls, storage: int) -> Knowledge:
        entry = unknowns.entries.get(storage)
        if not isinstance(entry, unknowns.Unknown):
            return cls.KNOWN
        return cls.GUESSED if entry.guessed else cls.UNKNOWN


_NAMES = (
    "note",
    "before_send",
    "before_receive",
    "absent_ranks",
    "captured",
    "before_work",
    "before_batch",
)
_slots = (c_void_p * len(_NAMES)).in_dll(native.library(), "gpumem_listeners")
_alive: list[Callable[..., Any]] = []  # another thread may be inside one that was cleared

# A library's destructor may call once the interpreter has gone.
atexit.register(ctypes.memset, _slots, 0, ctypes.sizeof(_slots))


def listen(name: str, function: Callable[..., Any] | None) -> None:
    """Have the stand-in call `function`, or with None stop it. It returns None or a whole number,
    and is called again if a signal's handler has interrupted it."""
    if function and function not in _alive:
        _alive.append(aliases.hide_from_dynamo(function))
    _slots[_NAMES.index(name)] = id(function) if function else None
