"""A parsed kernel, and what can be told about it without running it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable

from .syntax import Operation, entry, names_in, parse, symbol_of

_READS = ("tt.load", "tt.descriptor_load")
_WRITES = ("tt.store", "tt.descriptor_store")
_ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas")
_RETURNS = ("scf.yield", "scf.condition", "tt.return")
_DERIVES_POINTER = (
    "arith.select", "tt.addptr", "tt.bitcast", "tt.broadcast", "tt.expand_dims",
    "tt.make_tensor_descriptor", "tt.reshape", "tt.splat", "tt.trans", "tt.unsplat",
)  # fmt: skip
_FROM_TABLE = "a pointer made from a number"


class Kernel:
    def __init__(self, source: str) -> None:
        module = parse(source)
        functions = entry(module.regions[0]).operations
        self.functions = {symbol_of(function): function for function in functions}
        self.main = next(function for function in functions if function.keyword == "public")
        self.parameters = entry(self.main.regions[0]).parameters
        operations = list(module.walk())
        self.largest_block = max(operation.size for operation in operations)
        self.used = {name for operation in operations for name in operation.operands}
        self.takes_turns = any(map(waits_for_others, operations))

        pointers = _Pointers(self, operations)
        self.reads = [name in pointers.read for name in self.parameters]
        self.writes = [name in pointers.written for name in self.parameters]
        self.reads_tables = _FROM_TABLE in pointers.read
        self.writes_through_tables = _FROM_TABLE in pointers.written


@functools.lru_cache(maxsize=256)
def parsed(source: str) -> Kernel:
    return Kernel(source)


def waits_for_others(operation: Operation) -> bool:
    """Whether it is a loop that another program may have to end, as when it takes a lock."""
    return operation.name == "scf.while" and any(
        inner.name in _ATOMICS or "isVolatile = true" in inner.text for inner in operation.walk()
    )


class _Pointers:
    """Which parameters a kernel may read and write through. When in doubt, it may."""

    def __init__(self, kernel: Kernel, operations: list[Operation]) -> None:
        self._kernel = kernel
        self._sources: dict[str, set[str]] = defaultdict(set)
        self._read: set[str] = set()
        self._written: set[str] = set()
        for operation in operations:
            self._follow(operation)
        self.read, self.written = self._origins(self._read), self._origins(self._written)

    def _follow(self, operation: Operation) -> None:
        name, operands = operation.name, operation.operands
        if name in _READS + _WRITES + _ATOMICS:
            if name not in _WRITES:
                self._read.add(operands[0])
            if name not in _READS:
                self._written.add(operands[0])
        elif name == "tt.int_to_ptr":
            self._sources[operation.results[0]].add(_FROM_TABLE)
        elif name in ("scf.for", "scf.while", "scf.if", "tt.call"):
            self._follow_regions(operation)
        elif name.startswith("cf."):
            self._use_freely(names_in(operation.text.partition("^")[2]))
        elif name in ("tt.func", *_RETURNS) or not any(t.is_pointer for t in operation.types):
            return
        elif name in _DERIVES_POINTER:
            pointers = operands[1:] if name == "arith.select" else operands[:1]
            self._sources[operation.results[0]].update(pointers)
        else:
            self._use_freely(operands)

    def _follow_regions(self, operation: Operation) -> None:
        """Values keep their position as they enter a region, go round it and leave it."""
        regions, given = operation.regions, operation.operands
        if operation.name == "tt.call":
            regions = self._kernel.functions[symbol_of(operation)].regions
        first, last = (entry(region).parameters for region in (regions[0], regions[-1]))
        if operation.name == "scf.for":
            first, given = first[1:], given[3:]  # after the counter, and its bounds
        self._link(first, given)
        for block in (block for region in regions for block in region.values()):
            for end in block.operations[-1:]:
                if end.name == "scf.condition":
                    self._link(last, end.operands[1:])
                    self._link(operation.results, end.operands[1:])
                elif end.name == "scf.yield" and operation.name != "scf.if":
                    self._link(first, end.operands)
                elif end.name in _RETURNS:
                    self._link(operation.results, end.operands)
        if operation.name == "scf.for":
            self._link(operation.results, first)

    def _link(self, names: list[str], sources: list[str]) -> None:
        for name, source in zip(names, sources, strict=False):
            self._sources[name].add(source)

    def _use_freely(self, names: list[str]) -> None:
        self._read.update(names)
        self._written.update(names)

    def _origins(self, names: Iterable[str]) -> set[str]:
        found, waiting = set[str](), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._sources.get(name, ())
        return found
