"""Which device storages do not hold their values.

Entries are keyed by address and outlive their storage, so whatever makes a new one must either
`forget` the address or enter it anew.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from . import aliases
from .aliases import storage_address


@dataclass(slots=True)
class Unknown:
    extent: int
    guessed: bool = False
    """The memory holds what follows if skipped values are zeros, and absent ranks send what this
    one does. Otherwise it holds junk."""
    routed: bool = False
    """That guess follows from a choice of experts, and is worth more work than others."""


@dataclass(slots=True)
class Deferred:
    """A fill that waits until its values are needed. In most memory tests they never are."""

    extent: int
    fill: Callable[[], object]


entries: dict[int, Unknown | Deferred] = {}
exported: set[int] = set()
"""Storages that are also seen under another address, where a deferred fill would be missed."""
watchers: dict[int, Callable[[int], None]] = {}
"""By storage, whom to tell when it becomes unknown."""
_filling = threading.Lock()


def is_unknown(tensor: torch.Tensor) -> bool:
    return type(entries.get(storage_address(tensor))) is Unknown and tensor.is_cuda


def is_junk(tensor: torch.Tensor) -> bool:
    entry = entries.get(storage_address(tensor))
    return isinstance(entry, Unknown) and not entry.guessed and tensor.is_cuda


def is_routed(tensor: torch.Tensor) -> bool:
    entry = entries.get(storage_address(tensor))
    return isinstance(entry, Unknown) and entry.routed and tensor.is_cuda


def forget(tensor: torch.Tensor) -> None:
    entries.pop(storage_address(tensor), None)


def set_unknown(
    tensor: torch.Tensor, *, fresh: bool, guessed: bool = False, routed: bool = False
) -> None:
    if not (tensor.is_cuda and tensor.numel()):
        return
    address, extent = storage_address(tensor), aliases.extent(tensor)
    if not fresh and (before := entries.get(address)):
        extent = max(extent, before.extent)
        if guessed and is_junk(tensor):
            guessed = _replaces(tensor, before)
    entries[address] = Unknown(extent, guessed, routed and guessed)
    if watcher := watchers.get(address):
        watcher(address)


def prepare_overwrite(tensor: torch.Tensor) -> None:
    """Call before writing known values to all of `tensor`, which may be part of a storage."""
    entry = entries.get(storage_address(tensor))
    if entry and tensor.is_cuda and _replaces(tensor, entry):
        forget(tensor)


def defer(tensor: torch.Tensor, fill: Callable[[], object]) -> bool:
    """Put off `fill`, unless the storage has other contents to keep track of."""
    address = storage_address(tensor)
    if address in entries or address in exported or not aliases.starts_storage_densely(tensor):
        return False
    entries[address] = Deferred(tensor.nbytes, fill)
    return True


def abandon(address: int, entry: Unknown | Deferred) -> None:
    """Never carry out a fill, if it is still waiting."""
    if entries.get(address) is entry:
        entries[address] = Unknown(entry.extent)


def carry_out_fill(tensor: torch.Tensor) -> None:
    address = storage_address(tensor)
    if isinstance(entries.get(address), Deferred) and tensor.is_cuda:
        carry_out_fill_at(address, lambda size: aliases.storage_reaches(tensor, size))


def carry_out_fill_at(address: int, storage_reaches: Callable[[int], bool]) -> None:
    with _filling:
        if isinstance(entry := entries.get(address), Deferred):
            # A stale entry may describe a larger storage, whose memory now belongs to others.
            if storage_reaches(entry.extent):
                entry.fill()
            entries.pop(address, None)


def current_values(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU alias of `tensor`, with any deferred fill carried out."""
    carry_out_fill(tensor)
    return aliases.on_host(tensor)


def readable_values(tensor: torch.Tensor) -> torch.Tensor:
    """Like `current_values`, with zeros in place of junk."""
    if is_junk(tensor):
        return torch.zeros((), dtype=tensor.dtype, device=aliases.CPU).expand(tensor.shape)
    return current_values(tensor)


def _replaces(tensor: torch.Tensor, entry: Unknown | Deferred) -> bool:
    return aliases.starts_storage_densely(tensor) and (
        tensor.nbytes >= entry.extent or not aliases.storage_reaches(tensor, tensor.nbytes + 1)
    )
