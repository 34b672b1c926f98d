"""Unified memory. Neither torch nor NVML counts it, so it is counted where it is allocated."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Any

from pytest_gpumem import startup
from pytest_gpumem.measure.ledger.span import STILL, Span
from pytest_gpumem.startup import patches

_UNSEEN_ALLOCATORS = ("cupy", "rmm")


@patches.MEASURING.once
def _instance() -> _Allocations:
    return _Allocations()


class _Allocations:
    def __init__(self) -> None:
        self.gauges: weakref.WeakSet[ManagedGauge] = weakref.WeakSet()
        self.of_simulator, self._found = _simulators_count(), (ctypes.c_int64 * 2)()
        if not self.of_simulator:
            # Importing bitsandbytes starts CUDA, and so a child's agent, before it has `get_paged`.
            startup.when_imported("bitsandbytes.optim", self._wrap, until=patches.MEASURING)

    def catch_up(self) -> None:
        if self.of_simulator and self.of_simulator(self._found):
            self._add(*self._found)

    def _add(self, rise: int, change: int) -> None:
        for gauge in self.gauges:
            gauge.span = gauge.span.then(Span.of(change, rise))

    def _wrap(self) -> None:
        functional = sys.modules.get("bitsandbytes.functional")
        patches.MEASURING.wrap(functional, "get_paged", self._program_pages)

    def _program_pages(self, get_paged: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensor = get_paged(*args, **kwargs)
        self._add(tensor.nbytes, tensor.nbytes)  # bitsandbytes never frees it
        return tensor


class ManagedGauge:
    def __init__(self) -> None:
        self._allocations = _instance()
        self._allocations.gauges.add(self)
        self.span = STILL
        self.level = 0

    def take(self, unknown: dict[str, str]) -> Span:
        """What has happened since the last call."""
        self._allocations.catch_up()
        for name in () if self._allocations.of_simulator else _UNSEEN_ALLOCATORS:
            if name in sys.modules:
                unknown["managed"] = f"{name} is imported, and its unified memory cannot be seen"
        span, self.span = self.span, STILL
        self.level += span.change
        return span


def _simulators_count() -> Callable[[object], int] | None:
    """The stand-in for CUDA sees every library's calls."""
    loaded = ctypes.CDLL(None) if sys.platform == "linux" else None
    return getattr(loaded, "gpumem_take_managed", None)
