"""Work on one card, through `torch._C`, since tests mock the public names.

Nothing here initialises CUDA or opens a context.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from pytest_gpumem.measure import cuda_start

_calls: Any = torch._C


def has_context(device: int) -> bool | None:
    """Whether this process has opened a context on `device`; None if torch cannot say."""
    ask = getattr(_calls, "_cuda_hasPrimaryContext", None)
    return ask(device) if ask else None


def count() -> int:
    return int(_calls._cuda_getDeviceCount()) if cuda_start.has_started() else 0


def in_use() -> list[int]:
    """Those on which this process has opened a context, or may have."""
    return [device for device in range(count()) if has_context(device) is not False]


def with_context() -> list[int]:
    """Those that surely have one. Synchronising any other would open one."""
    return [
        d for d in range(count()) if (has := has_context(d)) or (has is None and reserved_on(d))
    ]


def reserved_on(device: int) -> int:
    try:
        return int(_calls._cuda_memoryStats(device)["reserved_bytes"]["all"]["current"])
    except (RuntimeError, AttributeError, KeyError):  # the allocator is a program's own, say
        return 0


@contextlib.contextmanager
def current(device: int) -> Iterator[None]:
    """With `device` current, work opens no context on another."""
    previous = _calls._cuda_exchangeDevice(device)
    try:
        yield
    finally:
        _calls._cuda_maybeExchangeDevice(previous)


def synchronize(device: int) -> str | None:
    """Wait for the card, unless a graph is being captured. Return CUDA's error, if any."""
    try:
        with current(device):
            if not _calls._cuda_isCurrentStreamCapturing():
                _calls._cuda_synchronize()
    except AttributeError:  # each test then meets a sticky error for itself
        return None
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def empty_cache(device: int) -> None:
    """Return cached memory and finish the frees that wait on a stream."""
    with current(device):
        if not _calls._cuda_isCurrentStreamCapturing():
            _calls._cuda_synchronize()
            _calls._cuda_emptyCache()
