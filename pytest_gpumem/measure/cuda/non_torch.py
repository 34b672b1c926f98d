"""Memory that the driver charges to this process and torch's allocator does not explain."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import NamedTuple

from pytest_gpumem.measure.cuda import cards, cuda_start, devices, history, nvml
from pytest_gpumem.measure.cuda.nvml import Card
from pytest_gpumem.startup import patches

CONTEXT_UNKNOWN = (
    "non_torch cannot be told from the CUDA context that was opened here; "
    "open the context first, in a session fixture"
)
PROCESS_HIDDEN = "NVML cannot see this process, as is usual in a container"
NVML_ABSENT = "NVML is not available"


class Unmapped(NamedTuple):
    """What torch counts and is not on the card, as while an engine sleeps."""

    reserved: int = 0
    requested: int = 0


ALL_MAPPED = Unmapped()


class NonTorchGauge:
    """Follows that memory from reading to reading, leaving out the cost of opening a context."""

    def __init__(self, context_bytes: int | None) -> None:
        self._stated_context = context_bytes
        self._seen_contexts: dict[str, int] = {}  # by card name
        self._levels: dict[int, int | None] = {}  # only of devices that had a context
        self._unmapped: dict[int, Unmapped] = {}
        self._watching = False
        self.why_unknown = NVML_ABSENT
        self.must_be_exact = False
        """A check needs the figure. Otherwise a context of unknown cost is counted in, since a wide
        tolerance has room for it, and watching for it slows the program down."""

    def change(self, device: int, card: Card, reserved: int) -> int | None:
        """How far the level on `device` has moved since the last call."""
        if not nvml.available():
            return None
        initialized = devices.has_started()
        if initialized and devices.has_context(device) is False:
            return 0
        used = _used(card)
        if used is None and not initialized:
            return 0
        if used is None:
            self.why_unknown, self._levels[device] = PROCESS_HIDDEN, None
            return None
        if device in self._levels:
            before = self._levels[device]
        else:
            before = self.context_cost(card)
            if before is None:
                self.why_unknown, before = CONTEXT_UNKNOWN, None if self.must_be_exact else 0
        self._levels[device] = used - reserved
        # Unmapping takes the level below the context's cost. Memory outside torch hides as much.
        size = max((self.context_cost(card) or 0) + reserved - used, 0)
        self._unmapped[device] = Unmapped(size, size and min(size, history.in_own_pools(device)))
        return None if before is None else used - reserved - before

    def level(self, device: int) -> int | None:
        """At the last `change`, with the context. None if NVML has not shown it."""
        return self._levels.get(device)

    def beyond_context(self, device: int, card: Card) -> int:
        return max((self.level(device) or 0) - (self.context_cost(card) or 0), 0)

    def unmapped(self, device: int) -> Unmapped:
        """At the last `change`."""
        return self._unmapped.get(device, ALL_MAPPED)

    def context_cost(self, card: Card) -> int | None:
        return self._seen_contexts.get(card.name, self._stated_context)

    def watch_for_first_context(self) -> None:
        """Learn what a context costs, by reading NVML as the torch call that opens one returns."""
        if not (self._watching or self._levels or self._seen_contexts or self._stated_context):
            self._watching = True
            cuda_start.when_started(self._start_profiling, until=patches.MEASURING)

    def stop_watching(self) -> None:
        self._watching = False
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _start_profiling(self) -> None:
        if self._watching and sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, callee: object) -> None:
        if not self._watching:
            self.stop_watching()
        if not devices.has_started():
            return
        for device, card in enumerate(cards.visible()):
            if devices.has_context(device):
                self.stop_watching()
                # Only a first tensor, or a call such as set_device, proves that torch opened it;
                # a direct cudaMalloc would have its bytes taken for the context's.
                reserved, used = devices.reserved_on(device), _used(card)
                if used and (reserved or _torch_returns(frame, event, callee)):
                    self._seen_contexts[card.name] = used - reserved


def _torch_returns(frame: FrameType, event: str, callee: object) -> bool:
    if event == "c_return":
        return getattr(callee, "__module__", None) == "torch._C"
    # Watching can begin inside set_device's C call, whose own return is then not reported.
    # The next event is set_device's return, or its call of a helper.
    running = frame.f_back if event == "call" and frame.f_back else frame
    function = running.f_globals.get("__name__"), running.f_code.co_name
    return function == ("torch.cuda", "set_device")


def _used(card: Card) -> int | None:
    return (nvml.processes_on(card) or {}).get(os.getpid())
