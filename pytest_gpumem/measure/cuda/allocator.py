"""torch's caching allocator: its counters.

Nothing here initialises CUDA or opens a context.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from pytest_gpumem.measure.cuda import devices
from pytest_gpumem.measure.ledger.events import Counts
from pytest_gpumem.startup import patches

Stats = dict[str, Any]

DISABLED = "caching_allocator_enable(False) bypasses torch's counters"

_backend = torch.cuda.get_allocator_backend  # bound now, since tests mock it
_IS_ENABLED = "_cuda_cudaCachingAllocator_is_enabled"
_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_ESSENTIAL_CALLS = ("_cuda_memoryStats", "_cuda_resetPeakMemoryStats")


class Reading(NamedTuple):
    """One device's counters. The peaks run from the previous reading."""

    requested: int = 0
    requested_peak: int = 0
    reserved: int = 0
    reserved_peak: int = 0
    frees_pending: bool = False
    allocations: int = 0
    """These three count from the start of the process."""
    frees: int = 0
    failed_allocations: int = 0
    pending: int = 0
    """Freed bytes that wait for a stream. torch counts them, and they are not in `requested`."""

    def rise_since(self, earlier: Reading) -> int:
        highest = max(self.requested_peak - earlier.pending, self.requested)
        return max(highest - earlier.requested, 0)

    @property
    def counts(self) -> Counts:
        return Counts(self.allocations, self.frees)

    @property
    def events(self) -> int:
        return self.allocations + self.frees + self.failed_allocations

    def covering(self, earlier: Reading | None) -> Reading:
        """A copy whose peaks are at least `earlier`'s, since the counters were reset in between."""
        if earlier is None:
            return self
        return self._replace(
            requested_peak=max(self.requested_peak, earlier.requested_peak),
            reserved_peak=max(self.reserved_peak, earlier.reserved_peak),
        )


UNUSED = Reading()


class PeakWatcher:
    """One user of the peak counters, with the peaks that others' resets have hidden from it."""

    def __init__(self) -> None:
        self.missed: dict[int, Reading] = {}
        self.bypassed = False
        """The program has switched the allocator off, if only for a moment."""


def blind_spot() -> str | None:
    """Why torch's counters say nothing in this process, if so."""
    for name in _ESSENTIAL_CALLS:
        if not hasattr(torch._C, name):
            return f"torch {torch.__version__} has no torch._C.{name}"
    if (backend := _backend()) != "native":
        return f"torch's {backend} allocator does not count requested bytes; use backend:native"
    # torch reads the variable once, when first asked. So we do not ask before the program has,
    # and a test that sets it later does so only for its children.
    is_enabled = devices.has_started() and getattr(torch._C, _IS_ENABLED, None)
    if is_enabled and is_enabled():
        return None
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        return "PYTORCH_NO_CUDA_MEMORY_CACHING bypasses torch's counters; unset it"
    return DISABLED if is_enabled else None


def settings() -> str:
    """What the allocator was last told, at run time or else through the environment."""
    ask = getattr(torch._C, "_accelerator_getAllocatorSettings", str)
    return str(ask() or next(filter(None, map(os.environ.get, _SETTINGS)), ""))


def free_what_was_lent() -> None:
    """A tensor that was sent to another process outlives both holders, until torch looks again."""
    if collect := getattr(torch._C, "_cuda_ipc_collect", None):
        collect()


@patches.MEASURING.once
def instance() -> Allocator:
    return Allocator()


class Allocator:
    """Uses torch's one set of peak counters beside the code under test, unseen by it.

    Our resets hide peaks from that code, so they are added back to what it reads.
    Its resets hide peaks from us, so they are noted first.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stats: Callable[[int], Stats] = torch._C._cuda_memoryStats
        self._reset: Callable[[int], None] = torch._C._cuda_resetPeakMemoryStats
        self._hidden_from_program: dict[int, Stats] = {}
        self._hidden_from_us: dict[int, Reading] = {}  # the counts that the program has reset
        self._watchers: weakref.WeakSet[PeakWatcher] = weakref.WeakSet()
        self.before_counts_reset: Callable[[], None] = lambda: None
        self.emptied: dict[int, Reading] = {}
        """The counters just after the program last emptied the cache."""
        self.may_call_python = False
        """A pluggable allocator, as in vLLM's sleep mode, may wait for the GIL while torch
        holds its lock. A thread that held the GIL and read the counters would then deadlock."""
        patches.MEASURING.wrap(torch._C, "_cuda_customAllocator", self._program_plugs_in)
        # Patched in torch._C, since the public names may already have been imported elsewhere.
        for name in ("_cuda_memoryStats", "_accelerator_getDeviceStats"):
            patches.MEASURING.wrap(torch._C, name, self._program_reads)
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            patches.MEASURING.wrap(torch._C, name, self._program_resets)
        for name in ("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats"):
            patches.MEASURING.wrap(torch._C, name, self._program_resets_counts)
        patches.MEASURING.wrap(torch._C, "_cuda_cudaCachingAllocator_enable", self._program_enables)
        for name in ("_cuda_emptyCache", "_accelerator_emptyCache"):
            patches.MEASURING.wrap(torch._C, name, self._program_empties)

    def new_watcher(self) -> PeakWatcher:
        with self._lock:
            self._watchers.add(watcher := PeakWatcher())
        return watcher

    def look(self, device: int, watcher: PeakWatcher) -> Reading:
        """Read `device`'s counters, and change nothing."""
        with self._lock:
            return self._reading(device, self._stats(device)).covering(watcher.missed.get(device))

    def take(self, device: int, watcher: PeakWatcher) -> Reading:
        """Read `device`'s counters and restart its peaks."""
        with self._lock:
            stats = self._stats(device)
            now = self._reading(device, stats)
            if (now.requested_peak, now.reserved_peak) != (now.requested, now.reserved):
                self._reset(device)
                hidden = self._hidden_from_program
                hidden[device] = _raise_peaks(stats, hidden.get(device))
                self._tell_watchers(device, now)
            return now.covering(watcher.missed.pop(device, None))

    @contextlib.contextmanager
    def out_of_peaks(self, device: int) -> Iterator[None]:
        """Around the plugin's own allocations, which must raise nobody's peak."""
        with self._lock:
            hidden, stats = self._hidden_from_program, self._stats(device)
            self._tell_watchers(device, self._reading(device, stats))
            hidden[device] = _raise_peaks(stats, hidden.get(device))
        before, _ = self.counts(device)
        try:
            yield
        finally:
            self._reset(device)
            if (then := self.emptied.get(device)) and then.allocations == before:
                self.emptied[device] = then._replace(allocations=self.counts(device)[0])

    def counts(self, device: int) -> Counts:
        return self._reading(device, self._stats(device)).counts

    def frees_without_python(self, device: int) -> Iterator[int]:
        """torch's own count of frees at each `next`, read with no line of Python."""
        found: Iterator[Any] = map(inspect.unwrap(self._stats), repeat(device))
        for key in ("allocation", "all", "freed"):
            found = map(itemgetter(key), found)
        return found

    def frees_hidden_by_resets(self, device: int) -> int:
        return self._hidden_from_us.get(device, UNUSED).frees

    def _reading(self, device: int, stats: Stats) -> Reading:
        requested, reserved = stats["requested_bytes"]["all"], stats["reserved_bytes"]["all"]
        active, allocated = stats["active_bytes"]["all"], stats["allocated_bytes"]["all"]
        count, hidden = stats["allocation"]["all"], self._hidden_from_us.get(device, UNUSED)
        failed_allocations = stats["num_ooms"] + stats.get("num_oom_rejections", 0)
        return Reading(
            requested["current"],
            requested["peak"],
            reserved["current"],
            reserved["peak"],
            frees_pending=active["current"] > allocated["current"],
            allocations=hidden.allocations + count["allocated"],
            frees=hidden.frees + count["freed"],
            failed_allocations=hidden.failed_allocations + failed_allocations,
        )

    def _tell_watchers(self, device: int, reading: Reading) -> None:
        for watcher in self._watchers:
            watcher.missed[device] = reading.covering(watcher.missed.get(device))

    def _program_reads(self, read: Callable[[int], Stats], device: int) -> Stats:
        with self._lock:
            return _raise_peaks(read(device), self._hidden_from_program.get(device))

    def _program_resets(self, reset: Callable[[int], None], device: int) -> None:
        with self._lock:
            # Note the peaks before they are lost. If there are none, let torch raise its own error.
            if devices.has_started() and not blind_spot():
                self._tell_watchers(device, self._reading(device, self._stats(device)))
            reset(device)
            self._hidden_from_program.pop(device, None)

    def _program_resets_counts(self, reset: Callable[[int], None], device: int) -> None:
        with self._lock:
            if devices.has_started() and not blind_spot():
                self.before_counts_reset()
                self._hidden_from_us[device] = self._reading(device, self._stats(device))
            reset(device)

    def _program_enables(self, enable: Callable[[bool], None], value: bool) -> None:
        enable(value)
        for watcher in self._watchers:
            watcher.bypassed |= not value

    def _program_plugs_in(self, make: Callable[..., object], *args: Any) -> object:
        self.may_call_python = True
        return make(*args)

    def _program_empties(self, empty: Callable[[], None]) -> None:
        empty()
        if not blind_spot():
            self.emptied = {d: self._reading(d, self._stats(d)) for d in devices.in_use()}


def _raise_peaks(stats: Stats, earlier: Stats | None) -> Stats:
    """Lift every peak in `stats` to at least its counterpart in `earlier`."""
    if earlier:
        for key, value in stats.items():
            if type(value) is dict and (before := earlier.get(key)):
                if "peak" not in value:
                    _raise_peaks(value, before)
                elif before["peak"] > value["peak"]:
                    value["peak"] = before["peak"]
    return stats
