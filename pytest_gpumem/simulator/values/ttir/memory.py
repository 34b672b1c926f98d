"""Loads, stores and atomics. A kernel's pointers are host addresses, so each one is checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pytest_gpumem.simulator.values import aliases, unknowns

from .arithmetic import BITS, select
from .errors import NotComputable


class Memory:
    """The storages that one launch uses, each known by its range of addresses."""

    def __init__(self, find_storage: Callable[[int], range | None]) -> None:
        self._find_storage = find_storage
        self._stored: dict[tuple[int, int], Tensor] = {}  # by address and element size
        self.written: set[range] = set()
        self.read_unknown = self.read_junk = False

    def load(self, pointers: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
        """What the mask leaves out reads as anything."""
        result = None
        for storage, part, index in self._split(pointers, mask, dtype):
            entry = unknowns.entries.get(storage.start)
            self.read_unknown |= isinstance(entry, unknowns.Unknown)
            if isinstance(entry, unknowns.Unknown) and not entry.guessed:
                self.read_junk, values = True, _zeros(index, dtype)
            else:
                values = _elements(storage, dtype).take(index).view(dtype)
            result = values if result is None or part is None else select(part, values, result)
        return _zeros(pointers, dtype) if result is None else result

    def store(self, pointers: Tensor, mask: Tensor | None, values: Tensor) -> None:
        dtype = values.dtype
        for storage, part, index in self._split(pointers, mask, dtype):
            index, bits = torch.broadcast_tensors(index, values.view(BITS[dtype.itemsize]))
            if part is not None:
                index, bits = index.masked_select(part), bits.masked_select(part)
            _elements(storage, dtype).index_put_((index,), bits)
            self.written.add(storage)
            if (stored := self._stored.get((storage.start, dtype.itemsize))) is not None:
                stored[index[index < len(stored)]] = True

    def add(self, pointers: Tensor, values: Tensor) -> None:
        """Atomic additions whose results nobody reads. Both tensors are flat."""
        for storage, part, index in self._split(pointers, None, values.dtype):
            if entry := unknowns.entries.get(storage.start):
                self.read_unknown = True
                self.read_junk |= not getattr(entry, "guessed", False)
            self.written.add(storage)
            chosen = slice(None) if part is None else part
            elements = _elements(storage, values.dtype).view(values.dtype)
            elements.index_add_(0, index[chosen], values[chosen])

    def update(self, pointers: Tensor, change: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        """Replace each element with `change(old, *operands)`, and return the old ones.

        All tensors are flat. Elements that share an address take turns, as atomics do.
        """
        dtype = operands[0].dtype
        old = _zeros(pointers, dtype)
        ordered, order = pointers.sort(stable=True)
        turn = torch.arange(len(order), device="cpu") - torch.searchsorted(ordered, ordered)
        by_turn = order[turn.argsort(stable=True)]
        for chosen in by_turn.split(turn.bincount().tolist()) if len(order) else ():
            old[chosen] = before = self.load(pointers[chosen], None, dtype)
            self.store(pointers[chosen], None, change(before, *(x[chosen] for x in operands)))
        return old

    def watch(self, tensor: Tensor) -> None:
        """Keep track of which elements of `tensor` are stored to, for `overwrote`."""
        if aliases.starts_storage_densely(tensor):
            key = aliases.storage_address(tensor), tensor.itemsize
            self._stored[key] = torch.zeros(tensor.numel(), dtype=torch.bool, device="cpu")

    def overwrote(self, tensor: Tensor) -> bool:
        stored = self._stored.get((aliases.storage_address(tensor), tensor.itemsize))
        return stored is not None and len(stored) >= tensor.numel() and bool(stored.all())

    def _split(
        self, pointers: Tensor, mask: Tensor | None, dtype: torch.dtype
    ) -> Iterator[tuple[range, Tensor | None, Tensor]]:
        """Each storage pointed into, which elements do so (None for all), and indices into it."""
        step = dtype.itemsize
        if mask is not None and mask.all():
            mask = None
        while pointers.numel() and (mask is None or mask.any()):
            used = pointers
            if mask is not None:
                highest = torch.where(mask, pointers, torch.iinfo(torch.int64).min).max()
                used = torch.where(mask, pointers, highest)
            low, high = map(int, used.aminmax())
            storage = self._find_storage(high)
            if storage is None or high + step > storage.stop or (high - storage.start) % step:
                raise NotComputable("an access outside its tensors")
            _carry_out_fill(storage)
            index = (used - storage.start) >> step.bit_length() - 1
            if low >= storage.start:
                yield storage, mask, index
                return
            below = used < storage.start
            yield storage, ~below if mask is None else mask & ~below, index.clamp(min=0)
            mask = below


def _carry_out_fill(storage: range) -> None:
    if isinstance(unknowns.entries.get(storage.start), unknowns.Deferred):
        unknowns.carry_out_fill_at(storage.start, lambda size: size <= len(storage))


def _elements(storage: range, dtype: torch.dtype) -> Tensor:
    """As integers, since torch cannot index all of its floating types."""
    return aliases.memory_at(storage, BITS[dtype.itemsize])


def _zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(like.shape, dtype=dtype, device="cpu")
