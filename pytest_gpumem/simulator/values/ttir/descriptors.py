"""Tensor descriptors that a kernel makes, through which it loads and stores whole blocks."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from .shaping import with_rank
from .syntax import DTYPES, Operation


@dataclass(frozen=True)
class Descriptor:
    base: Tensor
    sizes: tuple[Tensor, ...]
    strides: tuple[Tensor, ...]
    block: tuple[int, ...]
    dtype: torch.dtype
    padding: float

    def block_at(self, *corner: Tensor) -> tuple[Tensor, Tensor]:
        """The block's pointers, and which of them are inside the tensor."""
        rank = 1 + len(self.block)
        pointers, inside = with_rank(self.base, rank), torch.tensor(True, device="cpu")
        for axis, length in enumerate(self.block):
            steps = torch.arange(length, device="cpu").view(-1, *[1] * (rank - axis - 2))
            index = with_rank(corner[axis], rank) + steps
            pointers = pointers + index * with_rank(self.strides[axis], rank) * self.dtype.itemsize
            inside = inside & (index >= 0) & (index < with_rank(self.sizes[axis], rank))
        return pointers, inside


def make(operation: Operation, base: Tensor, *layout: Tensor) -> Descriptor:
    rank = len(layout) // 2
    block = tuple(map(int, re.findall(r"(\d+)x", operation.text.rpartition(" : ")[2])))
    padding = float("nan") if re.search("padding = (nan|2)", operation.text) else 0
    dtype = DTYPES[operation.types[0].element]
    return Descriptor(base, layout[:rank], layout[rank:], block, dtype, padding)
