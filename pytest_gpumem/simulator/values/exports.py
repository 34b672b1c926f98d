"""Tensors that leave torch's sight, through DLPack or the CUDA array interface."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_gpumem.startup import patches

from . import aliases, events, unknowns


def install() -> None:
    for name in ("_to_dlpack", "_to_dlpack_versioned"):
        if export := getattr(torch._C, name, None):
            patches.SIMULATED_CUDA.replace(torch._C, name, _with_values(export))
    for module in (torch, torch.utils.dlpack):
        patches.SIMULATED_CUDA.replace(module, "to_dlpack", torch._C._to_dlpack)
    interface = vars(torch.Tensor)["__cuda_array_interface__"]
    with_values = property(_with_values(interface.fget))
    patches.SIMULATED_CUDA.replace(torch.Tensor, "__cuda_array_interface__", with_values)


def _with_values(export: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(export)
    def wrapper(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        exported = export(tensor, *args, **kwargs)
        if tensor.is_cuda and tensor.numel():
            _hand_over(tensor)
        return exported

    return wrapper


def _hand_over(tensor: torch.Tensor) -> None:
    """Whoever takes a view sees a storage that starts where the view does."""
    with aliases.plain_torch():
        unknowns.carry_out_fill(tensor)
    unknown, start = unknowns.is_unknown(tensor), tensor.data_ptr()
    if unknown:
        events.record(events.READ_SKIPPED_VALUE)
    if start != aliases.storage_address(tensor):
        unknowns.exported.update((start, aliases.storage_address(tensor)))
        unknowns.entries.pop(start, None)
        if unknown:
            unknowns.entries[start] = unknowns.Unknown(tensor.nbytes)
