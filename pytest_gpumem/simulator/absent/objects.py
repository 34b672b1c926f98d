"""Collectives of Python objects. Their tensors go through the group as usual, so they take the same
memory, but what comes out is never unpickled: unknown bytes would make no object."""

from __future__ import annotations

import functools
import inspect
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from pytest_gpumem.simulator.values import events
from pytest_gpumem.startup import patches

_ABSENT_OBJECTS = "the objects that other ranks would send"
_c10d: Any = dist.distributed_c10d

Arguments = dict[str, Any]
Call = Callable[[], Any]


class _Thread(threading.local):
    arriving: Sequence[object] | None = None
    pickled: bytes | None = None


_thread = _Thread()


def install() -> None:
    stand_ins = {
        "all_gather_object": _gather,
        "broadcast_object_list": _broadcast,
        "gather_object": _gather,
        "recv_object_list": _receive,
        "scatter_object_list": _scatter,
    }
    patches.ONE_RANK.replace_everywhere(
        _c10d, {name: _wrapped(getattr(_c10d, name), each) for name, each in stand_ins.items()}
    )
    patches.ONE_RANK.wrap(_c10d, "_tensor_to_object", _unpickle)


@contextmanager
def arriving(objects: Sequence[object] | None) -> Iterator[None]:
    """For a caller that knows what the absent rank would send. It may fill `objects` later."""
    before, _thread.arriving = _thread.arriving, objects
    try:
        yield
    finally:
        _thread.arriving = before


def _wrapped(original: Callable[..., Any], stand_in: Callable[[Call, Arguments], Any]) -> object:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def collective(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, *args, **kwargs)
        if not patches.ONE_RANK.applied:  # a module that was imported during the play has kept this
            return call()
        given = signature.bind(*args, **kwargs).arguments
        return stand_in(call, given) if dist.get_world_size(given.get("group")) > 1 else call()

    return collective


def _unpickle(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    return original(*args, **kwargs) if _thread.pickled is None else pickle.loads(_thread.pickled)


def _giving_copies_of(own: object, call: Call) -> None:
    _thread.pickled = pickle.dumps(own)
    try:
        call()
    finally:
        _thread.pickled = None


def _gather(call: Call, given: Arguments) -> None:
    events.record_not_computed(_ABSENT_OBJECTS)
    _giving_copies_of(given["obj"], call)


def _broadcast(call: Call, given: Arguments) -> None:
    group, source = given.get("group"), _source(given)
    if source == dist.get_rank(group):
        call()
    else:
        _fill_list(given, functools.partial(dist.broadcast, group=group, group_src=source))


def _receive(call: Call, given: Arguments) -> int:
    group, source = given.get("group") or _c10d._get_default_group(), _source(given)
    if source == dist.get_rank(group):
        return int(call())  # raises

    def receive(tensor: torch.Tensor) -> None:
        if given.get("use_batch"):
            operation = dist.P2POp(dist.irecv, tensor, group=group, group_peer=source)
            dist.batch_isend_irecv([operation])[0].wait()
        else:
            dist.recv(tensor, group=group, group_src=source)

    _fill_list(given, receive)
    return dist.get_global_rank(group, source)


def _scatter(call: Call, given: Arguments) -> None:
    group, source = given.get("group"), _source(given)
    rank, output = dist.get_rank(group), given["scatter_object_output_list"]
    each = given.get("scatter_object_input_list") or ()
    if source == rank:
        _giving_copies_of(each[rank] if rank < len(each) else None, call)
        return
    output[:1] = _stand_ins(each[rank : rank + 1] or output[:1])
    largest, payload = _buffers(output[:1], given)
    size = torch.empty_like(largest)
    dist.broadcast(largest, group=group, group_src=source)
    for tensor in (payload, size):
        dist.scatter(tensor, group=group, group_src=source)


def _fill_list(given: Arguments, receive: Callable[[torch.Tensor], object]) -> None:
    objects = given["object_list"]
    objects[:] = _stand_ins(objects)
    for tensor in _buffers(objects, given):
        receive(tensor)


def _stand_ins(own: Sequence[object]) -> list[object]:
    """With nothing better, a rank keeps what it passed in, and is told at once."""
    events.record_not_computed(_ABSENT_OBJECTS)
    if _thread.arriving:
        return list(_thread.arriving)
    events.record_read(unknown=True)
    return list(own)


def _buffers(objects: Sequence[object], given: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
    """For the objects' sizes, and for their pickles."""
    device = given.get("device") or _c10d._get_object_coll_device(given.get("group"))
    size = sum(len(pickle.dumps(each)) for each in objects)
    return (
        torch.zeros(len(objects), dtype=torch.long, device=device),
        torch.empty(size, dtype=torch.uint8, device=device),
    )


def _source(given: Arguments) -> int:
    """Its rank within the group."""
    if (within := given.get("group_src")) is not None:
        return int(within)
    group = given.get("group") or _c10d._get_default_group()
    return dist.get_group_rank(group, given.get("src") or 0)
