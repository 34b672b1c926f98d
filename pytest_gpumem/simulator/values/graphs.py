"""Values under CUDA graphs: a capture computes nothing, and each replay computes what it held."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_gpumem.simulator import native
from pytest_gpumem.startup import patches

from . import aliases, dry_run, events, seeds, unknowns
from .aliases import map_leaves, plain_torch, storage_address
from .evaluate import Call

# A view cannot tell the size of its storage, and overstating it errs towards "unknown".
_ANY_SIZE = 1 << 46


@dataclass
class _Recording:
    strays_before: int
    has_strays: bool = False
    steps: list[Callable[[], object]] = field(default_factory=list)
    """Each is an operator, a Triton kernel, a batch of NCCL's, or a change to the unknowns."""
    offsets: dict[int, int] = field(default_factory=dict)
    addresses: set[int] = field(default_factory=set)


captures: list[_Recording] = []
_recordings: weakref.WeakKeyDictionary[Any, _Recording] = weakref.WeakKeyDictionary()


def capturing() -> bool:
    return bool(captures) and torch.cuda.is_current_stream_capturing()


def settle(call: Call) -> None:
    """Give `call` its values now or, during a capture, at each replay."""
    if not capturing():
        call.settle()
        return
    recording, views = captures[-1], dict[int, torch.Tensor]()

    def detach(value: object) -> object:
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return value
        if id(value) not in views:
            views[id(value)] = view_for_replays(value)
        return views[id(value)]

    arguments, result = map_leaves(detach, (call.arguments, call.result))
    op = call.op
    seed = seeds.of_captured_draw(call.arguments, recording.offsets) if op.is_random else None
    recording.steps.append(lambda: Call(op, arguments, result, seed() if seed else None).settle())
    for tensor in call.fresh:
        unknowns.set_unknown(tensor, fresh=True)


def view_for_replays(value: Any) -> Any:
    """A graph keeps no CUDA tensor alive, and uses whatever is at its address."""
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    captures[-1].addresses.add(storage_address(value))
    return aliases.borrow(value, value.device, _ANY_SIZE)


def at_each_replay(step: Callable[[], object]) -> None:
    captures[-1].steps.append(step)


def new_storage(tensor: torch.Tensor) -> None:
    unknowns.forget(tensor)
    if capturing():
        captures[-1].steps.append(
            functools.partial(unknowns.entries.pop, storage_address(tensor), None)
        )


def written_by_stray_kernel(tensor: torch.Tensor) -> None:
    unknowns.set_unknown(tensor, fresh=False)
    if tensor.is_cuda and capturing():
        view = aliases.borrow(tensor, tensor.device, _ANY_SIZE)
        captures[-1].steps.append(functools.partial(unknowns.set_unknown, view, fresh=False))


def install() -> None:
    graph_class: Any = torch.cuda.CUDAGraph
    begin, end, replay = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        _recordings[graph] = _Recording(dry_run.strays.value)
        captures.append(_recordings[graph])

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        if recording := _recordings.get(graph):
            captures[:] = [other for other in captures if other is not recording]
            recording.has_strays = dry_run.strays.value != recording.strays_before
        end(graph)

    @functools.wraps(replay)
    @aliases.hide_from_dynamo
    def replay_with_values(graph: Any) -> None:
        if graph not in _recordings:
            replay(graph)  # raises
            return
        with dry_run.expecting_launches():
            replay(graph)
        with plain_torch():
            _replay(_recordings[graph])

    patches.SIMULATED_CUDA.replace(graph_class, "capture_begin", capture_begin)
    patches.SIMULATED_CUDA.replace(graph_class, "capture_end", capture_end)
    patches.SIMULATED_CUDA.replace(graph_class, "replay", replay_with_values)


def _replay(recording: _Recording) -> None:
    find_block = native.library().cuMemGetAddressRange_v2
    if any(find_block(None, None, ctypes.c_uint64(at)) for at in recording.addresses if at):
        raise RuntimeError(
            "This CUDA graph uses memory that has gone back to the driver, which on a GPU is an "
            "illegal memory access. Keep the graph's inputs alive for as long as it is replayed."
        )
    if recording.has_strays:
        events.record_stray_kernel()
    for step in recording.steps:
        step()
