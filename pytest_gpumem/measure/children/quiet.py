"""Finding a moment at which a live program can be settled without its noticing."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from pytest_gpumem.measure.children import procfs
from pytest_gpumem.measure.clock import cpu_of_other_threads, now, sleep

_WAIT_WHILE_ALLOCATING = 0.5
# A rank that spins with sched_yield, as vLLM's do, gets next to no time on a busy machine.
_LONGEST_WAIT = 2.5
_LOOKS = 3
_STIR_SECONDS = 0.0001
_SPIN_SECONDS = 0.05


def wait_until_quiet(
    activity: Callable[[], object], may_be_inside_cublas: Callable[[], bool]
) -> bool:
    """Wait for the other threads to leave the GPU alone; False if they do not.

    A server answers before its handler has dropped its tensors, and a cuBLAS workspace must not be
    freed in the middle of a call. So all threads must sleep, or spin with no change in `activity`.
    """
    began = now()
    seen, since, sleeping = activity(), cpu_of_other_threads(), 0
    while now() - began < _LONGEST_WAIT:
        before = cpu_of_other_threads()
        sleep(0.001)
        # A thread that waits for our GIL looks asleep, and one that waits for a core uses no time.
        ran = cpu_of_other_threads() - before > _STIR_SECONDS
        sleeping = 0 if ran or _another_thread_runs() else sleeping + 1
        if (latest := activity()) != seen:
            if now() - began > _WAIT_WHILE_ALLOCATING:
                return False
            seen, since, sleeping = latest, cpu_of_other_threads(), 0
        elif sleeping >= _LOOKS:
            return True
        elif cpu_of_other_threads() - since > _SPIN_SECONDS:
            if not may_be_inside_cublas():  # whose first call spins for longer, loading kernels
                return True
            since = cpu_of_other_threads()
    return False


def _another_thread_runs() -> bool:
    others = set(procfs.threads(os.getpid())) - {threading.get_native_id()}
    return any(procfs.status(f"self/task/{thread}").state in ("R", "D") for thread in others)
