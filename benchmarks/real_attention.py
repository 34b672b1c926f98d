"""Attention written out by hand: `memory_allocated()` once a forward pass has saved its tensors.

The figures are from results/attention_benchmark.jsonl in Wedsonlin/assignment2-systems (MIT,
commit 15178bf), measured by its author on an H100 with torch 2.11.

The simulator equals them to the published 0.001 MiB, with torch 2.11 and 2.14.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator

import torch
from real_points import Point, release_memory
from torch import Tensor

from pytest_gpumem.data.sizes import MiB

BATCH = 8
WIDTHS = (16, 32, 64, 128)
# MiB for each length, at each of the widths.
EAGER = {
    256: (68.773, 69.523, 71.023, 74.023),
    1024: (131.094, 134.094, 140.094, 152.094),
    4096: (1100.375, 1112.375, 1136.375, 1184.375),
    8192: (4184.75, 4208.75, 4256.75, 4352.75),
    16384: (16497.5, 16545.5, 16641.5, 16833.5),
}
COMPILED = {
    256: (68.781, 69.531, 71.031, 74.031),
    1024: (131.125, 134.125, 140.125, 152.125),
    4096: (1100.5, 1112.5, 1136.5, 1184.5),
    8192: (4185.0, 4209.0, 4257.0, 4353.0),
    16384: (16498.0, 16546.0, 16642.0, 16834.0),
}

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def eager() -> Iterator[Point]:
    return _points(_attention, EAGER)


def compiled() -> Iterator[Point]:
    attention = torch.compile(_attention)
    torch._functorch.config.donated_buffer = False  # as in the real run
    return _points(attention, COMPILED)


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = torch.einsum("...qd,...kd->...qk", query, key) / math.sqrt(key.shape[-1])
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return torch.einsum("...qk,...kd->...qd", weights / weights.sum(-1, keepdim=True), value)


def _points(attention: Attention, published: dict[int, tuple[float, ...]]) -> Iterator[Point]:
    """In the real run's order, which decides the sizes that torch.compile treats as dynamic."""
    for length, figures in published.items():
        for width, real in zip(WIDTHS, figures, strict=True):
            simulated = _after_forward(attention, length, width)
            yield Point(f"length {length}, width {width}", real, round(simulated / MiB, 3), "MiB")
            release_memory()
            gc.freeze()  # later collections are then quick


def _after_forward(attention: Attention, length: int, width: int) -> int:
    inputs = [torch.randn(BATCH, length, width, device="cuda").requires_grad_() for _ in range(3)]
    gradient = torch.randn_like(inputs[0])
    for _ in range(2):
        warm_up = attention(*inputs)  # the real run still held the last of these
        warm_up.backward(gradient)
        for tensor in inputs:
            tensor.grad = None
    release_memory()
    _output = attention(*inputs)
    return torch.cuda.memory_allocated()
