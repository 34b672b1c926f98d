"""The leak check: call a function again and again, and watch what stays."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

from pytest_gpumem.api.announcer import Announcer
from pytest_gpumem.api.calls import call
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.checks import growth
from pytest_gpumem.checks.failure import Failure, Findings
from pytest_gpumem.checks.section import SectionId
from pytest_gpumem.data.sizes import format_exact, format_size
from pytest_gpumem.judge.explain import first_line_behind
from pytest_gpumem.measure.measurement import Needs

if TYPE_CHECKING:
    from pytest_gpumem.measure.section import OpenSection
    from pytest_gpumem.measure.steps import Tally

_WINDOWS_WHEN_NOISY = 4
_WINDOWS_WHILE_LOADING = 8
_FIND_IT = "Find what each call leaves behind. If it is a cache that fills slowly, raise warmup."


class _Watched(NamedTuple):
    what: str
    figure: str
    level: Callable[[Tally], int | None]
    advice: str


_ALWAYS = (
    _Watched("memory", "residual", lambda tally: tally.level, _FIND_IT),
    _Watched(
        "memory outside torch",
        "non_torch",
        lambda tally: None if tally.non_torch is None else tally.non_torch_level,
        _FIND_IT,
    ),
    # The plugin frees them between calls, so the level would never show it.
    _Watched(
        "memory in cuBLAS workspaces",
        "peak",
        lambda tally: sum(tally.workspaces.values()),
        "Each new stream keeps a workspace of its own. Make the stream once, and use it again.",
    ),
)
_ON_REQUEST = (
    _Watched(
        "reserved memory",
        "reserved",
        lambda tally: tally.reserved_level,
        "The allocator keeps a block of every size. Allocate the largest once, and take views.",
    ),
    _Watched(
        "memory in reference cycles",
        "collected",
        lambda tally: tally.collected,
        "Only the garbage collector frees it, at no set time. Break the cycle.",
    ),
)
MAY_ALSO_GATE = tuple(each.figure for each in _ON_REQUEST)

_Series = dict[tuple[_Watched, int], list[int]]
"""The level before the first call and after each, by what is watched and on which device."""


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
    # What earlier tests have cached would hide growth in reserved memory.
    needs = Needs(non_torch=True, empty_cache="reserved" in also_gate, residual_limit=0)
    with recording.measuring("leak check", needs) as whole:
        for _ in range(warmup):
            call(fn)
        with recording.measuring("leak check", Needs()) as counted:
            grown = _growing(recording, counted, fn, repeats)
    kept = max(whole.measurement.required().residual or 0, 0)

    leaking = {device for watched, device in grown if watched in _ALWAYS}
    failures, notes = [], []
    for (watched, device), levels in grown.items():
        summary = _summary(watched, device, within, levels, warmup)
        if watched.figure == "reserved" and device in leaking:
            continue  # it follows the leak
        if watched in _ALWAYS or watched.figure in also_gate:
            message = f"{summary}.\n{watched.advice}"
            failures.append(Failure("leak", within, message, watched.figure, device))
        else:
            line = first_line_behind(counted.measurement, watched.figure)
            notes.append(
                f"{summary}{line and f', at {line}'}; also_gate={[watched.figure]} fails that"
            )
    if kept and not failures:
        notes.append(f"{format_size(kept)} is kept between calls, and is bounded")
    announcer.require((Findings(failures, notes=notes, checked=True), counted))
    return kept


def _growing(
    recording: Recording, counted: OpenSection, fn: Callable[[], object], repeats: int
) -> _Series:
    """Call `fn` until it can be told which levels keep growing, and return those."""
    __tracebackhide__ = True
    series: _Series = {}
    allowance = recording.non_torch_allowance

    def read() -> None:
        recording.meter.settle()
        for device, tally in counted.tallies.items():
            for watched in (*_ALWAYS, *_ON_REQUEST):
                levels, level = series.setdefault((watched, device), []), watched.level(tally)
                levels.append(level if level is not None else levels[-1] if levels else 0)

    def repeat(times: int) -> None:
        __tracebackhide__ = True
        for _ in range(times):
            call(fn)
            read()

    def deciding() -> list[list[int]]:
        """Reserved memory and garbage settle late in healthy code, and earn no more calls."""
        return [levels for (watched, _), levels in series.items() if watched in _ALWAYS]

    def rested(levels: list[int]) -> bool:
        return max(levels[-2 * window :]) <= max(levels[: -2 * window], default=0)

    read()
    repeat(repeats)
    window = max(repeats, growth.NOISY_WINDOW)
    if paused := any(map(growth.may_only_pause, deciding())):
        repeat(window)
    if noisy := next(filter(growth.is_noisy, deciding()), None):
        repeat(_WINDOWS_WHEN_NOISY * window - (len(noisy) - 1))

    # A real card loads kernels as they are first used, which looks like a leak until it stops.
    outside = [levels for (watched, _), levels in series.items() if watched.figure == "non_torch"]
    loading = [each for each in outside if growth.keeps_growing(each)] * bool(allowance)
    for _ in range(_WINDOWS_WHILE_LOADING):
        if not any(each[-1] - each[0] <= allowance and not rested(each) for each in loading):
            break
        repeat(window)

    def grows(levels: list[int]) -> bool:
        if any(levels is each for each in loading):
            return not rested(levels)
        if growth.is_noisy(levels):
            return len(levels) > 2 * window and growth.outgrows_its_noise(levels, window)
        if paused and growth.may_only_pause(levels[: repeats + 1]):
            return growth.grows_again(levels, after=repeats)
        return growth.keeps_growing(levels)

    return {key: levels for key, levels in series.items() if grows(levels)}


def _summary(
    watched: _Watched, device: int, within: SectionId, levels: list[int], warmup: int
) -> str:
    calls, rise = len(levels) - 1, levels[-1] - levels[0]
    return (
        f"{watched.what} on cuda:{device} in {within} grows by {format_size(rise // calls)} per "
        f"call: {format_exact(rise)} over {calls} calls, after {warmup} to warm up"
    )
