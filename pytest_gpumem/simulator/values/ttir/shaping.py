"""The operations that rearrange or combine a block's elements. See batch.py for their layout."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .syntax import Operation, Type

Combine = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def in_full(value: Tensor, kind: Type) -> Tensor:
    return value.expand(-1, *kind.shape)


def with_rank(value: Tensor, rank: int) -> Tensor:
    """One value for each program, shaped to broadcast against a tensor of `rank` dimensions."""
    return value.reshape(-1, *[1] * (rank - 1))


def _range(operation: Operation) -> Tensor:
    return torch.arange(
        operation.number("start"), operation.number("end"), dtype=torch.int32, device="cpu"
    )[None]


def _reshape(operation: Operation, x: Tensor) -> Tensor:
    return in_full(x, operation.types[0]).reshape(-1, *operation.types[-1].shape)


def _transpose(operation: Operation, x: Tensor) -> Tensor:
    (order,) = re.findall(r"order = array<i32: ([^>]*)>", operation.text)
    return x.permute(0, *(int(axis) + 1 for axis in order.split(",")))


def _alike(operation: Operation, *values: Tensor) -> Sequence[Tensor]:
    halves: Sequence[Tensor] = torch.broadcast_tensors(
        *(in_full(value, operation.types[0]) for value in values)
    )
    return halves


def _gather(operation: Operation, source: Tensor, index: Tensor) -> Tensor:
    source, index = in_full(source, operation.types[0]), in_full(index, operation.types[1])
    axis = operation.number("axis") + 1
    return source.take_along_dim(index.long().clamp(0, source.size(axis) - 1), axis)


def _histogram(operation: Operation, x: Tensor, mask: Tensor | None = None) -> Tensor:
    (bins,) = operation.types[-1].shape
    counted = (x >= 0) & (x < bins) & (True if mask is None else mask)
    x, counted = _alike(operation, x, counted)
    counts = torch.zeros(len(x), bins, dtype=torch.int32, device="cpu")
    return counts.scatter_add_(1, x.long().clamp(0, bins - 1), counted.int())


def _product(operation: Operation, a: Tensor, b: Tensor, total: Tensor) -> Tensor:
    """Tensor cores accumulate in fp32, and fp64 holds every sum of int8 products exactly."""
    wide = torch.float32 if total.dtype in (torch.float16, torch.float32) else torch.float64
    a, b = in_full(a.to(wide), operation.types[0]), in_full(b.to(wide), operation.types[1])
    return (a @ b + total).to(total.dtype)


FUNCTIONS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    "tt.make_range": _range,
    "tt.splat": lambda operation, x: with_rank(x, 1 + len(operation.types[-1].shape)),
    "tt.unsplat": lambda operation, x: x.flatten(),
    "tt.broadcast": lambda operation, x: x,
    "tt.expand_dims": lambda operation, x: x.unsqueeze(operation.number("axis") + 1),
    "tt.reshape": _reshape,
    "tt.trans": _transpose,
    "tt.join": lambda operation, a, b: torch.stack(tuple(_alike(operation, a, b)), -1),
    "tt.cat": lambda operation, a, b: torch.cat(tuple(_alike(operation, a, b)), 1),
    "tt.split": lambda operation, x: in_full(x, operation.types[0]).unbind(-1),
    "tt.gather": _gather,
    "tt.histogram": _histogram,
    "tt.dot": _product,
}


def reduce(operation: Operation, values: Sequence[Tensor], combine: Combine) -> list[Tensor]:
    """Combine neighbours until one is left. Every side of a block is a power of two."""
    values = _axis_first(operation, values)
    while len(values[0]) > 1:
        left, right = [x[0::2] for x in values], [x[1::2] for x in values]
        values = torch.broadcast_tensors(*combine(left, right), left[0])[:-1]
    return [x[0].movedim(-1, 0) for x in values]


def scan(operation: Operation, values: Sequence[Tensor], combine: Combine) -> list[Tensor]:
    """Each round doubles how far back an element has been combined."""
    flipped = [0] if "reverse = true" in operation.text else []
    values = [x.flip(flipped) for x in _axis_first(operation, values)]
    reach = 1
    while reach < len(values[0]):
        left, right = [x[:-reach] for x in values], [x[reach:] for x in values]
        *combined, like = torch.broadcast_tensors(*combine(left, right), left[0])
        values = [
            torch.cat([x[:reach].expand(-1, *like.shape[1:]), rest])
            for x, rest in zip(values, combined, strict=True)
        ]
        reach *= 2
    axis = operation.number("axis") + 1
    return [x.flip(flipped).movedim((0, -1), (axis, 0)) for x in values]


def _axis_first(operation: Operation, values: Sequence[Tensor]) -> list[Tensor]:
    """Programs go last, so that scalars which the combining code uses broadcast as they are."""
    axis = operation.number("axis") + 1
    return [x.movedim((axis, 0), (0, -1)) for x in _alike(operation, *values)]
