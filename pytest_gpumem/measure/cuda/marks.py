"""Notes, by the allocator's counts, when the garbage collector, a compiler or cuBLAS was at work.

What they free and allocate depends on timing and on caches, and not on the test alone.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any

from pytest_gpumem import startup
from pytest_gpumem.measure import clock
from pytest_gpumem.measure.cuda import allocator, cuda_start, devices, pinned
from pytest_gpumem.measure.ledger.events import Counts, Marks
from pytest_gpumem.startup import patches

# What runs only while a compiler's cache is cold: it times kernels on buffers of its own.
_COMPILERS = {
    "torch._inductor.compile_fx": ("compile_fx", "_compile_fx_inner"),
    "torch._inductor.runtime.triton_heuristics": (
        "CachingAutotuner.autotune_to_one_config",
        "CachingAutotuner.coordinate_descent_tuning",
        "CachingAutotuner._combo_sequential_autotune",
    ),
    "triton.runtime.autotuner": ("Autotuner._bench",),
}
_MOST_ENTRIES = 200_000
_LONGEST_COLLECTION = 5.0  # seconds


@patches.MEASURING.once
def instance() -> Watch:
    return Watch()


class Watch:
    def __init__(self) -> None:
        self._allocator = allocator.instance()
        self._allocator.before_counts_reset = self._read_log
        self._found: dict[int, Marks] = {}
        self._log: deque[tuple[Any, ...]] = deque(maxlen=_MOST_ENTRIES)
        self._unfinished: list[int] = []  # the counts at the start of a collection under way
        self._callback: Callable[..., Any] | None = None
        self._watches_collections = False
        self._compilers_at_work = 0
        for module, functions in _COMPILERS.items():
            wrap = partial(self._wrap_compiler, module, functions)
            startup.when_imported(module, wrap, until=patches.MEASURING)

    def on(self, device: int) -> Marks:
        """What has happened there since the last boundary."""
        self._read_log()
        return self._on(device)

    def forget(self) -> None:
        self._read_log()
        self._found = {}

    def watch_collections(self, on: bool) -> None:
        if on == self._watches_collections:
            return
        self._watches_collections = on
        if on and not devices.has_started():
            cuda_start.when_started(self._update_callback, until=patches.MEASURING)
        else:
            self._update_callback()

    def wait_for_collection(self) -> None:
        """Freeing a tensor lets other threads run, so one may be in the middle of a collection.
        Its frees would go unmarked, and `gc.collect()` does nothing until it is done."""
        deadline = clock.now() + _LONGEST_COLLECTION
        self._read_log()
        while self._unfinished and clock.now() < deadline:
            clock.sleep(0.0005)
            self._read_log()
        self._unfinished = []

    def note_backward(self) -> None:
        for device, counts in self._counts().items() if self._watches_collections else ():
            self._on(device).backward = counts.events

    def note_full_collection(self) -> None:
        for device in devices.in_use() if self._watches_collections else ():
            self.on(device).full_collections.append(self._allocator.counts(device).events)

    @contextlib.contextmanager
    def freeing_workspaces(self) -> Iterator[None]:
        """Around a call of the program's in which torch may drop some."""
        before = self._counts()
        yield
        for device, now in self._counts().items():
            if frees := range(before.get(device, now).frees, now.frees):
                self._on(device).workspace_frees.append(frees)

    def _on(self, device: int) -> Marks:
        return self._found.setdefault(device, Marks())

    def _update_callback(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
            self._read_log()
            self._unfinished = []  # its end would never be logged
        if self._watches_collections:
            self._callback = self._callback or self._callback_in_c()
            gc.callbacks.append(self._callback)

    def _callback_in_c(self) -> Callable[..., Any]:
        """A callback that logs its phase, the objects collected so far and each device's frees.

        It is put together from C functions. In a line of Python, the handler of a signal that came
        during the collection would run, and its timeout or KeyboardInterrupt be dropped.
        """

        def logger(phase: str) -> property:
            by_generation = map(partial(map, itemgetter("collected")), iter(gc.get_stats, None))
            frees = map(self._allocator.frees_without_python, range(devices.driver_count()))
            entries = zip(repeat(phase), map(sum, by_generation), *frees, strict=False)
            return property(partial(next, map(self._log.append, entries)))

        # The collector calls `callback(phase, info)`, which is `getattr(phases, phase, info)`.
        phases = type("Phases", (), {"start": logger("start"), "stop": logger("stop")})
        return partial(getattr, phases())

    def _read_log(self) -> None:
        for phase, *counts in _drained(self._log):
            start, self._unfinished = self._unfinished, counts if phase == "start" else []
            # With no garbage found, any frees were those of another thread.
            if start and phase == "stop" and counts[0] > start[0]:
                for device, (before, after) in enumerate(zip(start[1:], counts[1:], strict=True)):
                    if after > before:
                        offset = self._allocator.frees_hidden_by_resets(device)
                        self._on(device).collections.append(range(before + offset, after + offset))

    def _wrap_compiler(self, module: str, functions: tuple[str, ...]) -> None:
        for function in functions:
            owner: Any = importlib.import_module(module)
            *classes, name = function.split(".")
            for each in classes:
                owner = getattr(owner, each, None)
            patches.MEASURING.wrap(owner, name, self._while_compiling)

    def _while_compiling(self, compile: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = {device: counts.allocations for device, counts in self._counts().items()}
        # A piece of the history may be read before the compiler is done.
        unfinished = [(self._on(d).compiling, range(n, sys.maxsize)) for d, n in before.items()]
        for ranges, so_far in unfinished:
            ranges.append(so_far)
        reserved = {device: devices.ever_reserved_on(device) for device in before}
        self._compilers_at_work += 1
        try:
            with pinned.compiling():
                return compile(*args, **kwargs)
        finally:
            self._compilers_at_work -= 1
            for ranges, so_far in unfinished:
                ranges.remove(so_far)
            for device, (count, _) in self._counts().items():
                if count > before.get(device, 0):
                    self._on(device).compiling.append(range(before.get(device, 0), count))
                if not self._compilers_at_work:  # one calls another
                    more = devices.ever_reserved_on(device) - reserved.get(device, 0)
                    self._on(device).compilers_reserve += max(more, 0)

    def _counts(self) -> dict[int, Counts]:
        in_use = [] if allocator.blind_spot() else devices.in_use()
        return {device: self._allocator.counts(device) for device in in_use}


def _drained(log: deque[Any]) -> Iterator[Any]:
    """Safe beside a collection that appends to it."""
    while log:
        yield log.popleft()


def _after_fork() -> None:
    """A fork, such as a DataLoader's worker, must not read the parent's allocator."""
    if instance.cache_info().currsize:
        instance().watch_collections(False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
