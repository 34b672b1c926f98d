"""Give the tensors that a Triton kernel writes their values, or set them unknown."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from pytest_gpumem.data.sizes import MiB

from . import aliases, blocks, events, graphs, unknowns
from .aliases import storage_address
from .budget import DEFAULT_LIMIT, SMALL, budget, flops_within
from .ttir import batch
from .ttir.errors import KernelAssertion, NotComputable, TooMuchWork
from .ttir.kernel import Kernel
from .ttir.memory import Memory

# What a kernel raises here when it is of a form that the interpreter has not met.
_FAILURES = (RuntimeError, ValueError, LookupError, TypeError, AttributeError)
# Guessing is for bookkeeping, which is quick. It also ends a loop that zeros have made endless.
_GUESSING_LIMIT = 64 * MiB


@dataclass(frozen=True)
class Launch:
    name: str
    kernel: Kernel
    grid: batch.Grid
    arguments: Sequence[torch.Tensor | float]
    """One for each of the kernel's parameters."""

    def settle(self) -> None:
        """Compute it now or, during a capture, at each replay."""
        if not math.prod(self.grid):
            return
        if not graphs.capturing():
            self._compute_or_skip()
            return
        views = [graphs.view_for_replays(argument) for argument in self.arguments]
        graphs.at_each_replay(replace(self, arguments=views)._compute_or_skip)

    def _compute_or_skip(self) -> None:
        inputs, outputs = self._tensors(self.kernel.reads), self._tensors(self.kernel.writes)
        largest = max((tensor.nbytes for tensor in inputs + outputs), default=0)
        if any(map(unknowns.is_unknown, inputs)) and not _has_guessed_floats(inputs, outputs):
            self._guess_or_skip(outputs)
        elif largest <= SMALL:
            self._compute(outputs, max(budget.limit, DEFAULT_LIMIT))
        elif budget.allows(largest, 0):
            self._compute(outputs, budget.limit)
        else:
            self._guess_or_skip(outputs)

    def _tensors(self, chosen: list[bool]) -> list[torch.Tensor]:
        return aliases.tensors_in(list(itertools.compress(self.arguments, chosen)))

    def _compute(self, outputs: list[torch.Tensor], limit: int) -> None:
        memory = self._memory()
        for tensor in filter(unknowns.is_unknown, outputs):
            memory.watch(tensor)
        if not self._run(memory, limit, trusted=True):
            self._skip(outputs, memory, finished=False)
        elif memory.read_unknown:  # guesses, or junk through a table of pointers
            self._skip(outputs, memory, finished=True)
        else:
            for tensor in filter(memory.overwrote, outputs):
                unknowns.prepare_overwrite(tensor)

    def _guess_or_skip(self, outputs: list[torch.Tensor]) -> None:
        """Servers count tokens in such kernels, and would spin for ever on a count of zero."""
        integers = [tensor for tensor in outputs if not tensor.is_floating_point()]
        programs = math.prod(self.grid)
        is_light = programs * self.kernel.largest_block <= SMALL
        is_light &= programs == 1 or not self.kernel.takes_turns  # those run one at a time
        memory, finished = self._memory(), False
        if is_light and (integers or self.kernel.writes_through_tables):
            for tensor in outputs:
                if tensor.is_floating_point():
                    unknowns.set_unknown(tensor, fresh=False)
                elif unknowns.is_junk(tensor) and tensor.nbytes <= SMALL:
                    aliases.on_host(tensor).zero_()
                    unknowns.set_unknown(tensor, fresh=False, guessed=True)
            for tensor in integers:
                unknowns.carry_out_fill(tensor)
            finished = self._run(memory, _GUESSING_LIMIT, trusted=False)
        self._skip(outputs, memory, finished=finished)

    def _run(self, memory: Memory, limit: int, *, trusted: bool) -> bool:
        """Whether it ran to its end. With inputs not `trusted`, a fault may not be its own."""
        numbers = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in self.arguments]
        try:
            batch.run(self.kernel, self.grid, numbers, memory, flops_within(limit))
        except TooMuchWork:
            return False
        except (KernelAssertion, NotComputable, *_FAILURES) as error:
            failure, message = type(error), str(error)
        else:
            return True
        if not trusted or memory.read_unknown:
            return False
        if failure is KernelAssertion:
            raise RuntimeError(f"device-side assertion in Triton kernel {self.name}: {message}")
        record_not_computed(self.name, message if failure is NotComputable else "an unknown form")
        return False

    def _skip(self, outputs: list[torch.Tensor], memory: Memory, *, finished: bool) -> None:
        events.record(events.VALUES_SKIPPED)
        for tensor in outputs:
            from_junk = tensor.is_floating_point() and memory.read_junk
            guessed = finished and not (from_junk or unknowns.is_junk(tensor))
            unknowns.set_unknown(tensor, fresh=False, guessed=guessed)
            if not tensor.is_cuda:
                events.record_read(unknown=True)
        if not self.kernel.writes_through_tables:
            return
        given = set(map(storage_address, outputs))
        for storage in memory.written:
            if storage.start not in given:
                before = unknowns.entries.get(storage.start)
                guessed = finished and (not isinstance(before, unknowns.Unknown) or before.guessed)
                unknowns.entries[storage.start] = unknowns.Unknown(len(storage), guessed)
        if not finished or memory.read_unknown:  # there is no telling where else it would write
            events.record_stray_kernel()

    def _memory(self) -> Memory:
        return Memory(_storage_finder(self.kernel, aliases.tensors_in(self.arguments)))


def record_not_computed(kernel: str, cause: str) -> None:
    events.record_not_computed(f"Triton kernel {kernel} ({cause})")


def _storage_finder(kernel: Kernel, tensors: list[torch.Tensor]) -> Callable[[int], range | None]:
    """Return a function from an address to the storage there, if the kernel may use that."""
    ends: dict[int, int] = {}
    for tensor in tensors:
        if tensor.numel():
            start = storage_address(tensor)
            entry = unknowns.entries.get(start)
            size = aliases.extent(tensor)
            if entry and entry.extent > size and aliases.storage_reaches(tensor, entry.extent):
                size = entry.extent  # a deferred fill is carried out whole
            ends[start] = max(ends.get(start, 0), start + size)
    given = list(itertools.starmap(range, ends.items()))
    has_tables = kernel.reads_tables or kernel.writes_through_tables
    allocated = cache(blocks.of_torch)  # slow to list, and seldom needed

    def find(address: int) -> range | None:
        for storage in given:
            if address in storage:
                return storage
        others = (block for block in allocated() if has_tables or block.start in ends)
        return next((block for block in others if address in block), None)

    return find


def _has_guessed_floats(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    """And no junk, as in a small model whose weights absent ranks would have sent."""
    floats = (tensor for tensor in inputs if tensor.is_floating_point())
    return any(map(unknowns.is_unknown, floats)) and not any(
        map(unknowns.is_junk, inputs + outputs)
    )
