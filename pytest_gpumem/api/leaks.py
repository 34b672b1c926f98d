"""The leak check: call a function again and again, and watch what stays."""

from __future__ import annotations

from collections.abc import Callable

from pytest_gpumem.api.announcer import Announcer
from pytest_gpumem.api.calls import call
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.checks import growth
from pytest_gpumem.checks.failure import Failure, failed
from pytest_gpumem.checks.section import SectionId
from pytest_gpumem.data.sizes import format_exact, format_size
from pytest_gpumem.measure.measurement import Needs

_WINDOWS_WHEN_NOISY = 4


def assert_no_leak(
    recording: Recording,
    announcer: Announcer,
    fn: Callable[[], object],
    warmup: int,
    repeats: int,
    within: SectionId,
) -> int:
    __tracebackhide__ = True
    recording.suspect_garbage()
    window = max(repeats, growth.NOISY_WINDOW)
    with recording.measuring("leak check", Needs(non_torch=True)) as whole:
        for _ in range(warmup):
            call(fn)
        with recording.measuring("leak check", Needs()) as counted:
            series = {key: [level] for key, level in recording.meter.levels(counted).items()}

            def repeat(times: int) -> None:
                __tracebackhide__ = True
                for _ in range(times):
                    call(fn)
                    levels = recording.meter.levels(counted)
                    for key, so_far in series.items():
                        so_far.append(levels.get(key, so_far[-1]))

            repeat(repeats)
            paused = [key for key, levels in series.items() if growth.may_only_pause(levels)]
            if paused:
                repeat(window)
            if noisy := next(filter(growth.is_noisy, series.values()), None):
                repeat(_WINDOWS_WHEN_NOISY * window - (len(noisy) - 1))
    kept = max(whole.measurement.required().residual or 0, 0)

    failures = []
    for (figure, device), levels in series.items():
        if growth.is_noisy(levels):
            leaks = growth.outgrows_its_noise(levels, window)
        elif (figure, device) in paused:
            leaks = growth.grows_again(levels, after=repeats)
        else:
            leaks = growth.keeps_growing(levels)
        if leaks:
            message = _message(figure, device, within, levels, warmup)
            failures.append(Failure("leak", within, message, figure, device))
    if kept and not failures:
        recording.note(f"{format_size(kept)} is kept between calls, and is bounded")
    announcer.require((failed(*failures), counted))
    return kept


def _message(figure: str, device: int, within: SectionId, levels: list[int], warmup: int) -> str:
    what = "memory" if figure == "residual" else "memory outside torch"
    calls, rise = len(levels) - 1, levels[-1] - levels[0]
    return (
        f"{what} on cuda:{device} in {within} grows by {format_size(rise // calls)} per call: "
        f"{format_exact(rise)} over {calls} calls, after {warmup} to warm up.\n"
        "Find what each call leaves behind. If it is a cache that fills slowly, raise warmup."
    )
