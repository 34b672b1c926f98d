"""Run many of a launch's programs at once.

A value is a tensor whose first dimension is the program, followed by those of its block. Any of
them has size 1 where the value does not vary along it. Programs that branch apart all compute both
sides, and `active`, one flag a program, says whose loads, stores and results count.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import arithmetic, descriptors, shaping
from .errors import KernelAssertion, NotComputable, TooMuchWork
from .kernel import Kernel, waits_for_others
from .memory import Memory
from .shaping import with_rank
from .syntax import DTYPES, Block, Operation, Region, entry, names_in, symbol_of

Grid = tuple[int, int, int]

# Enough to make Python's cost per operation small, and few enough to stay in the CPU's cache.
_ELEMENTS_AT_ONCE = 1 << 17
# The value limit counts the FLOP of matrix products, which a CPU does much faster than this does.
_FLOPS_PER_ELEMENT = 32
_ELEMENTS_PER_STEP = 2048  # what Python's own cost is worth
_LONGEST_WAIT = 1000

_WITHOUT_EFFECT = ("gpu.barrier", "llvm.intr.assume", "tt.print", "ttg.barrier")
_ATOMICS = {
    "add": "addi", "fadd": "addf", "and": "andi", "or": "ori", "xor": "xori",
    "max": "maxsi", "min": "minsi", "umax": "maxui", "umin": "minui",
}  # fmt: skip


def run(kernel: Kernel, grid: Grid, arguments: Sequence[float], memory: Memory, flops: int) -> None:
    """Run the whole grid, or give up as soon as it is seen to need more than `flops`."""
    values = [
        torch.tensor([number], dtype=torch.float64, device="cpu").to(kind.dtype)
        if kind.dtype.is_floating_point
        else torch.tensor([(int(number) + 2**63) % 2**64 - 2**63], device="cpu").to(kind.dtype)
        for number, kind in zip(arguments, kernel.main.types, strict=True)
    ]
    programs = math.prod(grid)
    at_once = 1 if kernel.takes_turns else max(1, _ELEMENTS_AT_ONCE // kernel.largest_block)
    functions: dict[int, Callable[..., Any]] = {}
    spent = 0
    for first in range(0, programs, at_once):
        numbers = torch.arange(first, min(first + at_once, programs), device="cpu")
        batch = _Batch(kernel, grid, numbers, memory, functions, flops - spent)
        batch.enter(kernel.main.regions[0], values, torch.tensor([True], device="cpu"))
        spent += batch.spent
        if spent * programs > flops * (first + len(numbers)):
            raise TooMuchWork


class _Batch:
    def __init__(
        self,
        kernel: Kernel,
        grid: Grid,
        numbers: Tensor,
        memory: Memory,
        functions: dict[int, Callable[..., Any]],
        flops: int,
    ) -> None:
        self._kernel, self._grid, self._numbers, self._memory = kernel, grid, numbers, memory
        self._functions = functions
        self._flops = flops
        self._values: dict[str, Any] = {}
        self.spent = 0

    def enter(self, region: Region, arguments: Sequence[Any], active: Tensor) -> Sequence[Any]:
        return self._run_from(entry(region), region, arguments, active)

    def _run_from(
        self, block: Block, region: Region, arguments: Sequence[Any], active: Tensor
    ) -> Sequence[Any]:
        values = self._values
        values.update(zip(block.parameters, arguments, strict=True))
        for operation in block.operations:
            self._count(operation)
            name, operands = operation.name, [values[each] for each in operation.operands]
            if name.endswith((".yield", ".return", ".condition")):
                return operands
            if name in ("cf.br", "cf.cond_br"):
                return self._jump(operation, region, operands, active)
            if method := _METHODS.get(name):
                results = method(self, operation, active, *operands)
            elif name in _WITHOUT_EFFECT:
                continue
            else:
                results = self._function_for(operation)(*operands)
            if not isinstance(results, (list, tuple)):
                results = [results]
            values.update(zip(operation.results, results, strict=False))
        return []

    def _function_for(self, operation: Operation) -> Callable[..., Any]:
        if id(operation) not in self._functions:
            shape = shaping.FUNCTIONS.get(operation.name)
            function = partial(shape, operation) if shape else arithmetic.function_for(operation)
            self._functions[id(operation)] = function
        return self._functions[id(operation)]

    def _count(self, operation: Operation) -> None:
        programs = len(self._numbers)
        self.spent += _FLOPS_PER_ELEMENT * max(_ELEMENTS_PER_STEP, programs * operation.size)
        if operation.name == "tt.dot":
            left, right = operation.types[:2]
            self.spent += 2 * programs * math.prod(left.shape) * right.shape[-1]
        if self.spent > self._flops:
            raise TooMuchWork

    # Control flow.

    def _jump(
        self, operation: Operation, region: Region, operands: list[Tensor], active: Tensor
    ) -> Sequence[Any]:
        """Only an early return makes these, so they never loop."""
        paths = [
            partial(
                self._run_from, region[label], region, [self._values[n] for n in names_in(rest)]
            )
            for label, rest in re.findall(r"(\^\w+)([^^]*)", operation.text)
        ]
        return paths[0](active) if len(paths) == 1 else _either(operands[0], active, *paths)

    def _if(self, operation: Operation, active: Tensor, condition: Tensor) -> Sequence[Any]:
        sides = [partial(self.enter, region, []) for region in operation.regions]
        return _either(condition, active, sides[0], sides[1] if sides[1:] else lambda _: [])

    def _for(self, operation: Operation, active: Tensor, *operands: Tensor) -> Sequence[Any]:
        counter, stop, step = operands[:3]
        carried: Sequence[Any] = operands[3:]
        while (active := active & (counter < stop)).any():
            yielded = self.enter(operation.regions[0], [counter, *carried], active)
            carried, counter = _merge(active, yielded, carried), counter + step
        return carried

    def _while(self, operation: Operation, active: Tensor, *carried: Any) -> Sequence[Any]:
        before, after = operation.regions
        results: Sequence[Any] | None = None
        rounds = 0
        while True:
            again, *passed = self.enter(before, carried, active)
            results = passed if results is None else _merge(active, passed, results)
            if not (active := active & again).any():
                return results
            carried = tuple(self.enter(after, passed, active))
            rounds += 1
            # Programs run in order, so one that waits for a later one would wait for ever.
            if rounds == _LONGEST_WAIT and waits_for_others(operation):
                raise NotComputable("programs that wait for each other")

    def _call(self, operation: Operation, active: Tensor, *arguments: Any) -> Sequence[Any]:
        callers, self._values = self._values, {}
        function = self._kernel.functions[symbol_of(operation)]
        results = self.enter(function.regions[0], arguments, active)
        self._values = callers
        return results

    def _combine(self, operation: Operation, active: Tensor, *operands: Tensor) -> list[Tensor]:
        def combine(left: Sequence[Tensor], right: Sequence[Tensor]) -> Sequence[Tensor]:
            return self.enter(operation.regions[0], [*left, *right], active)

        fold = shaping.reduce if operation.name == "tt.reduce" else shaping.scan
        return fold(operation, operands, combine)

    def _program_id(self, operation: Operation, active: Tensor) -> Tensor:
        axis = "xyz".index(operation.keyword)
        return (self._numbers // math.prod(self._grid[:axis]) % self._grid[axis]).int()

    def _program_count(self, operation: Operation, active: Tensor) -> Tensor:
        return torch.tensor(
            [self._grid["xyz".index(operation.keyword)]], dtype=torch.int32, device="cpu"
        )

    def _assert(self, operation: Operation, active: Tensor, holds: Tensor) -> None:
        if (with_rank(active, holds.dim()) & ~holds).any():
            raise KernelAssertion(operation.strings[0])

    # Memory.

    def _load(
        self,
        operation: Operation,
        active: Tensor,
        pointers: Tensor,
        mask: Tensor | None = None,
        other: Tensor | None = None,
    ) -> Tensor:
        dtype = DTYPES[operation.types[0].element]
        loaded = self._memory.load(pointers, _allowed(active, pointers, mask), dtype)
        if mask is None:
            return loaded
        return arithmetic.select(mask, loaded, loaded.new_zeros(()) if other is None else other)

    def _store(
        self,
        operation: Operation,
        active: Tensor,
        pointers: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
    ) -> None:
        self._memory.store(pointers, _allowed(active, pointers, mask), values)

    def _atomic(self, operation: Operation, active: Tensor, *operands: Tensor) -> Tensor | None:
        pointers, *given = operands
        kind = "cas" if operation.name == "tt.atomic_cas" else operation.keyword
        mask = given.pop() if kind != "cas" and len(given) == 2 else None
        # Every program and every element acts, even where all have the same operands.
        shape = (len(self._numbers), *operation.types[0].shape)
        allowed = _allowed(active, pointers, mask).expand(shape)
        pointers, *given = (x.expand(shape)[allowed] for x in (pointers, *given))
        if kind in ("add", "fadd") and not self._kernel.used.intersection(operation.results):
            self._memory.add(pointers, *given)
            return None
        old = self._memory.update(pointers, _atomic_change(kind), *given)
        return old.new_zeros(shape).masked_scatter_(allowed, old)

    def _describe(self, operation: Operation, active: Tensor, *operands: Tensor) -> object:
        return descriptors.make(operation, *operands)

    def _load_block(
        self, operation: Operation, active: Tensor, source: descriptors.Descriptor, *corner: Tensor
    ) -> Tensor:
        pointers, inside = source.block_at(*corner)
        loaded = self._memory.load(pointers, _allowed(active, pointers, inside), source.dtype)
        padded = arithmetic.select(
            inside, loaded, torch.tensor(source.padding, device="cpu").to(source.dtype)
        )
        return padded.reshape(-1, *operation.types[-1].shape)

    def _store_block(
        self, operation: Operation, active: Tensor, target: descriptors.Descriptor, *rest: Tensor
    ) -> None:
        pointers, inside = target.block_at(*rest[:-1])
        values = shaping.in_full(rest[-1], operation.types[-1]).reshape(-1, *target.block)
        self._memory.store(pointers, _allowed(active, pointers, inside), values)


_METHODS: dict[str, Callable[..., Any]] = {
    "scf.if": _Batch._if,
    "scf.for": _Batch._for,
    "scf.while": _Batch._while,
    "tt.call": _Batch._call,
    "tt.reduce": _Batch._combine,
    "tt.scan": _Batch._combine,
    "tt.get_program_id": _Batch._program_id,
    "tt.get_num_programs": _Batch._program_count,
    "tt.assert": _Batch._assert,
    "tt.load": _Batch._load,
    "tt.store": _Batch._store,
    "tt.atomic_rmw": _Batch._atomic,
    "tt.atomic_cas": _Batch._atomic,
    "tt.make_tensor_descriptor": _Batch._describe,
    "tt.descriptor_load": _Batch._load_block,
    "tt.descriptor_store": _Batch._store_block,
}

_Path = Callable[[Tensor], Sequence[Any]]


def _either(condition: Tensor, active: Tensor, if_true: _Path, if_false: _Path) -> Sequence[Any]:
    if condition.dim() > 1:  # within a reduction, where each pair of elements has its own
        return _merge(condition, if_true(active), if_false(active))
    taken, not_taken = active & condition, active & ~condition
    if not not_taken.any():
        return if_true(taken)
    if not taken.any():
        return if_false(not_taken)
    return _merge(condition, if_true(taken), if_false(not_taken))


def _merge(chosen: Tensor, these: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    if chosen.all():
        return these
    return [
        arithmetic.select(chosen if chosen.dim() > 1 else with_rank(chosen, a.dim()), a, b)
        for a, b in zip(these, others, strict=True)
    ]


def _allowed(active: Tensor, pointers: Tensor, mask: Tensor | None) -> Tensor:
    active = with_rank(active, pointers.dim())
    return active if mask is None else active & mask


def _atomic_change(kind: str) -> Callable[..., Tensor]:
    if kind == "exch":
        return lambda old, new: new
    if kind == "cas":
        bits = arithmetic.BITS

        def swap(old: Tensor, expected: Tensor, new: Tensor) -> Tensor:
            same = old.view(bits[old.itemsize]) == expected.view(bits[old.itemsize])
            return arithmetic.select(same, new, old)

        return swap
    return arithmetic.FUNCTIONS[f"arith.{_ATOMICS[kind]}"]
