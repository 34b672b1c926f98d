"""The leak check for a loop that belongs to someone else: read the level after each step."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from pytest_gpumem.api import levels
from pytest_gpumem.api.announcer import Announcer
from pytest_gpumem.api.grown_lines import growth_in
from pytest_gpumem.api.levels import Gauge
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.api.turnover import Turnover
from pytest_gpumem.checks import growth
from pytest_gpumem.checks.failure import Failure, Findings, combined, failed
from pytest_gpumem.checks.section import SectionId
from pytest_gpumem.data.figures import Level
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import TraceData

if TYPE_CHECKING:
    from pytest_gpumem.measure.section import OpenSection

_NAME = "assert_steady"
_BETWEEN_TRACES = 1.05  # times as many steps: summing up a trace walks every live block


class Steps:
    """The value of `with gpumem.assert_steady()`."""

    def __init__(self, recording: Recording, section: OpenSection, warmup: int) -> None:
        self._recording, self._section = recording, section
        self._has_ended = False
        self._readings = _Readings(section, warmup, are_told=False)

    def step(self) -> None:
        """Mark the end of a step. Once this is called, optimizers' steps no longer count."""
        if self._has_ended:
            raise RuntimeError("gpumem.assert_steady: step() was called after the block had ended")
        if not self._readings.are_told:
            self._readings = _Readings(self._section, self._readings.warmup, are_told=True)
        self._readings.take(self._recording, self._section)

    def _optimizer_stepped(self) -> None:
        if self._recording.running and not self._readings.are_told:
            self._readings.take(self._recording, self._section)


class _Readings:
    """One after the last step of the warm-up, and one after each later step."""

    def __init__(self, section: OpenSection, warmup: int, are_told: bool) -> None:
        self.are_told = are_told
        """Whether the test marks the steps, in place of an optimizer."""
        self.warmup, self.first_step, self.steps = warmup, max(warmup, 1), 0
        self.series: levels.Series = {}
        self.turnover = Turnover(section)
        self.traces: dict[int, TraceData] = {}  # by reading
        self._pin_requests: list[int] = []

    def take(self, recording: Recording, section: OpenSection) -> None:
        from pytest_gpumem.measure.cuda import pinned  # imports torch

        self.steps += 1
        recording.meter.settle()
        if (number := self.steps - self.first_step) < 0:
            return
        if number == 0:
            recording.meter.set_objects_aside()
        levels.add_reading(self.series, section)
        self.turnover.read()
        self._pin_requests.append(pinned.requests())
        is_due = section.trace and number >= max(self.traces, default=0) * _BETWEEN_TRACES
        if is_due and (trace := recording.meter.peek(section).trace):
            self.traces[number] = trace

    def before_loader_ran_dry(self, series: list[int]) -> list[int]:
        """A loop that keeps its batches stands level while it empties the loader's queue."""
        last = self._pin_requests.index(self._pin_requests[-1])
        return series[: last + 1] if last and series[-1] >= series[last] else series

    def step_of(self, reading: int) -> int:
        return self.first_step + reading


def assert_steady(
    recording: Recording,
    announcer: Announcer,
    warmup: int,
    also_gate: Collection[str],
    within: SectionId,
) -> contextlib.AbstractContextManager[Steps]:
    unless_entered = failed(Failure("leak", within, Note("watched_nothing"), subject="not entered"))
    attempt = recording.attempt
    attempt.findings.append(unless_entered)

    @contextlib.contextmanager
    def watching() -> Iterator[Steps]:
        __tracebackhide__ = True
        from pytest_gpumem.measure.cuda import optimizers  # imports torch

        attempt.findings[:] = [each for each in attempt.findings if each is not unless_entered]
        recording.suspect_garbage()
        with recording.measuring(_NAME, levels.needs_of(also_gate)) as section:
            steps = Steps(recording, section, warmup)
            try:
                with optimizers.after_each_step(steps._optimizer_stepped):
                    yield steps
            finally:
                steps._has_ended = True
        if recording.running:
            section.measurement.required()
            allowance = recording.non_torch_allowance
            findings = _judge(steps._readings, section, allowance, also_gate, within)
            announcer.require((findings, section))

    return watching()


def _judge(
    readings: _Readings,
    section: OpenSection,
    non_torch_allowance: int,
    also_gate: Collection[str],
    within: SectionId,
) -> Findings:
    if readings.steps < readings.warmup + growth.FEWEST_READINGS:
        return failed(_too_few(readings, within))
    # A loop that replays a CUDA graph allocates nothing, and neither does it step an optimizer.
    signs: list[Level] = ["requested", "non_torch", "pinned", "managed"]
    signs += ["total"] if readings.are_told else []
    if not any(step[level].rise for step in section.totals.values() for level in signs):
        reason = "the loop did not use the GPU"
        return Findings(unchecked=[Note("checked_nothing", check=_NAME, reason=reason)])

    trends, notes = {}, []
    for gauge, series in readings.series.items():
        # Equal stairs mean little in a queue of batches that is filling, or in a count.
        if gauge.is_timed(section):
            trend = growth.trend_of(readings.before_loader_ran_dry(series))
        elif gauge.watched in levels.COUNTS:
            trend = growth.trend_of(series)
        else:
            trend = growth.trend_of(series) or growth.staircase_in(series)
        is_small = series[-1] - series[0] <= non_torch_allowance
        if trend and gauge.watched is levels.NON_TORCH and non_torch_allowance and is_small:
            notes.append(
                Note("within_allowance", what=gauge, amount=_amount(gauge, readings, trend))
            )
        elif trend and readings.turnover.lets_go(gauge):
            notes.append(
                Note("freed_in_between", what=gauge, amount=_amount(gauge, readings, trend))
            )
        elif trend:
            trends[gauge] = trend
    resized = {gauge for gauge in trends if readings.turnover.only_resizes(gauge, readings.series)}
    for gauge, trend in readings.turnover.growing_blocks().items():
        if gauge not in trends:
            trends[gauge] = trend
            resized.add(gauge)
    if not any(watched in levels.ALWAYS for watched, _ in trends):
        notes += _climbs(readings)

    measurement = section.measurement
    if trends and len(readings.traces) > 1:
        first = min(sorted(readings.traces)[-2], *(trend.first for trend in trends.values()))
        measurement.trace = growth_in([t for at, t in readings.traces.items() if at >= first])
    amounts = {
        gauge: levels.Growth(trend.per_reading, _amount(gauge, readings, trend))
        for gauge, trend in trends.items()
    }
    findings = levels.findings_of(amounts, within, also_gate, measurement, "step", resized)
    return combined([findings, Findings(notes=notes)])


def _amount(gauge: Gauge, readings: _Readings, trend: growth.Trend) -> str:
    first = readings.step_of(trend.first)
    return f"{gauge.rate(trend.per_reading)} per step, from step {first} to step {readings.steps}"


def _climbs(readings: _Readings) -> Iterator[Note]:
    """A list that is emptied after each epoch is bounded, but by the size of the data."""
    for gauge, series in readings.series.items():
        if gauge.watched is not levels.MEMORY or readings.turnover.lets_go(gauge):
            continue
        climb, lows = growth.longest_climb(series), growth.lows_of(series)
        is_long = len(climb) >= growth.FEWEST_READINGS
        lows_rise = len(lows) > 1 and all(
            series[a] < series[b] for a, b in itertools.pairwise(lows)
        )
        rises = {b - a for a, b in itertools.pairwise(series) if b > a}
        climbs_on = len(lows) < 2 and series[-1] > series[-2]
        rose = {
            "what": gauge,
            "size": series[climb[-1]] - series[climb[0]],
            "first": readings.step_of(climb[0]),
            "last": readings.step_of(climb[-1]),
        }
        if lows_rise and (is_long or len(rises) == 1):
            yield Note("lows_rise", **rose)
        elif is_long:
            yield Note("still_rising" if climbs_on else "rose_and_stopped", **rose)


def _too_few(readings: _Readings, within: SectionId) -> Failure:
    remedy = (
        "Run more steps. With gradient accumulation, only the optimizer's steps count."
        if readings.steps
        else "No torch.optim optimizer stepped in this process. Write `with "
        f"gpumem.{_NAME}() as steady:`, and call `steady.step()` after each step."
    )
    counts = {"steps": readings.steps, "warmup": readings.warmup, "more": growth.FEWEST_READINGS}
    cause = Note("too_few_steps", section=within, **counts, remedy=remedy)
    return Failure("leak", within, cause, subject="too few steps")
