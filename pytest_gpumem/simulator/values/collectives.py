"""Values under NCCL. The stand-in moves the bytes; this says which are worth moving, and keeps the
unknowns in line with them."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pytest_gpumem.simulator import native
from pytest_gpumem.startup import patches

from . import aliases, between_processes, blocks, events, graphs, listeners, unknowns
from .budget import SMALL, budget
from .listeners import Knowledge

ABSENT_RANKS = "what the other ranks would send"

# The calls that sharded training makes for every layer, under their old and new names.
_FREQUENT = (
    "_allgather_base",
    "_reduce_scatter_base",
    "all_gather_single",
    "all_to_all_single",
    "alltoall_base",
    "allreduce",
    "reduce_scatter_single",
)

_thread = threading.local()


def install() -> None:
    listeners.listen("note", lambda text: events.record(text.decode()))
    listeners.listen("before_send", _before_send)
    listeners.listen("before_receive", _before_receive)
    listeners.listen("absent_ranks", lambda: events.record_not_computed(ABSENT_RANKS))
    listeners.listen("captured", _captured)
    listeners.listen("before_batch", _forget_blocks)
    between_processes.install()
    group = getattr(torch.distributed, "ProcessGroup", None)
    for name in _FREQUENT:
        patches.SIMULATED_CUDA.wrap(group, name, _with_storages_at_hand)


@aliases.hide_from_dynamo
def _with_storages_at_hand(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """NCCL sees only pointers, and searching all of torch's blocks for one takes milliseconds."""
    with aliases.plain_torch():
        whole = [
            range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
            for tensor in aliases.tensors_in(args)
            if _is_whole_storage(tensor)
        ]
    with _among(whole):
        return collective(*args, **kwargs)


def _is_whole_storage(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cuda
        and tensor.layout == torch.strided
        and aliases.starts_storage_densely(tensor)
        and not aliases.storage_reaches(tensor, tensor.nbytes + 1)
    )


@contextmanager
def _among(storages: list[range]) -> Iterator[None]:
    _thread.storages = storages
    try:
        yield
    finally:
        _thread.storages = []


def _storage_around(pointer: int) -> range | None:
    at_hand = (*getattr(_thread, "storages", ()), *between_processes.storages())
    if found := next((each for each in at_hand if pointer in each), None):
        return found
    # An all-to-all is a send and a receive for each rank, all within two storages.
    looked_up: list[range] = vars(_thread).setdefault("looked_up", [])
    found = next((each for each in looked_up if pointer in each), None)
    if not found and (found := blocks.around(pointer)):
        looked_up.append(found)
    return found


def _forget_blocks() -> None:
    _thread.looked_up = []


def _tracked_storage(pointer: int) -> range | None:
    return _storage_around(pointer) if unknowns.entries else None


def _affordable(size: int) -> bool:
    return size <= SMALL or budget.allows(size, flops=0)


def _before_send(pointer: int, size: int) -> Knowledge:
    if not _affordable(size):
        events.record(events.VALUES_SKIPPED)
        return Knowledge.UNKNOWN
    between_processes.exchange()
    if (storage := _tracked_storage(pointer)) is None:
        return Knowledge.KNOWN
    _carry_out_fill(storage)
    return Knowledge.at(storage.start)


def _before_receive(pointer: int, size: int, knowledge: int) -> bool:
    """Returns whether the bytes are to be written."""
    if knowledge != Knowledge.UNKNOWN and not _affordable(size):
        knowledge = Knowledge.UNKNOWN
    known = knowledge == Knowledge.KNOWN
    if not known:
        events.record(events.VALUES_SKIPPED)
    if storage := _tracked_storage(pointer) if known else _storage_around(pointer):
        entry = unknowns.entries.get(storage.start)
        if pointer == storage.start and size >= len(storage):
            unknowns.entries.pop(storage.start, None)
        elif entry and knowledge != Knowledge.UNKNOWN:
            _carry_out_fill(storage)
        if not known:
            guessed = max(knowledge, Knowledge.at(storage.start)) == Knowledge.GUESSED
            unknowns.entries[storage.start] = unknowns.Unknown(len(storage), guessed)
        between_processes.exchange()
    return knowledge != Knowledge.UNKNOWN


def _carry_out_fill(storage: range) -> None:
    with aliases.plain_torch():
        unknowns.carry_out_fill_at(storage.start, lambda size: size <= len(storage))


def _captured(batch: int) -> bool:
    if not graphs.captures:
        return False
    storages = blocks.of_torch()  # by the time of a replay, the graph's own have been freed

    def replay() -> None:
        library = native.library()
        with _among(storages):
            if library.gpumem_nccl_run(ctypes.c_void_p(batch)):
                problem = library.ncclGetLastError(None).decode()
                raise RuntimeError(f"NCCL failed in the replay of a CUDA graph: {problem}")

    graphs.captures[-1].steps.append(replay)
    return True
