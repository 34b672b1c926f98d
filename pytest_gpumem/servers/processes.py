"""Seeing an engine's processes out. An engine waits only for those that it started itself."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator
from typing import Any

_GRACE_SECONDS = 10


def children() -> set[int]:
    """vLLM starts all its own through multiprocessing, whose shared helpers are not listed."""
    return {child.pid for child in multiprocessing.active_children() if child.pid}


@contextlib.contextmanager
def ending(roots: set[int]) -> Iterator[None]:
    """The block asks `roots` to end. After it, they and their descendants have."""
    tree = _tree(roots)
    try:
        yield
    finally:
        _kill(_survivors(tree))


def kill(roots: set[int]) -> None:
    _kill(_tree(roots))


def end_session(leader: int) -> None:
    """Ask the leader of a session to end, and see to it that the whole session does."""
    members = _session(leader)
    for process in (each for each in members if each.pid == leader and _is_alive(each)):
        process.terminate()
        _survivors(members)
    _kill(_session(leader))


def _session(leader: int) -> list[Any]:
    """Unlike a tree, it still has the orphans of a process that died."""
    import psutil

    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            members += [process] * (os.getsid(process.pid) == leader)
    return members


def _tree(roots: set[int]) -> list[Any]:
    import psutil

    tree = []
    for pid in roots & children():
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(pid)
            tree += [root, *root.children(recursive=True)]
    return tree


def _kill(processes: list[Any]) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    _survivors(processes)
    children()  # which reaps those that have ended


def _survivors(processes: list[Any]) -> list[Any]:
    # psutil.wait_procs would take exit statuses from multiprocessing, and wait for orphans that a
    # container's first process never reaps.
    deadline = time.monotonic() + _GRACE_SECONDS
    while (alive := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return alive


def _is_alive(process: Any) -> bool:
    import psutil

    try:
        # A process whose first thread has ended reads as a zombie, and holds its memory until
        # the last one has.
        ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not ended
    except psutil.NoSuchProcess:
        return False
