"""Receives that return at once, and get their message when the program waits for it.

Waiting for torch's `Work` only orders one stream after another, and simulated kernels run as they
are launched. So the wait for the message is added here, where its error can be raised too.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_gpumem.simulator import native
from pytest_gpumem.startup import patches

_IN_PROGRESS = 7  # NCCL's status


@dataclass
class _Posted:
    ticket: int
    group: object
    work: object
    tensors: list[object]
    """Kept alive, since torch takes the receive for finished and may let go of them."""


class _Thread(threading.local):
    coalesced: list[object] | None = None


_posted: dict[int, _Posted] = {}  # by the id of the work
_thread = _Thread()


def install(group_class: type | None) -> None:
    patches.SIMULATED_CUDA.wrap(group_class, "recv", _receive)
    patches.SIMULATED_CUDA.wrap(group_class, "_start_coalescing", _start_batch)
    patches.SIMULATED_CUDA.wrap(group_class, "_end_coalescing", _end_batch)


@patches.SIMULATED_CUDA.once
def _follow_waits() -> None:
    calls = sys.modules["torch"]._C
    c10d, wrap = calls._distributed_c10d, patches.SIMULATED_CUDA.wrap
    for name in ("block_current_stream", "get_future", "result", "synchronize", "wait"):
        wrap(c10d.Work, name, _after_its_message)
    wrap(c10d.Work, "is_completed", _is_completed)
    for name in ("_accelerator_synchronizeDevice", "_cuda_synchronize"):
        wrap(calls, name, _after_every_message)
    for name in ("abort", "shutdown"):
        wrap(c10d.ProcessGroup, name, _cancel)


def _receive(receive: Callable[..., Any], group: Any, tensors: Any, *args: Any, **kw: Any) -> Any:
    if _thread.coalesced is not None:
        _thread.coalesced.append(tensors)
        return receive(group, tensors, *args, **kw)
    return _post(lambda: receive(group, tensors, *args, **kw), group, [tensors])


def _start_batch(start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    start(*args, **kwargs)
    _thread.coalesced = []


def _end_batch(end: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    tensors, _thread.coalesced = _thread.coalesced, None
    if not tensors:
        return end(group, *args, **kwargs)
    return _post(lambda: end(group, *args, **kwargs), group, tensors)


def _post(call: Callable[[], Any], group: object, tensors: list[object]) -> Any:
    library = native.library()
    library.gpumem_nccl_put_off(ticket := library.gpumem_nccl_new_ticket())
    try:
        work = call()
    except BaseException:
        library.gpumem_nccl_cancel(ticket)
        raise
    finally:
        library.gpumem_nccl_put_off(0)
    _posted[id(work)] = _Posted(ticket, group, work, tensors)
    if not _finish(work, waits=work is None):
        _follow_waits()
    return work


def _finish(work: object, *, waits: bool) -> bool:
    """Whether the messages of `work` have arrived."""
    if (posted := _posted.get(id(work))) is None:
        return True
    status = None
    try:
        status = native.library().gpumem_nccl_finish(posted.ticket, waits)
    finally:  # Ctrl-C ends the receive too
        if status != _IN_PROGRESS:
            _posted.pop(id(work), None)
    if status == _IN_PROGRESS:
        return False
    if status:
        problem = native.library().ncclGetLastError(None).decode()
        raise sys.modules["torch"].distributed.DistBackendError(f"NCCL error: {problem}")
    return True


def _after_its_message(method: Callable[..., Any], work: object, *args: Any, **kwargs: Any) -> Any:
    _finish(work, waits=True)
    return method(work, *args, **kwargs)


def _is_completed(method: Callable[[object], bool], work: object) -> bool:
    return _finish(work, waits=False) and method(work)


def _after_every_message(synchronize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    for posted in list(_posted.values()):
        _finish(posted.work, waits=True)
    synchronize(*args, **kwargs)


def _cancel(end: Callable[..., None], group: object, *args: Any, **kwargs: Any) -> None:
    for key, posted in list(_posted.items()):
        if posted.group is group:
            native.library().gpumem_nccl_cancel(_posted.pop(key).ticket)
    end(group, *args, **kwargs)
