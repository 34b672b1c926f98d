"""How fast a peak grows with a size, and whether a floor or padding only makes it look faster.

A curve is a list of `(size, peak)` points, smallest size first.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Curve = Sequence[tuple[float, int]]

_SLACK = 0.1  # small terms of a higher order bend a straight line a little
_HIGHEST_PLAUSIBLE_ORDER = 3.5
_HIGHEST_ORDER = 16.0

_POINTS_FOR_PADDING = 5
_MISFIT = 1e-4  # peaks are exact, so padding must explain all of a bend, or a curve could pass


class Growth(NamedTuple):
    order: float
    too_fast: bool
    excuse: str | None = None
    """What the curve passes by, if it bends upwards more than the order allows."""
    undecided: bool = False
    """Given the excuse, only two points are left, and a faster growth would fit those too."""


def judge_growth(curve: Curve, max_order: float) -> Growth:
    """Whether a curve of three points or more grows faster than `size ** max_order`."""
    highest = max_order + _SLACK if max_order else 0
    order = order_of_growth(curve)
    if order <= highest:
        return Growth(order, too_fast=False)
    if _has_floor(curve):
        # Under a floor the peak is max(floor, a * x**k), which `c + a * x**k` cannot describe. So
        # fit the last two points alone, with no constant: the lowest order that they allow.
        order = min(order, _fit((0, 0), *curve[-2:]))
        if order <= highest:
            return Growth(
                order, too_fast=False, excuse="a floor at the smaller sizes", undecided=True
            )
    if padding := _padding_behind(curve, max_order):
        name, steps = padding
        return Growth(order, too_fast=False, excuse=f"padding to {name}", undecided=steps < 3)
    return Growth(order, too_fast=True)


def order_of_growth(curve: Curve) -> float:
    """The `k` for which `c + a * x**k` passes through the last three points."""
    return _fit(*curve[-3:]) if curve[-1][1] > curve[-2][1] else 0.0


def _has_floor(curve: Curve) -> bool:
    """Whether the peak takes off, at one of the last two sizes, faster than any tensor grows."""
    if order_of_growth(curve) > _HIGHEST_PLAUSIBLE_ORDER:
        return True
    # A peak that falls is no floor: the first call often builds something once.
    has_not_fallen = len(curve) > 3 and curve[-4][1] <= curve[-3][1]
    return has_not_fallen and order_of_growth(curve[:-1]) > _HIGHEST_PLAUSIBLE_ORDER


def _padding_behind(curve: Curve, max_order: float) -> tuple[str, int] | None:
    """A rounding that gives these peaks with growth within `max_order`, and the sizes it leaves."""
    sizes, peaks = zip(*curve[-_POINTS_FOR_PADDING:], strict=True)
    for name, padded in _paddings(sizes):
        for power in {min(1, max_order), max_order} - {0}:
            if _is_sum([x**power for x in sizes], [x**power for x in padded], peaks):
                return name, len(set(padded))
    return None


def _fit(*points: tuple[float, int]) -> float:
    (x1, y1), (x2, y2), (x3, y3) = points
    if y2 <= y1:
        return _HIGHEST_ORDER
    low, high = 1e-6, _HIGHEST_ORDER
    for _ in range(50):
        order = (low + high) / 2
        expected = ((x3 / x2) ** order - 1) / (1 - (x1 / x2) ** order)
        low, high = (order, high) if expected < (y3 - y2) / (y2 - y1) else (low, order)
    return high


def _paddings(sizes: Sequence[float]) -> Iterator[tuple[str, list[float]]]:
    for block in (2**shift for shift in range(1, int(sizes[-1]).bit_length())):
        yield f"a multiple of {block}", [math.ceil(x / block) * block for x in sizes]
    yield "a power of two", [2 ** math.ceil(math.log2(x)) for x in sizes]


def _is_sum(plain: Sequence[float], padded: Sequence[float], peaks: Sequence[int]) -> bool:
    """Whether `peaks` are `c + a * padded + b * plain`, with none of `a`, `b` and `c` negative."""
    bends, steps = _off_the_chord(plain, peaks), _off_the_chord(plain, padded)
    if not any(steps):
        return False
    a = sum(map(operator.mul, bends, steps)) / math.hypot(*steps) ** 2
    if a <= 0 or math.dist(bends, [a * step for step in steps]) > _MISFIT * math.hypot(*bends):
        return False
    rest = [peak - a * x for peak, x in zip(peaks, padded, strict=True)]
    rise, noise = rest[-1] - rest[0], _MISFIT * (peaks[-1] - peaks[0])
    c = rest[0] - rise * plain[0] / (plain[-1] - plain[0])
    # `b` is one more unknown. With fewer points it would fit any curve, and with a single step
    # it would fit one that takes over from a line.
    b_is_tested = len(peaks) > 3 and len(set(padded)) > 2
    return c >= -noise and -noise <= rise and (b_is_tested or rise <= noise)


def _off_the_chord(xs: Sequence[float], ys: Sequence[float]) -> list[float]:
    """How far each point lies above the line from the first to the last."""
    run, rise = xs[-1] - xs[0], ys[-1] - ys[0]
    return [((y - ys[0]) * run - (x - xs[0]) * rise) / run for x, y in zip(xs, ys, strict=True)]
