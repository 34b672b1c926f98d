"""Sizes and allowances, as people write and read them."""

from __future__ import annotations

import numbers
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fractions import Fraction

KiB, MiB, GiB, TiB = (1 << shift for shift in (10, 20, 30, 40))

Size = int | str

_LARGEST = 1 << 62  # the most that a results file holds

_BINARY_UNITS = {"TiB": TiB, "GiB": GiB, "MiB": MiB, "KiB": KiB}
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12} | {
    name.lower(): factor for name, factor in _BINARY_UNITS.items()
}
_QUANTITY = r"\s*([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})\s*([a-z]*|%)\s*"
_SIZE_FORMS = (
    "a whole number of bytes, or text such as '1.5 GiB' or '300MB' "
    "(B, KiB, MiB, GiB, TiB, or decimal kB, MB, GB, TB)"
)


def parse_size(value: object) -> int:
    """Return `value` in bytes, or raise a ValueError that lists the valid forms."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        # 1.1 * 2**30 is a size; a bare 1.5 is someone who forgot the unit.
        if 0 <= value < _LARGEST and (value % 1 == 0 or value > KiB):  # type: ignore[operator]
            return int(value)  # type: ignore[call-overload, no-any-return]
    elif quantity := _quantity(value):
        number, factor = quantity[0], _UNITS.get(quantity[1])
        if factor and (factor > 1 or number.denominator == 1) and number * factor < _LARGEST:
            return int(number * factor)
    raise ValueError(f"{value!r} is not a size; give {_SIZE_FORMS}")


def format_size(size: int | None) -> str:
    """Return `size` in binary units; an unknown size reads "not measured"."""
    if size is None:
        return "not measured"
    for name, factor in _BINARY_UNITS.items():
        if abs(size) >= factor:
            return f"{size / factor:.2f} {name}"
    return f"{size} B"


def format_exact(size: int) -> str:
    """Like `format_size`, with the bytes too: a one-byte breach must not read as a tie."""
    return format_size(size) if abs(size) < KiB else f"{format_size(size)} ({size:,} B)"


def percentage(new: int, old: int) -> str:
    """Such as " (+12.5%)". Nothing for a rise of tenfold or more, where the sizes say it better."""
    return f" ({(new - old) / old:+.1%})" if old > 0 and abs(new) < 10 * old else ""


@dataclass(frozen=True)
class Allowance:
    """How far a figure may stray: the larger of a size and a percentage of its reference."""

    size: int = 0
    percent: Fraction | int = 0

    @classmethod
    def parse(cls, value: object) -> Allowance:
        if (quantity := _quantity(value)) and quantity[1] == "%":
            return cls(percent=quantity[0])
        try:
            return cls(size=parse_size(value))
        except ValueError:
            raise ValueError(
                f"{value!r} is not a size or a percentage; give '5%', {_SIZE_FORMS}"
            ) from None

    def of(self, reference: int) -> int:
        numerator, denominator = self.percent.as_integer_ratio()  # a Fraction's own sums are slow
        return max(self.size, abs(reference) * numerator // (100 * denominator))


DEFAULT_TOLERANCE = Allowance(size=MiB, percent=2)


def _quantity(value: object) -> tuple[Fraction, str] | None:
    """The number in some text, and its unit in lower case."""
    from fractions import Fraction  # here, since every pytest run imports this module

    match = re.fullmatch(_QUANTITY, value.lower()) if isinstance(value, str) else None
    return (Fraction(match[1]), match[2]) if match else None
