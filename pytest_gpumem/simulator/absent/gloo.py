"""Collectives on CPU tensors, and gloo's groups, which would wait for their peers to connect.

A gloo group gets torch's fake backend, which only knows its rank and size. The operators behind
the collectives are replaced, so that calls from C++, such as DDP's, are covered too.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.simulator.errors import SimulatorError
from pytest_gpumem.simulator.values import aliases, events, offload, unknowns
from pytest_gpumem.simulator.values.collectives import ABSENT_RANKS
from pytest_gpumem.startup import patches

_GUESS_LIMIT = 32 * MiB  # as in standin/alone.c
_c10d: Any = torch._C._distributed_c10d

Arguments = dict[str, Any]
Transfers = Iterator[tuple[torch.Tensor, torch.Tensor | None]]
"""Each tensor that a call writes, and what this rank sends in the absent ones' place, if any."""


def install() -> None:
    _replace_operators("CPU")
    if hasattr(dist.distributed_c10d, "ProcessGroupGloo"):
        patches.ONE_RANK.replace(dist.distributed_c10d, "ProcessGroupGloo", _Gloo)


class _MakesFakes(type):
    def __call__(cls, store: object, rank: int, size: int, *args: Any, **kwargs: Any) -> Any:
        _prepare_fakes()
        return _c10d.FakeProcessGroup._create_internal(rank, size)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _c10d.FakeProcessGroup)

    def __getattr__(cls, name: str) -> Any:
        return getattr(_c10d.ProcessGroupGloo, name)


class _Gloo(metaclass=_MakesFakes):
    pass


@patches.ONE_RANK.once
def _prepare_fakes() -> None:
    _replace_operators("CUDA")  # gloo takes those too
    # DDP's log would read a real gloo backend's count of threads, and crash.
    patches.ONE_RANK.replace(_c10d.Logger, "set_construction_data_and_log", lambda *_: None)
    # Older releases number gloo's collectives, which the fake backend refuses to do.
    numbering = "_set_sequence_number_for_group"
    patches.ONE_RANK.replace(_c10d.FakeProcessGroup, numbering, lambda backend: None)


def _replace_operators(key: str) -> None:
    library = torch.library.Library("c10d", "IMPL")
    patches.ONE_RANK.on_undo(library._destroy)
    present = set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name in _TRANSFERS:
            if f"c10d::{name}" in present:
                native = torch.library.get_kernel(f"c10d::{name}", key).call_boxed
                kernel = partial(_collective, name, native if key == "CUDA" else None)
                library.impl(name, kernel, key, with_keyset=True)


@aliases.hide_from_dynamo
def _collective(name: str, nccl: Callable[..., Any] | None, keys: Any, *args: Any) -> Any:
    schema = getattr(torch.ops.c10d, name).default._schema
    given = {parameter.name: arg for parameter, arg in zip(schema.arguments, args, strict=False)}
    group = _c10d.ProcessGroup.unbox(given["process_group"])
    if nccl and not isinstance(group._get_backend(torch.device("cuda")), _Gloo):
        return nccl(keys, *args)
    with aliases.plain_torch():
        transfers = list(_TRANSFERS[name](given, args[0], args[1], group.rank()))
        too_large = sum(target.nbytes for target, _ in transfers) > _GUESS_LIMIT
        for target, source in transfers:
            is_skipped = too_large and group.size() > 1
            _deliver(target, None if is_skipped else source, given.get("reduce_op"), group.size())
    if not schema.returns:
        return None
    result: torch.futures.Future[object] = torch.futures.Future()
    result.set_result(aliases.tensors_in(args[0]))
    work = _c10d._create_work_from_future(result).boxed()
    return work if len(schema.returns) == 1 else (args[0], work)


def _deliver(target: torch.Tensor, source: torch.Tensor | None, reduction: Any, ranks: int) -> None:
    if not target.numel():
        return
    if source is None or not source.numel() or target.numel() % source.numel():
        is_guess = False
        if not target.is_cuda:
            offload.receive_zeros(target)
    else:
        is_guess = not unknowns.is_junk(source)
        values = unknowns.readable_values(source).flatten()
        if reduction is not None:
            values = _reduce_copies(values, reduction.op(), ranks)
        copies = values.repeat(target.numel() // source.numel())
        unknowns.current_values(target).copy_(copies.view(target.shape))
    if ranks > 1:
        events.record_not_computed(ABSENT_RANKS)
    if ranks > 1 or source is None or unknowns.is_unknown(source):
        events.record(events.VALUES_SKIPPED)
        unknowns.set_unknown(target, fresh=False, guessed=is_guess)


def _reduce_copies(values: torch.Tensor, reduction: int, ranks: int) -> torch.Tensor:
    kinds = _c10d.ReduceOp.RedOpType
    if reduction == int(kinds.SUM):
        return values * ranks
    if reduction == int(kinds.PRODUCT):
        return values**ranks
    return torch.zeros_like(values) if reduction == int(kinds.BXOR) and ranks % 2 == 0 else values


def _nothing(given: Arguments, first: Any, second: Any, rank: int) -> Transfers:
    return iter(())


def _receive(given: Arguments, tensors: Any, _: Any, rank: int) -> Transfers:
    if given.get("src") == rank:
        raise SimulatorError(f"Rank {rank} receives from itself, which would never end.")
    return ((tensor, None) for tensor in tensors)


def _receive_from_any(given: Arguments, tensors: Any, _: Any, rank: int) -> Transfers:
    raise SimulatorError("A lone rank cannot tell which rank would send first; give recv a src.")


def _broadcast(given: Arguments, tensors: Any, _: Any, rank: int) -> Transfers:
    return ((tensor, tensor) for tensor in tensors if given["root_rank"] != rank)


def _reduce(given: Arguments, tensors: Any, _: Any, rank: int) -> Transfers:
    return ((tensor, tensor) for tensor in tensors if given.get("root_rank", rank) == rank)


def _gather(given: Arguments, outputs: Any, inputs: Any, rank: int) -> Transfers:
    if given.get("root_rank", rank) == rank:
        for output, own in zip(_listed(outputs), _listed(inputs), strict=True):
            yield from ((part, own) for part in _listed(output))


def _gather_each(given: Arguments, outputs: Any, inputs: Any, rank: int) -> Transfers:
    return (pair for of_rank in outputs for pair in zip(of_rank, inputs, strict=True))


def _scatter(given: Arguments, outputs: Any, inputs: Any, rank: int) -> Transfers:
    if given.get("root_rank", rank) != rank:
        yield from _receive(given, outputs, inputs, rank)
        return
    for output, whole in zip(_listed(outputs), _listed(inputs), strict=True):
        size = output.numel()
        is_list = isinstance(whole, list)
        yield output, whole[rank] if is_list else whole.view(-1)[rank * size : (rank + 1) * size]


def _exchange_lists(given: Arguments, outputs: Any, inputs: Any, rank: int) -> Transfers:
    return ((output, inputs[rank]) for output in outputs)


def _exchange(given: Arguments, output: Any, whole: Any, rank: int) -> Transfers:
    ranks = _c10d.ProcessGroup.unbox(given["process_group"]).size()
    sizes = given["input_split_sizes"] or [len(whole) // ranks] * ranks
    own = whole.split(sizes)[rank]
    expected = output.split(given["output_split_sizes"] or [len(output) // ranks] * ranks)[rank]
    if own.numel() != expected.numel():
        counts = f"{own.numel()} elements, and expects {expected.numel()}"
        raise SimulatorError(f"Rank {rank} sends itself {counts}.")
    yield output, own


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


# Each takes the arguments by name, the first two again, and this rank's place in the group.
_TRANSFERS: dict[str, Callable[[Arguments, Any, Any, int], Transfers]] = {
    "_allgather_base_": _gather,
    "_reduce_scatter_base_": _scatter,
    "allgather_": _gather,
    "allgather_coalesced_": _gather_each,
    "allgather_into_tensor_coalesced_": _gather,
    "allreduce_": _reduce,
    "allreduce_coalesced_": _reduce,
    "alltoall_": _exchange_lists,
    "alltoall_base_": _exchange,
    "barrier": _nothing,
    "broadcast_": _broadcast,
    "gather_": _gather,
    "gather_into_tensor_": _gather,
    "monitored_barrier_": _nothing,
    "recv_": _receive,
    "recv_any_source_": _receive_from_any,
    "reduce_": _reduce,
    "reduce_scatter_": _scatter,
    "reduce_scatter_tensor_coalesced_": _scatter,
    "scatter_": _scatter,
    "send": _nothing,
}
