"""Questions about this process's CUDA state. None imports torch or initialises CUDA."""

from __future__ import annotations

import contextlib
import gc
import importlib
from typing import Any

from pytest_gpumem import startup
from pytest_gpumem.hooks.leftovers import drop_last_traceback

# CUDA is broken, its allocator is a program's own, or this torch lacks a private call.
_NO_ANSWER = (RuntimeError, AttributeError)

_torch: Any = None
_allocator: Any = None


def await_torch() -> None:
    """Until torch is imported there is nothing to tell, and after that a test may mock it."""

    def bind() -> None:
        global _torch, _allocator
        _torch = importlib.import_module("torch")
        _allocator = importlib.import_module("pytest_gpumem.measure.allocator")

    startup.when_imported("torch", bind)


def sticky_error() -> str | None:
    """The error that has broken CUDA for the rest of this process's life, if any."""
    for device in _devices_in_use():
        # Errors surface late, so synchronise. One that is not sticky is raised only once.
        if _synchronize(device) and (error := _synchronize(device)):
            return error
    return None


def empty_cache() -> None:
    for device in filter(_reserved_on, _devices_in_use()):
        with contextlib.suppress(*_NO_ANSWER):
            _allocator.shared().empty_cache(device)


def release() -> None:
    """Give the driver all that is unused: the cache, garbage, and a failed test's frames."""
    empty_cache()
    if reserved():
        drop_last_traceback()
        gc.collect()
        empty_cache()


def reserved() -> int:
    return sum(map(_reserved_on, _devices_in_use()))


def _devices_in_use() -> list[int]:
    if _allocator is None:
        return []
    # Where torch cannot say which have a context, synchronising would open one on each.
    return [d for d in _allocator.devices_in_use() if _allocator.has_context(d) or _reserved_on(d)]


def _reserved_on(device: int) -> int:
    try:
        return int(
            _torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"]
        )
    except (*_NO_ANSWER, KeyError):
        return 0


def _synchronize(device: int) -> str | None:
    """Through torch._C, since tests patch the public names."""
    calls = _torch._C
    try:
        previous = calls._cuda_exchangeDevice(device)
        try:
            if not calls._cuda_isCurrentStreamCapturing():
                calls._cuda_synchronize()
        finally:
            calls._cuda_maybeExchangeDevice(previous)
    except AttributeError:  # each test then meets a sticky error for itself
        return None
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None
