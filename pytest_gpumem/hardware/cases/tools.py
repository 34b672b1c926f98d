"""What several cases do on the card."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pynvml
import torch

from pytest_gpumem.data.sizes import MiB


def alloc(mib: float) -> torch.Tensor:
    return torch.empty(int(mib * MiB), dtype=torch.uint8, device="cuda")


def multiply() -> torch.Tensor:
    """Holds 512 KiB, and a cuBLAS workspace. Every element of the result is 256."""
    ones = torch.ones(256, 256, device="cuda")
    return ones @ ones


def keep_the_stream_busy() -> None:
    """Queue about a tenth of a second of work, and return at once."""
    torch.cuda._sleep(200_000_000)


def cuda_runtime_path() -> str:
    """The copy of the CUDA runtime that torch has loaded."""
    found = re.search(r"/.*/libcudart[-.].*", Path("/proc/self/maps").read_text())
    if not found:
        raise RuntimeError("torch has loaded no libcudart")
    return found[0]


@contextlib.contextmanager
def outside_torch(mib: int) -> Iterator[None]:
    """Hold memory that torch's allocator knows nothing of."""
    runtime, pointer = ctypes.CDLL(cuda_runtime_path()), ctypes.c_void_p()
    if status := runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(mib * MiB)):
        raise RuntimeError(f"cudaMalloc failed with status {status}")
    try:
        yield
    finally:
        runtime.cudaFree(pointer)


def nvml_card() -> Any:
    """NVML's handle for torch's first card, or None."""
    uuid = getattr(torch.cuda.get_device_properties(0), "uuid", None)
    for prefix in ("GPU-", "MIG-", ""):
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}{uuid}")
    return None


def nvml_own_bytes() -> int | None:
    """What NVML charges to this process, if it can tell."""
    if (card := nvml_card()) is not None:
        with contextlib.suppress(pynvml.NVMLError):
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
                if process.pid == os.getpid():
                    return process.usedGpuMemory or None
    return None
