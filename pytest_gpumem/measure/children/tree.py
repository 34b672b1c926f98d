"""This process's descendants, found cheaply enough to look many times a second."""

from __future__ import annotations

import os
import re
from os import waitid
from resource import RUSAGE_CHILDREN, getrusage

from pytest_gpumem.measure.children import addresses, procfs
from pytest_gpumem.measure.clock import now

# The driver starts one for each context. Unlike its open files, a fork does not inherit it.
_CONTEXT_THREAD = "cuda-EvtHandlr\n"
_SECONDS_UNTIL_IDS_MAY_BE_REUSED = 60
_SIMULATED_DRIVER = "/libgpumem.so"
_RUNS_TORCH_FOR_CUDA = re.compile(r" r-xp .*/libc10_cuda\.so")  # a linker maps it too, to read it


class Tree:
    """Reads each process on the machine once, and none while this one has no children."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._pid = os.getpid()
        self._started = procfs.status(self._pid).started
        self._reaped = -1.0
        self._looked = 0.0
        self._is_ours: dict[int, bool] = {}
        self.descendants: dict[int, float] = {}
        """When each was first seen, by process id."""

    def refresh(self) -> None:
        reaped, self._reaped = self._reaped, _reaped()
        # A child that has come and gone may have left a daemon behind.
        if not (self.descendants or reaped != self._reaped or _has_children()):
            return
        if not (pids := procfs.processes()):
            return
        moment = now()
        if moment - self._looked > _SECONDS_UNTIL_IDS_MAY_BE_REUSED:
            self._is_ours = dict.fromkeys(self.descendants, True)
        self._looked = moment
        self._is_ours = {pid: self._is_ours[pid] for pid in pids if pid in self._is_ours}
        self.descendants = {
            pid: self.descendants.get(pid, moment) for pid in pids if self._owns(pid)
        }

    def disowned(self, pid: int) -> bool:
        return self._address in addresses.read(procfs.environ(pid), addresses.DISOWNED_BY)

    def _owns(self, pid: int) -> bool:
        if pid not in self._is_ours:
            self._is_ours[pid] = False
            self._is_ours[pid] = pid != self._pid and self._descends(pid)
        return self._is_ours[pid]

    def _descends(self, pid: int) -> bool:
        _, parent, started = procfs.status(pid)
        if started < self._started:
            return False
        if parent == self._pid or (parent and self._owns(parent)):
            return True
        # An orphan has lost its line of descent, but not its environment.
        return self._address in addresses.read(procfs.environ(pid), addresses.PARENTS)


def has_context(pid: int) -> bool:
    """Whether `pid` has opened a CUDA context, found without NVML."""
    names = (procfs.contents(f"{pid}/task/{thread}/comm") for thread in procfs.threads(pid))
    return _CONTEXT_THREAD in names


def is_simulated(pid: int) -> bool | None:
    """Whether `pid` has simulated GPUs; None if it has no use for any, so far."""
    libraries = procfs.contents(f"{pid}/maps")
    if _SIMULATED_DRIVER in libraries:
        return True
    whole = "[stack]" in libraries  # it may have ended while this was read
    return False if whole and _RUNS_TORCH_FOR_CUDA.search(libraries) else None


def _has_children() -> bool:
    try:
        waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # reaps nothing
    except ChildProcessError:
        return False
    return True


def _reaped() -> float:
    """A number that grows whenever a child is waited for."""
    usage = getrusage(RUSAGE_CHILDREN)
    return usage.ru_minflt + usage.ru_utime + usage.ru_stime  # gVisor counts no page faults
