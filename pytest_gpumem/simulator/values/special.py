"""Kernels for the few operators that the usual wrapper does not suit."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from . import aliases, dry_run, events, graphs, hosted, unknowns
from .aliases import plain_torch, storage_address
from .budget import budget
from .kernels import Kernel
from .operators import Operator


def allocation(name: str, native: Kernel) -> Kernel:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return newly_allocated(native(keys, *args, **kwargs))

    return kernel


def newly_allocated(tensor: torch.Tensor) -> torch.Tensor:
    """A new storage must not inherit what the unknowns says about its address."""
    graphs.new_storage(tensor)
    budget.count_allocation(tensor.nbytes)
    return tensor


def resize(name: str, native: Kernel) -> Kernel:
    """Growing moves a storage, and its contents and its entry in the unknowns move with it."""

    def kernel(keys: Any, /, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        before = storage_address(tensor)
        if isinstance(unknowns.entries.get(before), unknowns.Deferred):
            with plain_torch():
                unknowns.carry_out_fill(tensor)
        entry = unknowns.entries.get(before)
        with dry_run.entered() if unknowns.is_junk(tensor) else nullcontext():
            result = native(keys, tensor, *args, **kwargs)
        if storage_address(tensor) != before:
            graphs.new_storage(tensor)
            if entry:
                unknowns.entries[storage_address(tensor)] = entry
        return result

    return kernel


def returns_number(name: str, native: Kernel) -> Kernel:
    """`item` and `equal`, through which the program reads the device."""
    op = Operator(name)

    def kernel(keys: Any, /, *tensors: torch.Tensor) -> Any:
        if dry_run.enter():
            return native(keys, *tensors)
        try:
            native(keys, *tensors)
        finally:
            dry_run.leave()
        with plain_torch():
            unknown = any(map(unknowns.is_unknown, tensors))
            events.record_read(unknown=unknown)
            if unknown and len(tensors) > 1:  # comparing gigabytes of zeros would prove nothing
                return False
            return op.overload(*map(unknowns.readable_values, tensors))

    return kernel


def on_host(cause: str) -> Callable[[str, Kernel], Kernel]:
    def wrap(name: str, native: Kernel) -> Kernel:
        operator = functools.cache(lambda: Operator(name))
        return lambda keys, /, *args, **kwargs: hosted.run(operator(), args, kwargs, cause)

    return wrap


def power_of_number(name: str, native: Kernel) -> Kernel:
    """Natively this puts a wrapped number on the GPU, which no Python kernel can be handed."""

    def kernel(keys: Any, /, base: Any, exponent: torch.Tensor, out: Any = None) -> Any:
        with plain_torch():
            dtype = torch.result_type(base, exponent)
            if out is None:
                out = torch.empty(exponent.shape, dtype=dtype, device=exponent.device)
            if base == 1:
                return out.resize_(exponent.shape).fill_(1)
            # Filled in on the card, as torch does: a graph cannot capture a copy from the host.
            number = exponent.new_full((), base, dtype=aliases.number_on_host(base).dtype)
            return torch.pow(number, exponent, out=out)

    return kernel


def outer_product(name: str, native: Kernel) -> Kernel:
    """Torch hands some calls of bmm to a Triton kernel, which allocates its output alone."""

    def kernel(keys: Any, /, left: torch.Tensor, right: torch.Tensor) -> Any:
        return left.new_empty((*left.shape[:2], right.shape[2]))

    return kernel
