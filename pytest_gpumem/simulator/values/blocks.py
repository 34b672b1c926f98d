"""The addresses of live allocations, for code that has a pointer and no tensor."""

from __future__ import annotations

import ctypes
import inspect

import torch

from pytest_gpumem.simulator import native

# A snapshot would also copy the allocator's history, which grows throughout a test.
_OPTIONS = inspect.signature(torch.cuda.memory_snapshot).parameters
_WITHOUT_HISTORY = {"include_traces": False} if "include_traces" in _OPTIONS else {}


def of_torch() -> list[range]:
    """What each block in use was asked to hold. Only the native allocator lists its blocks."""
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return []
    return [
        range(block["address"], block["address"] + block["requested_size"])
        for segment in torch.cuda.memory_snapshot(**_WITHOUT_HISTORY)
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    ]


def of_driver(pointer: int) -> range | None:
    """The device memory that one call such as `cudaMalloc` gave out around `pointer`."""
    start, size = ctypes.c_size_t(), ctypes.c_size_t()
    if not native.library().gpumem_device_range(pointer, ctypes.byref(start), ctypes.byref(size)):
        return None
    return range(start.value, start.value + size.value)


def around(pointer: int) -> range | None:
    """The tensor's storage, or else the direct allocation, that `pointer` is in."""
    allocation = of_driver(pointer)
    return allocation and next((block for block in of_torch() if pointer in block), allocation)
