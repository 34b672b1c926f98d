"""Nothing computes a Triton kernel, so the tensors that it would write become unknown.

The stand-in counts each launch as a stray kernel. If Triton or Inductor changes beyond what this
module knows, that note remains.
"""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pytest_gpumem.startup import patches

from . import aliases, graphs

_INDUCTORS_INPUT = re.compile(r"in_ptr\d+|arg_\w+")

# Triton's intermediate form has one operation a line, as in `%p = tt.addptr %base, %offset : ...`.
_OPERATION = re.compile(r'\s*(?:(%[^=]*)= )?"?(\w+\.\w+)(.*)')
_NAME = re.compile(r"%[\w.$-]+")
_READS = {"tt.load", "tt.descriptor_load"}
_DERIVES_POINTER = re.compile(
    r"tt\.(addptr|advance|bitcast|broadcast|expand_dims|make_tensor_\w+|reshape|splat|trans)"
)


def adapt_triton() -> None:
    def written(function: Any, args: Any, kwargs: Any, compiled: Any) -> list[torch.Tensor]:
        if kwargs.get("warmup"):
            return []
        given = dict(zip(function.arg_names, args, strict=False)) | kwargs
        tensors = _tensors([given.get(name) for name in function.arg_names])
        writes = _writes_by_pointer(getattr(compiled, "asm", {}).get("ttir", ""))
        return list(itertools.compress(tensors, writes)) if len(writes) == len(tensors) else tensors

    _after_launch(getattr(sys.modules["triton.runtime.jit"], "JITFunction", None), written)


def adapt_inductor() -> None:
    def written(tuner: Any, args: Any, kwargs: Any, _: Any) -> list[torch.Tensor]:
        named = itertools.zip_longest(tuner.triton_meta["signature"], args, fillvalue="")
        return _tensors(
            arg
            for name, arg in named
            if name in tuner.mutated_arg_names or not _INDUCTORS_INPUT.fullmatch(name)
        )

    module = sys.modules["torch._inductor.runtime.triton_heuristics"]
    _after_launch(getattr(module, "CachingAutotuner", None), written)


def _after_launch(launcher: Any, written: Callable[..., list[torch.Tensor]]) -> None:
    if not (run := getattr(launcher, "run", None)):
        return

    @functools.wraps(run)
    def run_and_note(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = run(self, *args, **kwargs)
        with aliases.plain_torch():
            try:
                outputs = written(self, args, kwargs, result)
            except (AttributeError, KeyError):
                outputs = _tensors([*args, *kwargs.values()])
            for tensor in outputs:
                graphs.written_by_stray_kernel(tensor)
        return result

    patches.SIMULATED_CUDA.replace(launcher, "run", run_and_note)


def _tensors(args: Iterable[Any]) -> list[torch.Tensor]:
    """Triton's descriptors and reinterpreted tensors keep theirs in `base`."""
    return aliases.tensors_in([getattr(arg, "base", arg) for arg in args])


@functools.lru_cache(maxsize=256)
def _writes_by_pointer(program: str) -> list[bool]:
    """For each pointer that the kernel takes, whether it may be used for more than loading."""
    header = re.search(r"tt\.func public .*", program)
    if not header:
        return []
    pointers = re.findall(rf"({_NAME.pattern}): !tt\.ptr", header[0])
    origins = {pointer: {pointer} for pointer in pointers}
    yielded: set[str] = set()  # any of these may be the result of a loop or a branch
    written: set[str] = set()

    def origins_of(names: Iterable[str]) -> set[str]:
        return {pointer for name in names for pointer in origins.get(name, ())}

    for line in program[header.end() :].splitlines():
        match = _OPERATION.match(line)
        if not match or match[2] in _READS or not re.search(r"!tt\.(ptr|tensordesc)", line):
            continue
        results, kind, operands = _NAME.findall(match[1] or ""), match[2], _NAME.findall(match[3])
        if kind in ("scf.for", "scf.if"):
            for inner, outer in re.findall(rf"({_NAME.pattern}) = ({_NAME.pattern})", match[3]):
                origins[inner] = origins_of([outer])
            origins.update(dict.fromkeys(results, yielded))
        elif kind == "scf.yield":
            yielded |= origins_of(operands)
        elif _DERIVES_POINTER.fullmatch(kind):
            origins.update(dict.fromkeys(results, origins_of(operands[:1])))
        else:
            written |= origins_of(operands[:1] if re.search("store|atomic", kind) else operands)
    return [pointer in written for pointer in pointers]
