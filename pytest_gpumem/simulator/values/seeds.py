"""The seed from which the CPU draws an operator's numbers. It follows the CUDA generator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import aliases
from .operators import Arguments

_NEXT_PHILOX_STATE = "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"
# An operator that has one of these, and it is 0 or False, leaves the generator alone.
_SWITCHES = ("dropout", "dropout_p", "train", "training")


class _PhiloxState(ctypes.Structure):
    """What torch hands a captured kernel. Each replay first writes its state at the addresses."""

    _fields_ = (
        ("seed", ctypes.POINTER(ctypes.c_uint64)),
        ("offset", ctypes.POINTER(ctypes.c_uint64)),
        ("offset_in_graph", ctypes.c_uint32),  # or the low half, where it has 64 bits
        ("rest", ctypes.c_uint32 * 3),
    )


def of_next_draw(arguments: Arguments) -> int | None:
    """Call it before the native kernel, which advances the generator."""
    generator = _generator(arguments)
    return generator and _mix(generator.initial_seed(), generator.get_offset())


def of_captured_draw(arguments: Arguments, offsets: dict[int, int]) -> Callable[[], int] | None:
    """Call it after the native kernel. The result gives, in a replay, the seed of the eager call.

    `offsets` has, for each generator, how far this graph's earlier operators have advanced it.
    """
    tensors = aliases.tensors_in(list(arguments.values()))
    draws = all(arguments.get(name) not in (0, False) for name in _SWITCHES)
    if not (draws and all(t.numel() for t in tensors[:1]) and (generator := _generator(arguments))):
        return None
    state = _next_philox_state()(generator._cdata, 0)
    key = ctypes.addressof(state.offset.contents)
    start, offsets[key] = offsets.get(key, 0), state.offset_in_graph
    return lambda: _mix(state.seed[0], state.offset[0] + start)


def _mix(seed: int, offset: int) -> int:
    return hash((seed, offset)) % 2**32


def _generator(arguments: Arguments) -> Any:
    generator = arguments.get("generator")
    if generator is None:
        tensors = aliases.tensors_in(list(arguments.values()))
        device = next((t.device.index for t in tensors if t.is_cuda), None)
        generator = torch.cuda.default_generators[
            torch.cuda.current_device() if device is None else device
        ]
    return generator if generator.device.type == "cuda" else None


@functools.cache
def _next_philox_state() -> Any:
    """Python cannot ask a generator for its offset during a capture."""
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
    function = library[_NEXT_PHILOX_STATE]
    function.restype, function.argtypes = _PhiloxState, [ctypes.c_void_p, ctypes.c_uint64]
    return function
