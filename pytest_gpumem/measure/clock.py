"""Clocks that tests cannot mock or freeze.

They are bound now, and kept in a class, where tools such as freezegun do not look for them.
"""

import time


class _Real:
    monotonic, time_ns, sleep = time.monotonic, time.time_ns, time.sleep
    thread_time, process_time = time.thread_time, time.process_time


def now() -> float:
    """Seconds, on a clock that all processes share."""
    return _Real.monotonic()


def wall_microseconds() -> int:
    """The clock of the allocator's history."""
    return _Real.time_ns() // 1000


def cpu_of_other_threads() -> float:
    return _Real.process_time() - _Real.thread_time()


def sleep(seconds: float) -> None:
    _Real.sleep(seconds)
