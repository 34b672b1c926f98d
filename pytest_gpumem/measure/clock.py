"""Clocks that tests cannot mock or freeze.

They are bound now, and kept in a class, where tools such as freezegun do not look for them.
"""

import time


class _Real:
    monotonic, sleep = time.monotonic, time.sleep
    thread_time, process_time = time.thread_time, time.process_time


def now() -> float:
    """Seconds, on a clock that all processes share."""
    return _Real.monotonic()


def cpu_of_other_threads() -> float:
    return _Real.process_time() - _Real.thread_time()


def sleep(seconds: float) -> None:
    _Real.sleep(seconds)
