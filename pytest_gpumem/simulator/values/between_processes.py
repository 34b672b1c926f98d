"""Values of tensors that CUDA IPC shares: what one process skips is unknown in the others too."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from pytest_gpumem.simulator import native
from pytest_gpumem.startup import patches

from . import aliases, listeners, unknowns
from .listeners import Knowledge

_ONLY_READ = -1


@dataclass
class _Shared:
    storage: StorageWeakRef
    size: int
    agreed: int
    """The knowledge that this process last gave the others or took from them."""


_shared: dict[int, _Shared] = {}
_lock = threading.RLock()


def install() -> None:
    kind = torch.UntypedStorage
    patches.SIMULATED_CUDA.wrap(kind, "_share_cuda_", _export)
    opened = staticmethod(partial(_open, kind._new_shared_cuda))
    patches.SIMULATED_CUDA.replace(kind, "_new_shared_cuda", opened)


def storages() -> list[range]:
    return [
        range(address, address + shared.size)
        for address, shared in list(_shared.items())
        if not shared.storage.expired()
    ]


def exchange() -> None:
    """Tell the other processes what has changed here, and learn what has changed there."""
    with _lock:
        for address in list(_shared):
            _exchange(address)


def _exchange(address: int) -> None:
    with _lock:
        if (shared := _shared.get(address)) is None:
            return
        if shared.storage.expired():
            del _shared[address], unknowns.watchers[address]
            if not _shared:
                listeners.listen("before_work", None)
            return
        here = Knowledge.at(address)
        changed = here != shared.agreed
        shared.agreed = native.library().gpumem_ipc_state(address, here if changed else _ONLY_READ)
        if shared.agreed == Knowledge.KNOWN:
            unknowns.entries.pop(address, None)
        elif shared.agreed != here:
            guessed = shared.agreed == Knowledge.GUESSED
            unknowns.entries[address] = unknowns.Unknown(shared.size, guessed)


def _export(share: Callable[..., Any], storage: torch.UntypedStorage) -> Any:
    address, size = storage.data_ptr(), storage.nbytes()
    with aliases.plain_torch():
        unknowns.carry_out_fill_at(address, lambda needed: needed <= size)
    handles = share(storage)
    _exchange(address)
    if size and address not in _shared:
        _watch(storage, agreed=_ONLY_READ)  # differs from any knowledge, so ours is given
    return handles


def _open(open_handles: Callable[..., torch.UntypedStorage], *handles: Any) -> Any:
    storage = open_handles(*handles)
    unknowns.entries.pop(storage.data_ptr(), None)
    _watch(storage, agreed=Knowledge.KNOWN)
    return storage


def _watch(storage: torch.UntypedStorage, agreed: int) -> None:
    address = storage.data_ptr()
    with _lock:
        _shared[address] = _Shared(StorageWeakRef(storage), storage.nbytes(), agreed)
        unknowns.exported.add(address)
        unknowns.watchers[address] = _exchange
        listeners.listen("before_work", exchange)
        _exchange(address)
