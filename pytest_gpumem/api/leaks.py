"""The leak check: call a function again and again, and watch what stays."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_gpumem.api.announcer import Announcer
from pytest_gpumem.api.calls import call
from pytest_gpumem.api.levels import (
    ALWAYS,
    NON_TORCH,
    Gauge,
    Growth,
    Series,
    add_reading,
    findings_of,
    needs_of,
)
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.api.turnover import Turnover
from pytest_gpumem.checks import growth
from pytest_gpumem.checks.section import SectionId
from pytest_gpumem.data.notes import Note
from pytest_gpumem.measure.measurement import Needs

if TYPE_CHECKING:
    from pytest_gpumem.measure.section import OpenSection

_WINDOWS_WHEN_NOISY = 4
_WINDOWS_WHILE_LOADING = 8
_WINDOWS_FOR_A_RARE_LEAK = 4
_ROUNDS_FOR_A_RARE_LEAK = 2


def assert_no_leak(
    recording: Recording,
    announcer: Announcer,
    fn: Callable[[], object],
    calls: tuple[int, int],
    also_gate: Collection[str],
    within: SectionId,
) -> int:
    """`calls` is how many to warm up with, and how many to count."""
    __tracebackhide__ = True
    warmup, repeats = calls
    recording.suspect_garbage()
    with recording.measuring("leak check", needs_of(also_gate)) as whole:
        for _ in range(warmup):
            call(fn)
        with recording.measuring("leak check", Needs()) as counted:
            turnover = Turnover(counted)
            series, grown = _growing(recording, counted, turnover, fn, repeats)
    kept = max(whole.measurement.required().residual or 0, 0)

    amounts = {gauge: _amount(gauge, series[gauge], warmup) for gauge in grown}
    let_go = [
        Note("freed_in_between", what=g, amount=amounts.pop(g).in_words)
        for g in grown
        if turnover.lets_go(g)
    ]
    resized = {gauge for gauge in amounts if turnover.only_resizes(gauge, series)}
    for gauge, trend in turnover.growing_blocks().items():
        if gauge not in amounts:
            words = f"{gauge.rate(trend.per_reading)} per call, after {warmup} to warm up"
            amounts[gauge] = Growth(trend.per_reading, words)
            resized.add(gauge)
    findings = findings_of(amounts, within, also_gate, counted.measurement, "call", resized)
    findings = replace(findings, notes=[*findings.notes, *let_go])
    if kept and not (findings.failures or let_go):
        findings = replace(findings, notes=[*findings.notes, Note("bounded", size=kept)])
    announcer.require((findings, counted))
    return kept


def _growing(
    recording: Recording,
    counted: OpenSection,
    turnover: Turnover,
    fn: Callable[[], object],
    repeats: int,
) -> tuple[Series, list[Gauge]]:
    """Call `fn` until it can be told which levels keep growing. Return all, and which those are."""
    __tracebackhide__ = True
    series: Series = {}
    allowance = recording.non_torch_allowance

    def read() -> None:
        recording.meter.settle()
        add_reading(series, counted)
        turnover.read()

    def repeat(times: int) -> None:
        __tracebackhide__ = True
        for _ in range(times):
            call(fn)
            read()

    def deciding() -> list[list[int]]:
        """Reserved memory and garbage settle late in healthy code, and earn no more calls."""
        return [levels for (watched, _), levels in series.items() if watched in ALWAYS]

    def is_noisy(levels: list[int]) -> bool:
        is_timed = any(each is levels and gauge.is_timed(counted) for gauge, each in series.items())
        return growth.is_noisy(levels) or (is_timed and len(set(levels)) > 1)

    def rested(levels: list[int]) -> bool:
        return max(levels[-2 * window :]) <= max(levels[: -2 * window], default=0)

    read()
    repeat(repeats)
    window = max(repeats, growth.NOISY_WINDOW)
    if paused := any(map(growth.may_only_pause, deciding())):
        repeat(window)
    if noisy := next(filter(is_noisy, deciding()), None):
        repeat(_WINDOWS_WHEN_NOISY * window - (len(noisy) - 1))

    # A real card loads kernels as they are first used, which looks like a leak until it stops.
    outside = [levels for (watched, _), levels in series.items() if watched is NON_TORCH]
    loading = [each for each in outside if growth.keeps_growing(each)] * bool(allowance)
    for _ in range(_WINDOWS_WHILE_LOADING):
        if not any(each[-1] - each[0] <= allowance and not rested(each) for each in loading):
            break
        repeat(window)

    # One rise may be the first of a leak on every tenth call.
    is_leak = growth.grows_again if paused else lambda levels, _: growth.keeps_growing(levels)
    is_settled = noisy or loading or any(is_leak(each, repeats) for each in deciding())
    rare = [] if is_settled else [each for each in deciding() if growth.rises_in(each)]
    for _ in range(_ROUNDS_FOR_A_RARE_LEAK if rare else 0):
        before = sum(map(growth.rises_in, rare))
        repeat(_WINDOWS_FOR_A_RARE_LEAK * window)
        if sum(map(growth.rises_in, rare)) == before or any(map(growth.staircase_in, rare)):
            break

    def grows(levels: list[int]) -> bool:
        if any(levels is each for each in loading):
            return not rested(levels)
        if rare and any(levels is each for each in deciding()):
            return growth.staircase_in(levels) is not None
        if is_noisy(levels):
            return len(levels) > 2 * window and growth.outgrows_its_noise(levels, window)
        if paused and growth.may_only_pause(levels[: repeats + 1]):
            return growth.grows_again(levels, after=repeats)
        return growth.keeps_growing(levels)

    return series, [gauge for gauge, levels in series.items() if grows(levels)]


def _amount(gauge: Gauge, levels: list[int], warmup: int) -> Growth:
    calls, rise = len(levels) - 1, levels[-1] - levels[0]
    return Growth(
        rise / calls,
        f"{gauge.rate(rise / calls)} per call: {gauge.exact(rise)} over {calls} calls, "
        f"after {warmup} to warm up",
    )
