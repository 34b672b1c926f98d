"""Chooses experts for tokens whose router's scores are unknown or all alike. Imports no torch.

Read as zeros, such scores would send every token to the same experts, or run none at all.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, get_args

from . import events

if TYPE_CHECKING:
    import torch

Routing = Literal["even", "skewed"]
_MOST_EXPERTS = 1024  # a wider choice is among a vocabulary's words

_current: Routing = "even"


@contextmanager
def routing(kind: Routing) -> Iterator[None]:
    """With "skewed", unknown routing sends every token to the same experts: the worst case."""
    global _current
    if kind not in get_args(Routing):
        raise ValueError(f"unknown routing {kind!r}; give 'even' or 'skewed'")
    before, _current = _current, kind
    try:
        yield
    finally:
        _current = before


def may_be_routing(scores: torch.Tensor, k: int, dim: int) -> bool:
    """For the arguments of `topk`."""
    is_last = scores.ndim > 1 and dim % scores.ndim == scores.ndim - 1
    return is_last and scores.is_floating_point() and 0 < k < scores.shape[-1] <= _MOST_EXPERTS


def choose(chosen: torch.Tensor, experts: int) -> None:
    """Fill `chosen`, which is on the host and has a row for each token."""
    import torch

    turns = torch.arange(chosen.numel(), device="cpu").view(chosen.shape)
    chosen.copy_(turns % (experts if _current == "even" else chosen.shape[-1]))
    events.record(f"routing assumed: {_current}")
