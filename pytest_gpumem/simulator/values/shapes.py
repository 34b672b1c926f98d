"""Operators that read a number back from the device in order to size their output.

Each function gives that number from the operator's arguments, as CPU tensors. Torch's own CUDA
code then allocates exactly what it would on a GPU, temporaries included.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def _distinct(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` without its broadcast copies, which is how the zeros for junk arrive."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def _nonzero(self: torch.Tensor, **_: Any) -> int:
    distinct = _distinct(self)
    return int(distinct.count_nonzero()) * (self.numel() // max(distinct.numel(), 1))


def _unique(self: torch.Tensor, **_: Any) -> int:
    return len(torch.unique(_distinct(self)))


def _unique_consecutive(self: torch.Tensor, dim: int | None = None, **_: Any) -> int:
    return int(torch.unique_consecutive(self, dim=dim).size(dim or 0))


def _unique_slices(self: torch.Tensor, dim: int, **_: Any) -> int:
    return int(torch.unique(self, dim=dim).size(dim))


def _bincount(self: torch.Tensor, **_: Any) -> int:
    return int(_distinct(self).max()) if self.numel() else 0


def _repeat_interleave(repeats: torch.Tensor, output_size: int | None = None) -> int | None:
    return int(repeats.sum()) if output_size is None else None


SIZE_READ_BACK: dict[str, Callable[..., int | None]] = {
    "nonzero": _nonzero,
    "_unique": _unique,
    "_unique2": _unique,
    "unique_consecutive": _unique_consecutive,
    "unique_dim": _unique_slices,
    "unique_dim_consecutive": _unique_consecutive,
    "bincount": _bincount,
    "repeat_interleave": _repeat_interleave,
}

# The CPU's version makes that check in earnest.
ALSO_READS_A_CHECK = {"repeat_interleave"}

# These read from the device too, but nothing that they allocate depends on it.
READS_ONLY_TO_CHECK = {"fill_", "histc", "index_fill_", "masked_fill_", "_index_put_impl_"}
DEPENDS_ON_DATA = "depends on the data"
