"""The operations that work on each element alone.

TTIR's integers have no sign: each operation says how it reads them. They are kept as torch's
signed types, and go through NumPy where torch has no unsigned arithmetic.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import math_library
from .errors import NotComputable
from .syntax import DTYPES, Operation

Function = Callable[..., Tensor]

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The integer type of each size in bytes."""

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_COMPARISONS = {name: getattr(torch, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def select(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    if chosen.dtype in _FLOAT8:
        bits = torch.where(condition, chosen.view(torch.int8), other.view(torch.int8))
        return bits.view(chosen.dtype)
    return torch.where(condition, chosen, other)


def _signed(x: Tensor) -> Tensor:
    """As a signed number of one bit, true is -1."""
    return -x.to(torch.int8) if x.dtype == torch.bool else x


def _in_numpy(function: Callable[..., Any], sign: str) -> Function:
    """NumPy also divides by zero without raising, as masked elements often do."""

    def run(*operands: Tensor) -> Tensor:
        dtype = operands[0].dtype
        if dtype == torch.bool:
            operands = tuple(_signed(x) if sign == "i" else x.to(torch.int8) for x in operands)
        arrays = [x.numpy().view(f"{sign}{dtype.itemsize}") for x in operands]
        with np.errstate(all="ignore"):
            result = function(*arrays)
        if result.dtype == bool:
            return torch.from_numpy(result)
        return _truncate(torch.from_numpy(result.view(f"i{dtype.itemsize}")), dtype)

    return run


def _wrapping(function: Function) -> Function:
    def run(a: Tensor, b: Tensor) -> Tensor:
        return _truncate(function(_signed(a), _signed(b)), a.dtype)

    return run


def _truncate(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x & 1).bool() if dtype == torch.bool and x.dtype != dtype else x.to(dtype)


def _high_half_of_product(a: Any, b: Any) -> Any:
    wide = np.uint64 if a.itemsize < 8 else object
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


def _from_unsigned(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == torch.int64:
        return x.view(torch.uint64).to(dtype)
    return (x if x.dtype == torch.bool else x.long() & 256**x.itemsize - 1).to(dtype)


def _to_integer(x: Tensor, dtype: torch.dtype, *, signed: bool) -> Tensor:
    """A GPU gives the nearest integer that fits, and 0 for NaN."""
    if dtype == torch.bool:
        return x.double().trunc() != 0
    end = 2 ** (8 * dtype.itemsize - signed)
    x = x.double().nan_to_num(0).clamp(-float(end) * signed, float(end))
    too_large = x >= float(end)
    integers = x.masked_fill(too_large, 0).to(torch.int64 if signed else torch.uint64)
    return integers.view(torch.int64).masked_fill(too_large, end - 1 if signed else -1).to(dtype)


def _to_float(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in _FLOAT8:  # a GPU gives the largest finite value in place of an overflow
        x = x.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _to_float_towards_zero(x: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = _to_float(x, dtype)
    rounded_up = nearest.double().abs() > x.double().abs()
    bits = BITS[dtype.itemsize]
    return (nearest.view(bits) - rounded_up.to(bits)).view(dtype)


_CASTS: dict[str, Callable[[Tensor, torch.dtype], Tensor]] = {
    "arith.extsi": lambda x, dtype: _signed(x).to(dtype),
    "arith.sitofp": lambda x, dtype: _signed(x).to(dtype),
    "arith.extui": _from_unsigned,
    "arith.uitofp": _from_unsigned,
    "arith.trunci": _truncate,
    "arith.fptosi": lambda x, dtype: _to_integer(x, dtype, signed=True),
    "arith.fptoui": lambda x, dtype: _to_integer(x, dtype, signed=False),
    **dict.fromkeys(("arith.extf", "arith.truncf", "tt.fp_to_fp"), _to_float),
    **dict.fromkeys(
        ("arith.bitcast", "tt.bitcast", "tt.int_to_ptr", "tt.ptr_to_int"),
        lambda x, dtype: x.view(dtype),
    ),
}

FUNCTIONS: dict[str, Function] = {
    "arith.addf": torch.add,
    "arith.subf": torch.sub,
    "arith.mulf": torch.mul,
    "arith.divf": torch.div,
    "arith.remf": torch.fmod,
    "arith.negf": torch.neg,
    "arith.maximumf": torch.maximum,
    "arith.minimumf": torch.minimum,
    "arith.maxnumf": torch.fmax,
    "arith.minnumf": torch.fmin,
    "arith.addi": _wrapping(torch.add),
    "arith.subi": _wrapping(torch.sub),
    "arith.muli": _wrapping(torch.mul),
    "arith.maxsi": _wrapping(torch.maximum),
    "arith.minsi": _wrapping(torch.minimum),
    "arith.shli": _wrapping(torch.bitwise_left_shift),
    "arith.shrsi": _wrapping(torch.bitwise_right_shift),
    "arith.andi": torch.bitwise_and,
    "arith.ori": torch.bitwise_or,
    "arith.xori": torch.bitwise_xor,
    "arith.divsi": _in_numpy(lambda a, b: (a - np.fmod(a, b)) // b, "i"),
    "arith.remsi": _in_numpy(np.fmod, "i"),
    "arith.divui": _in_numpy(np.floor_divide, "u"),
    "arith.remui": _in_numpy(np.remainder, "u"),
    "arith.maxui": _in_numpy(np.maximum, "u"),
    "arith.minui": _in_numpy(np.minimum, "u"),
    "arith.shrui": _in_numpy(np.right_shift, "u"),
    "arith.select": select,
    "math.absf": torch.abs,
    "math.absi": torch.abs,
    "tt.mulhiui": _in_numpy(_high_half_of_product, "u"),
    "tt.precise_divf": torch.div,
    "tt.precise_sqrt": torch.sqrt,
}
_UNSIGNED_COMPARISONS = {
    "ult": np.less, "ule": np.less_equal, "ugt": np.greater, "uge": np.greater_equal
}  # fmt: skip


def function_for(operation: Operation) -> Function:
    name = operation.name
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if name in _CASTS:
        cast = _to_float_towards_zero if "= rtz" in operation.text else _CASTS[name]
        dtype = operation.types[-1].dtype
        return lambda x: cast(x, dtype)
    if name == "arith.constant":
        value = _constant(operation)
        return lambda: value
    if name == "arith.cmpi":
        return _integer_comparison(operation.keyword)
    if name == "arith.cmpf":
        return _float_comparison(operation.keyword)
    if name == "tt.clampf":
        if "propagateNan = all" in operation.text:
            return torch.clamp
        return lambda x, low, high: torch.fmin(torch.fmax(x, low), high)
    if name == "tt.addptr":
        step = DTYPES[operation.types[0].element].itemsize
        return lambda pointer, offset: torch.add(pointer, offset.long(), alpha=step)
    if name.startswith("math."):
        return math_library.find(name.removeprefix("math."), operation.types[-1].dtype)
    if name == "tt.extern_elementwise":
        symbol = next(text for text in reversed(operation.strings) if text)
        return math_library.find(symbol, operation.types[-1].dtype)
    raise NotComputable("inline assembly" if name == "tt.elementwise_inline_asm" else name)


def _constant(operation: Operation) -> Tensor:
    literal = re.sub("dense<(.*)>", r"\1", operation.keyword)
    if not operation.types:  # a lone true or false has no type written
        return torch.tensor([literal == "true"], device="cpu")
    (kind,) = operation.types
    if literal in ("true", "false"):
        value = torch.tensor(literal == "true", device="cpu")
    elif not kind.dtype.is_floating_point:
        value = torch.tensor(int(literal), device="cpu").to(kind.dtype)
    elif literal.startswith("0x"):  # infinities and NaNs are written as their bits
        bits = bytearray(int(literal, 16).to_bytes(kind.dtype.itemsize, "little"))
        value = torch.frombuffer(bits, dtype=kind.dtype)
    else:
        value = torch.tensor(float(literal), dtype=torch.float64, device="cpu").to(kind.dtype)
    return value.reshape([1] * (1 + len(kind.shape)))


def _integer_comparison(predicate: str) -> Function:
    if predicate in _UNSIGNED_COMPARISONS:
        return _in_numpy(_UNSIGNED_COMPARISONS[predicate], "u")
    compare = _COMPARISONS[predicate[-2:]]
    return lambda a, b: compare(_signed(a), _signed(b))


def _float_comparison(predicate: str) -> Function:
    """If either side is NaN, a predicate that starts with o is false, and one with u is true."""

    def unordered(a: Tensor, b: Tensor) -> Tensor:
        return a.isnan() | b.isnan()

    if predicate in ("ord", "uno"):
        return lambda a, b: unordered(a, b) == (predicate == "uno")
    compare: Function = _COMPARISONS[predicate[1:]]
    if predicate == "one":
        return lambda a, b: compare(a, b) & ~unordered(a, b)
    if predicate[0] == "o" or predicate == "une":
        return compare
    return lambda a, b: compare(a, b) | unordered(a, b)
