"""Finding a moment at which a live program can be settled without its noticing."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from pytest_gpumem.measure.children import procfs
from pytest_gpumem.measure.children.clock import now

_LONGEST_WAIT = 0.5
_LOOKS = 3
_STIR_SECONDS = 0.0001
_SPIN_SECONDS = 0.05


def wait_until_quiet(activity: Callable[[], object]) -> bool:
    """Wait for the other threads to leave the GPU alone; False if they do not.

    A server answers before its handler has dropped its tensors, and a cuBLAS workspace must not be
    freed in the middle of a call. So all threads must sleep, or spin with no change in `activity`.
    """
    deadline = now() + _LONGEST_WAIT
    seen, since, sleeping = activity(), _cpu_of_others(), 0
    while now() < deadline:
        before = _cpu_of_others()
        time.sleep(0.001)
        # A thread that waits for our GIL looks asleep, and one that waits for a core uses no time.
        ran = _cpu_of_others() - before > _STIR_SECONDS
        sleeping = 0 if ran or _another_thread_runs() else sleeping + 1
        if (latest := activity()) != seen:
            seen, since, sleeping = latest, _cpu_of_others(), 0
        elif sleeping >= _LOOKS or _cpu_of_others() - since > _SPIN_SECONDS:
            return True
    return False


def _another_thread_runs() -> bool:
    others = set(procfs.threads(os.getpid())) - {threading.get_native_id()}
    return any(procfs.status(f"self/task/{thread}").state in ("R", "D") for thread in others)


def _cpu_of_others() -> float:
    return time.process_time() - time.thread_time()
