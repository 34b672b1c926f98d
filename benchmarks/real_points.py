"""What the workloads of real_figures.py have in common."""

from __future__ import annotations

import gc
from typing import NamedTuple

import torch


class Point(NamedTuple):
    name: str
    real: float
    simulated: float
    """Rounded as the real figure was."""
    unit: str


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def start_afresh() -> None:
    """Leave the allocator as it is in a new process."""
    torch.cuda.init()
    torch._C._cuda_clearCublasWorkspaces()
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    if reserved := torch.cuda.memory_reserved():
        raise RuntimeError(f"an earlier workload still holds {reserved} bytes")
