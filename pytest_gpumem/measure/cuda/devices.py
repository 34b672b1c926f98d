"""Work on one card, through `torch._C`, since tests mock the public names.

Nothing here initialises CUDA or opens a context.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_gpumem.measure import clock

_calls: Any = torch._C
_cuda: Any = torch.cuda
_current_stream, _default_stream = torch.cuda.current_stream, torch.cuda.default_stream
_Stream: Any = torch.cuda.Stream
in_process_group: Callable[[], bool] = getattr(torch.distributed, "is_initialized", bool)

captures: weakref.WeakSet[Any] = weakref.WeakSet()
"""The graphs that any thread is capturing. Waiting for the card would end them all."""
broken: list[str] = []
"""Holds CUDA's error, once one has proved sticky."""
_seen_contexts: set[int] = set()

_STREAMS_PER_PRIORITY = 32
_SECONDS_TO_FALL_IDLE = 0.5


def has_started() -> bool:
    return _cuda._initialized is True and not _cuda._is_in_bad_fork()


def driver_count() -> int:
    """How many cards CUDA itself sees. After this a fork cannot use CUDA."""
    return int(_calls._cuda_getDeviceCount())


def has_context(device: int) -> bool | None:
    """Whether this process has opened a context on `device`; None if torch cannot say."""
    ask = getattr(_calls, "_cuda_hasPrimaryContext", None)
    if ask is None:
        return None
    if ask(device):
        _seen_contexts.add(device)
        return True
    # ROCm's context stays inactive until a kernel runs, though memory has been allocated.
    is_trusted = _seen_contexts and not torch.version.hip
    return False if is_trusted or not ever_reserved_on(device) else None


def count() -> int:
    return driver_count() if has_started() else 0


def in_use() -> list[int]:
    """Those on which this process has opened a context, or may have."""
    return [device for device in range(count()) if has_context(device) is not False]


def with_context() -> list[int]:
    """Those that surely have one. Synchronising any other would open one."""
    return [
        d for d in range(count()) if (has := has_context(d)) or (has is None and reserved_on(d))
    ]


def reserved_on(device: int) -> int:
    return _reserved_bytes(device, "current")


def ever_reserved_on(device: int) -> int:
    return _reserved_bytes(device, "allocated")


def _reserved_bytes(device: int, counter: str) -> int:
    try:
        return int(_calls._cuda_memoryStats(device)["reserved_bytes"]["all"][counter])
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


def uses_nccl() -> bool:
    """In any group. One that was made with no backend named has it for CUDA's tensors."""
    if not in_process_group():
        return False
    groups = list(torch.distributed.distributed_c10d._world.pg_map.values())
    return any("nccl" in backend or backend == "undefined" for backend, _ in groups)


def can_free(device: int) -> bool:
    """Whether memory can be given back to the driver, which first waits for the whole card.

    Under NCCL that may never end: a receive can be waiting for a rank that waits for this one.
    """
    if not uses_nccl():
        return True
    with current(device):
        _wait()
    deadline = clock.now() + _SECONDS_TO_FALL_IDLE
    while not all(stream.query() for stream in _streams(device)):
        if clock.now() > deadline:
            return False
        clock.sleep(0.005)
    return True


@functools.cache
def _streams(device: int) -> list[Any]:
    """torch deals out a fixed pool of streams in turn, to NCCL too. A whole round moves no turn."""
    lowest, highest = _Stream.priority_range()
    priorities = [*range(highest, lowest + 1)] * _STREAMS_PER_PRIORITY
    return [_default_stream(device), *(_Stream(device, priority) for priority in priorities)]


def sticky_error() -> str | None:
    """The error that has broken CUDA for the rest of this process's life, if any."""
    for device in [] if broken else with_context():
        # Errors surface late, so wait for the card. One that is not sticky is raised only once.
        if _synchronize(device) and (error := _synchronize(device)):
            broken.append(error)
            break
    return broken[0] if broken else None


def empty_cache(device: int) -> bool:
    """Return cached memory and finish the frees that wait on a stream. False if it cannot."""
    with current(device):
        # torch empties the caches of all cards at once.
        if _is_capturing() or not all(map(can_free, with_context())):
            return False
        _wait()
        # Past our own wrapper, which notes when the program empties it.
        getattr(_calls._cuda_emptyCache, "__wrapped__", _calls._cuda_emptyCache)()
    return True


def empty_host_cache() -> bool:
    """Unlock cached pinned memory, once the copies that read it are done. False if it cannot."""
    # CUDA waits for the whole card as it unlocks, which a pending receive would hold up for ever.
    if uses_nccl() or any(map(_synchronize, with_context())):
        return False
    try:
        getattr(_calls._host_emptyCache, "__wrapped__", _calls._host_emptyCache)()
    except (AttributeError, RuntimeError):
        return False
    return True


def _synchronize(device: int) -> str | None:
    try:
        with current(device):
            if not _is_capturing():
                _wait()
    except AttributeError:  # each test then meets a sticky error for itself
        return None
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def _is_capturing() -> bool:
    return bool(captures or _calls._cuda_isCurrentStreamCapturing())


def _wait() -> None:
    """A receive that waits for another rank would hold up a wait for the whole card for ever."""
    if in_process_group():
        _current_stream().synchronize()
    else:
        _calls._cuda_synchronize()
