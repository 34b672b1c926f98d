"""A function measured over a grid of arguments, and what can be asserted of the outcome."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import pytest

from pytest_gpumem.checks import table
from pytest_gpumem.checks.failure import NOTHING, PASSED, Failure, Findings, combined, failed
from pytest_gpumem.checks.keywords import (
    KeywordError,
    did_you_mean,
    parse_keywords,
    parse_number,
)
from pytest_gpumem.checks.order import Curve, judge_growth
from pytest_gpumem.checks.section import SectionId
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.figures import FIGURES, PEAKS
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import SweepData, SweepPoint
from pytest_gpumem.data.secrets import without_secrets
from pytest_gpumem.data.sizes import format_exact, format_size
from pytest_gpumem.measure.measurement import Measurement

if TYPE_CHECKING:
    import pandas

    from pytest_gpumem.api.announcer import Announcer
    from pytest_gpumem.measure.section import OpenSection

_LONGEST_LABEL = 60


class Grid:
    """A sweep's axes. A point is a tuple of indices, since values need not be hashable."""

    def __init__(self, axes: Mapping[str, object]) -> None:
        if not axes:
            raise KeywordError("give at least one axis, such as tokens=[128, 256, 512]")
        self.axes = {name: _values_of(name, values) for name, values in axes.items()}
        self.labels = {name: _labels_of(name, values) for name, values in self.axes.items()}

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*(range(len(values)) for values in self.axes.values()))

    def arguments(self, point: tuple[int, ...]) -> dict[str, Any]:
        return {name: self.axes[name][i] for name, i in zip(self.axes, point, strict=True)}

    def label(self, point: tuple[int, ...], without: str | None = None) -> str:
        pairs = zip(self.axes, point, strict=True)
        return ",".join(f"{name}={self.labels[name][i]}" for name, i in pairs if name != without)

    def lines_along(self, axis: str) -> list[list[tuple[int, ...]]]:
        """The points, grouped so that only `axis` varies within a group."""
        if axis not in self.axes:
            raise KeywordError(
                f"the sweep has no axis {axis!r}{did_you_mean(str(axis), self.axes)}; "
                f"its axes are {', '.join(self.axes)}"
            )
        at = list(self.axes).index(axis)
        indices = range(len(self.axes[axis]))
        return [[(*p[:at], i, *p[at + 1 :]) for i in indices] for p in self if p[at] == 0]

    def index(self, axis: str, value: object) -> int:
        if value not in self.axes[axis]:
            choices = ", ".join(map(repr, self.axes[axis]))
            raise KeywordError(f"{value!r} is not in the sweep; {axis} is one of {choices}")
        return self.axes[axis].index(value)


@dataclass(frozen=True)
class Point:
    """One point of a sweep."""

    arguments: dict[str, Any]
    measurement: Measurement
    estimate: Estimate | None = None
    needed_at_least: int | None = None
    """Set if the point ran out of memory."""

    @property
    def out_of_memory(self) -> bool:
        return self.needed_at_least is not None

    @property
    def peak(self) -> int | None:
        """None if the point ran out of memory: nobody knows how far it would have gone."""
        return None if self.out_of_memory else self.measurement.peak


class Sweep:
    """What `gpumem.sweep` returns."""

    def __init__(
        self,
        name: str,
        grid: Grid,
        measured: dict[tuple[int, ...], tuple[Point, OpenSection]],
        announcer: Announcer,
    ) -> None:
        self.name = name
        self._grid = grid
        self._points = {at: point for at, (point, _) in measured.items()}
        self._opened = {at: opened for at, (_, opened) in measured.items()}
        self._announcer = announcer

    @property
    def points(self) -> list[Point]:
        """In the order of the grid, the last axis varying fastest."""
        return list(self._points.values())

    def assert_below(self, axis: str, lower: object, higher: object, ratio: float = 1.0) -> None:
        """Fail wherever the peak at `axis=lower` is not below `ratio` times that at `higher`."""
        __tracebackhide__ = True
        try:
            parse_keywords({"ratio": ratio}, {"ratio": parse_number})
            lines = self._grid.lines_along(axis)
            first, second = (self._grid.index(axis, value) for value in (lower, higher))
        except KeywordError as error:
            raise pytest.UsageError(f"Sweep.assert_below: {error}") from None

        results = []
        for line in lines:
            a, b = self._points[line[first]], self._points[line[second]]
            # What a point held when it ran out is a floor for its peak.
            lower_peak, floor = _tensors(a), b.needed_at_least or _tensors(b) or 0
            if lower_peak is not None and lower_peak < ratio * floor:
                results.append((PASSED, self._opened[line[first]]))
                continue
            cause = Note(
                "not_below",
                axis=axis,
                lower=lower,
                higher=higher,
                ratio="" if ratio == 1 else f"{ratio:g}",
                where=self._grid.label(line[first], without=axis),
                lower_peak=_describe(a, lower_peak),
                higher_peak=_describe(b, _tensors(b)),
            )
            failure = Failure("assert_below", SectionId("phase", a.measurement.name), cause, "peak")
            results.append((failed(failure), self._opened[line[first]]))
        self._announcer.require(*results)

    def assert_growth(self, axis: str, max_order: float = 1) -> None:
        """Fail if peak grows faster than `axis ** max_order`, a constant term aside."""
        __tracebackhide__ = True
        try:
            parse_keywords({"max_order": max_order}, {"max_order": parse_number})
            lines = self._grid.lines_along(axis)
            sizes = self._grid.axes[axis]
            if not all(_is_finite(x) and x > 0 for x in sizes) or len(set(sizes)) < max(
                len(sizes), 3
            ):
                raise KeywordError(
                    f"{axis} needs at least three numbers, all different and above zero, to tell "
                    f"growth from a constant term; it has {sizes!r}"
                )
        except KeywordError as error:
            raise pytest.UsageError(f"Sweep.assert_growth: {error}") from None

        results = []
        for line in lines:
            ordered = sorted(zip(sizes, line, strict=True))
            points = [(x, self._points[at]) for x, at in ordered]
            where = self._grid.label(line[0], without=axis)
            findings = _check_growth(points, axis, max_order, where and f" at {where}")
            results.append((combined([PASSED, findings]), self._opened[ordered[-1][1]]))
        self._announcer.require(*results)

    def to_pandas(self) -> pandas.DataFrame:
        """One row for each point and each device that the sweep used."""
        return points_to_pandas(self.points)

    def to_data(self) -> SweepData:
        labels = self._grid.labels
        points = []
        for at, point in self._points.items():
            pairs = zip(at, point.arguments.items(), strict=True)
            values = {axis: plain(value, labels[axis][i]) for i, (axis, value) in pairs}
            points.append(point_data(point, values))
        return {"name": self.name, "axes": list(labels), "points": points}


def points_to_pandas(points: list[Point]) -> pandas.DataFrame:
    import pandas

    measurements = [point.measurement for point in points]
    used = {d for m in measurements for d, figures in m.devices.items() if figures.moved}
    rows = [
        {
            **{_column(axis): value for axis, value in point.arguments.items()},
            "device": device,
            **{name: getattr(point.measurement.devices[device], name) for name in FIGURES},
            **(dict.fromkeys(PEAKS) if point.out_of_memory else {}),
            "estimate": point.estimate and point.estimate.for_device(device).peak,
            "out_of_memory": point.out_of_memory,
        }
        for point in points
        for device in sorted(used) or [0]
    ]
    return pandas.DataFrame(rows).astype(dict.fromkeys([*FIGURES, "estimate"], "Int64"))


def point_data(point: Point, values: Mapping[str, str | float]) -> SweepPoint:
    return {
        "point": dict(values),
        "phase": point.measurement.name,
        "peak": point.peak,
        "estimate": point.estimate.peak if point.estimate else None,
        "out_of_memory": point.out_of_memory,
    }


def _check_growth(
    points: list[tuple[float, Point]], axis: str, max_order: float, where: str
) -> Findings:
    curves = _curves(points)
    verdicts = [judge_growth(curve, max_order) for curve in curves if len(curve) >= 3]
    if order := max((verdict.order for verdict in verdicts if verdict.too_fast), default=None):
        problem = f"peak grows as {axis}^{order:.2f}, faster than max_order of {max_order:g}"
    elif len(curves[0]) < 3:
        problem = f"too few points along {axis} fit in memory to tell how peak grows"
    elif excuse := verdicts[0].excuse:
        is_undecided = verdicts[0].undecided
        note = Note(
            "growth_excused", axis=axis, where=where, excuse=excuse, is_undecided=is_undecided
        )
        return Findings(unchecked=[note]) if is_undecided else Findings(notes=[note])
    else:
        return NOTHING
    shown = ", ".join(f"{x}: {_describe(point, point.peak, format_size)}" for x, point in points)
    cause = Note("grows_too_fast", problem=problem, where=where, peaks=shown)
    largest = SectionId("phase", points[-1][1].measurement.name)
    return failed(Failure("assert_growth", largest, cause, "peak"))


def _curves(points: list[tuple[float, Point]]) -> list[Curve]:
    """The peaks up to the first unknown one; then those and the least that it needed."""
    known: list[tuple[float, int]] = []
    for x, point in points:
        if point.peak is None:
            return [known, [*known, (float(x), point.needed_at_least or 0)]]
        known.append((float(x), point.peak))
    return [known]


def _tensors(point: Point) -> int | None:
    """Its peak without cuBLAS's workspaces, which would outweigh a small model."""
    size = point.measurement.worst("peak_without_workspaces")
    return point.peak if size is None or point.out_of_memory else size


def _describe(point: Point, peak: int | None, show: Callable[[int], str] = format_exact) -> str:
    if point.out_of_memory:
        return "out of memory"
    return "not measured" if peak is None else show(peak)


def _column(axis: str) -> str:
    """An axis named like one of the table's own columns would be lost under it."""
    return f"axis_{axis}" if axis in ("device", *FIGURES, "out_of_memory") else axis


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def plain(value: Any, label: str) -> str | float:
    """`value` as JSON can hold it."""
    if type(value) in (int, bool):
        return cast(int, value)
    return float(value) if _is_finite(value) else label


def _values_of(axis: str, values: object) -> list[Any]:
    if not is_axis(values):
        hint = did_you_mean(axis, table.PARSERS)
        raise KeywordError(f"the axis {axis} must be a list of values, not {values!r}{hint}")
    # A set's order can change from run to run, and with it the test's own peak.
    listed = sorted(values, key=str) if isinstance(values, set | frozenset) else list(values)  # type: ignore[call-overload]
    if not listed:
        raise KeywordError(f"the axis {axis} is empty; give it at least one value")
    return listed


def is_axis(values: object) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str | bytes)


def _labels_of(axis: str, values: list[Any]) -> list[str]:
    """Names that are the same in every run, since baselines are keyed by them."""
    labels = []
    for index, value in enumerate(values):
        label = getattr(value, "__name__", None) or str(value)
        label, is_url = without_secrets(label), "://" in label
        unstable = " at 0x" in label or "\n" in label or label == "<lambda>"
        unstable |= is_url and label in labels  # they differ in their queries
        labels.append(f"#{index}" if unstable or len(label) > _LONGEST_LABEL else label)
    if repeated := next((label for label in labels if labels.count(label) > 1), None):
        raise KeywordError(f"the axis {axis} has {repeated} twice")
    return labels
