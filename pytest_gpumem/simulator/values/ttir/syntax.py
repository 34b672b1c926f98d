"""Parse TTIR, which has one operation a line, as in `%p = tt.addptr %base, %i : ...`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

DTYPES = {
    "i1": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}

_STRING = re.compile(r'"([^"]*)"')
_LOCATION = re.compile(r" ?loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_ATTRIBUTES = re.compile(r"\{[^{}]*\}")
_NAME = re.compile(r"%[\w.$-]+(?:#\d+)?")
_ASSIGNMENT = re.compile(rf"({_NAME.pattern}) = ({_NAME.pattern})")
_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_TYPE = re.compile(r"(?<![\w%.])((?:\d+x)*)(!tt\.ptr<|!tt\.tensordesc<[^>]*>)?([a-z]+\d+\w*)?")


@dataclass(frozen=True, slots=True)
class Type:
    shape: tuple[int, ...]
    element: str
    """For a pointer, the type that it points to."""
    is_pointer: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64 if self.is_pointer else DTYPES[self.element]


@dataclass(slots=True)
class Block:
    parameters: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


Region = dict[str, Block]
"""Blocks by their labels. It is entered at the first."""


@dataclass(slots=True)
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str
    """What follows the name, with its strings emptied."""
    strings: list[str]
    types: list[Type]
    regions: list[Region] = field(default_factory=list)
    size: int = 1
    """The elements in the largest of its types."""

    @property
    def keyword(self) -> str:
        """The word after the name, such as a comparison's `slt`."""
        return self.text.split()[0].rstrip(",")

    def number(self, attribute: str) -> int:
        return int(re.findall(rf"\b{attribute} = (-?\d+)", self.text)[0])

    def walk(self) -> Iterator[Operation]:
        yield self
        for region in self.regions:
            for block in region.values():
                for operation in block.operations:
                    yield from operation.walk()


def entry(region: Region) -> Block:
    return next(iter(region.values()))


def names_in(text: str) -> list[str]:
    return _NAME.findall(text)


def symbol_of(operation: Operation) -> str:
    """The name of a function, or of the one that a call goes to."""
    return str(re.findall(r"@([\w.$]*)", operation.text)[0] or operation.strings[0])


def parse(source: str) -> Operation:
    """Return the module, whose one block holds the functions."""
    outermost = Operation("file", [], [], "", [], [], [{"": Block()}])
    enclosing = [outermost]
    for raw in source.splitlines():
        strings = _STRING.findall(raw)
        # An operation's own name may be in quotes too.
        line = re.sub(r'"(tt\.(?:reduce|scan|map_elementwise))"\(', r"\1(", raw)
        line = _LOCATION.sub("", _STRING.sub('""', line)).partition("//")[0].strip()
        if not line or line.startswith("#"):
            continue
        parent = enclosing[-1]
        if line.startswith("^"):
            _begin_block(parent.regions[-1], line)
        elif line.startswith("}") and line.endswith("{"):  # "} else {" or "} do {"
            parent.regions.append({"": Block()})
        elif line.startswith("}"):
            if line.startswith("})"):
                _set_types(parent, line)
            enclosing.pop()
        else:
            operation = _operation(line, strings)
            next(reversed(parent.regions[-1].values())).operations.append(operation)
            if operation.regions:
                enclosing.append(operation)
    return entry(outermost.regions[0]).operations[0]


def _begin_block(region: Region, line: str) -> None:
    if "" in region and not region[""].operations:
        del region[""]
    region[re.findall(r"\^\w+", line)[0]] = Block(names_in(line))


def _operation(line: str, strings: list[str]) -> Operation:
    ((assigned, name, text),) = _OPERATION.findall(line)
    results = []
    for result, count in re.findall(rf"({_NAME.pattern})(?::(\d+))?", assigned):
        results += [f"{result}#{i}" for i in range(int(count))] if count else [result]
    operation = Operation(name, results, names_in(text), text, strings, [])
    _set_types(operation, text)
    if text.endswith("{"):
        parameters = [inner for inner, _ in _ASSIGNMENT.findall(text)]
        if name == "tt.func":
            parameters = operation.operands
        operation.operands = [each for each in operation.operands if each not in parameters]
        operation.regions.append({"": Block(parameters)})
    return operation


def _set_types(operation: Operation, text: str) -> None:
    signature = _ATTRIBUTES.sub("", text).partition(":")[2]
    operation.types = [
        Type(tuple(map(int, sizes.split("x")[:-1])), element, bool(pointer))
        for sizes, pointer, element in _TYPE.findall(signature)
        if element or pointer
    ]
    operation.size = max((math.prod(each.shape) for each in operation.types), default=1)
