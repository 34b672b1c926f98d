"""torch's NCCL process groups, set up so that their figures are the same on every run.

torch has two NCCL backends. The first makes its communicator at the first collective, unless it is
given a `device_id`. The second, the default from 2.15, makes it in its constructor, and splits
every later group from that one. Only torch's Python calls know a group's timeout and members, so
the stand-in for NCCL is told them here.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pytest_gpumem.simulator import native, receives
from pytest_gpumem.startup import patches

_NO_WATCHDOG = "TORCH_NCCL_BLOCKING_WAIT"
_BACKENDS = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")


def install() -> None:
    c10d = getattr(sys.modules["torch"]._C, "_distributed_c10d", None)
    # A set, since from 2.16 the first two names are one class.
    for backend in {getattr(c10d, name) for name in _BACKENDS if hasattr(c10d, name)}:
        patches.SIMULATED_CUDA.wrap(backend, "__init__", _create)
        patches.SIMULATED_CUDA.wrap(backend, "eager_connect_single_device", _connect)
        patches.SIMULATED_CUDA.wrap(backend, "split", _split_backend)
    group = getattr(c10d, "ProcessGroup", None)
    patches.SIMULATED_CUDA.wrap(group, "split_group", _split_group)
    receives.install(group)


def _create(create: Callable[..., None], backend: Any, *args: Any, **kwargs: Any) -> None:
    # The watchdog would enforce the timeout, which NCCL itself is never told. It is needed before
    # the constructor runs, since that may already wait for the other ranks.
    for options in (*args, *kwargs.values()):
        if hasattr(options, "_timeout") and not options.global_ranks_in_group:
            native.library().gpumem_nccl_set_timeout(options._timeout.total_seconds())
    with _no_watchdog():
        create(backend, *args, **kwargs)


def _connect(connect: Callable[..., None], backend: Any, *args: Any, **kwargs: Any) -> None:
    """`new_group` under the first backend, which splits only once the new group exists."""
    with _splitting_into(backend.size()):
        connect(backend, *args, **kwargs)


def _split_backend(
    split: Callable[..., Any], parent: Any, store: Any, ranks: Sequence[int], *args: Any, **kw: Any
) -> Any:
    """`new_group` under the second backend."""
    with _no_watchdog(), _splitting_into(len(ranks)):
        return split(parent, store, ranks, *args, **kw)


def _split_group(
    split: Callable[..., Any], parent: Any, ranks: Sequence[int], *args: Any, **kwargs: Any
) -> Any:
    """`split_group` and device meshes. C++ makes the new backend, so `_create` is not called."""
    with _no_watchdog(), _splitting_into(len(ranks)):
        return split(parent, ranks, *args, **kwargs)


@contextmanager
def _no_watchdog() -> Iterator[None]:
    """torch's watchdog thread lets go of a collective's tensors when it next wakes, which would
    move a peak from run to run. A backend reads this variable as it is made."""
    if _NO_WATCHDOG not in os.environ:
        patches.NCCL_WATCHDOG.set_variable(_NO_WATCHDOG, "1")
    try:
        yield
    finally:
        patches.NCCL_WATCHDOG.undo()


@contextmanager
def _splitting_into(size: int) -> Iterator[None]:
    """NCCL learns a split's size by asking every rank, which one that plays alone cannot do."""
    expect = native.library().gpumem_nccl_expect_split
    before = expect(size)
    try:
        yield
    finally:
        expect(before)
