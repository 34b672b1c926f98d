"""The Python side of standin/listeners.c."""

from __future__ import annotations

import atexit
import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_void_p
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


_TYPES = {
    "note": ctypes.CFUNCTYPE(None, c_char_p),
    "before_send": ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t),
    "before_receive": ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int),
    "absent_ranks": ctypes.CFUNCTYPE(None),
    "captured": ctypes.CFUNCTYPE(c_int, c_void_p),
    "before_work": ctypes.CFUNCTYPE(None),
    "before_batch": ctypes.CFUNCTYPE(None),
}
_slots = (c_void_p * len(_TYPES)).in_dll(native.library(), "gpumem_listeners")
_alive: dict[Callable[..., Any], object] = {}  # another thread may be inside one that was cleared

# A library's destructor may call once the interpreter has gone.
atexit.register(ctypes.memset, _slots, 0, ctypes.sizeof(_slots))


def listen(name: str, function: Callable[..., Any] | None) -> None:
    """Have the stand-in call `function`, or with None stop it."""
    if function and function not in _alive:
        _alive[function] = _TYPES[name](aliases.hide_from_dynamo(function))
    pointer: Any = _alive[function] if function else None
    _slots[list(_TYPES).index(name)] = ctypes.cast(pointer, c_void_p).value
