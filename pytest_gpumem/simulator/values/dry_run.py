"""The Python side of dry_run.c."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_gpumem.simulator import native

READ_DEVICE = 1 << 0
USED_CUDNN = 1 << 1
CLOSED_LIBRARIES = {USED_CUDNN: "cuDNN", 1 << 2: "cuFFT", 1 << 3: "cuSOLVER"}
USED_MODELLED_WORKSPACE = 1 << 4

# These run twice per operator and return at once, so they keep the GIL.
_library = ctypes.PyDLL("", handle=native.library()._handle)

enter = _library.gpumem_values_enter
is_entered = _library.gpumem_values_is_entered
leave = _library.gpumem_values_leave
answer = _library.gpumem_values_answer
answer.argtypes = [ctypes.c_int64, ctypes.c_int]
spare_host = _library.gpumem_values_spare_host
raw_copy_listener = ctypes.c_void_p.in_dll(_library, "gpumem_values_raw_copy")
strays = ctypes.c_long.in_dll(_library, "gpumem_values_strays")


@contextmanager
def entered() -> Iterator[None]:
    """Run native code for its allocations alone."""
    nested = enter()
    try:
        yield
    finally:
        if not nested:
            leave()


@contextmanager
def expecting_launches() -> Iterator[None]:
    """The kernels that this thread launches are not strays: the caller sees to their values."""
    _library.gpumem_values_expect_launches(1)
    try:
        yield
    finally:
        _library.gpumem_values_expect_launches(-1)
