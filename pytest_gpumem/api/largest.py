"""Bisects for the largest size of some work that fits a budget, or the card."""

from __future__ import annotations

from collections.abc import Callable

from pytest_gpumem.api.announcer import Announcer
from pytest_gpumem.api.calls import crash_in, measure_call
from pytest_gpumem.api.kept import by_device
from pytest_gpumem.api.progress import Progress
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.checks.failure import PASSED, Failure, failed
from pytest_gpumem.checks.section import WHOLE_TEST
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import MiB, format_exact
from pytest_gpumem.measure.measurement import Needs

_MOST_WARM_UP_CALLS = 3


class _Untrustworthy(Exception):
    """Its arguments are the cause, and the figure that it is about."""


class Bisection:
    def __init__(
        self,
        fn: Callable[[int], object],
        budget: int | None,
        recording: Recording,
        progress: Progress,
    ) -> None:
        self._fn, self._budget = fn, budget
        self._recording, self._progress = recording, progress
        self._older, self._of_others = recording.surroundings.older_blocks(fn)
        self._kept = 0  # by all the calls since the warm-up, on the card where that is most
        self._needed: int | None = None  # by the last call; None if it ran out of memory

    def largest(self, low: int, high: int, announcer: Announcer) -> int:
        __tracebackhide__ = True
        self._recording.suspect_garbage()
        fits, too_large = low - 1, high + 1
        try:
            self._warm_up(low)
            while too_large - fits > 1:
                n = (fits + too_large) // 2
                fits, too_large = (n, too_large) if self._fits(n) else (fits, n)
                self._require_nothing_kept(n, low)
            if fits < low:
                raise _Untrustworthy(self._nothing_fits(low), "peak")
        except _Untrustworthy as error:
            failure = Failure("largest", WHOLE_TEST, *error.args)
            announcer.require((failed(failure), self._opened))
            return fits
        left_out = max(by_device(self._of_others).values(), default=0)
        if self._budget is not None and left_out > self._slack:
            self._recording.note(Note("left_out_of_budget", size=left_out))
        self._recording.attempt.findings.append(PASSED)
        return fits

    @property
    def _slack(self) -> int:
        return max(MiB, (self._budget or 0) // 100)

    def _warm_up(self, n: int) -> None:
        """Until the work has built what it keeps, such as an optimizer's state."""
        for _ in range(_MOST_WARM_UP_CALLS):
            self._kept = 0
            if not self._fits(n) and self._needed is None:
                raise _Untrustworthy(self._nothing_fits(n), "peak")
            if abs(self._kept) <= self._slack:
                break
        self._kept = 0

    def _require_nothing_kept(self, n: int, low: int) -> None:
        if abs(kept := self._kept) > self._slack:
            # A step that ran out halfway leaves its gradients, which the next one drops.
            outcome = self._needed
            self._fits(low)
            self._needed = outcome
        if abs(self._kept) > self._slack:
            raise _Untrustworthy(Note("largest_kept_memory", n=n, size=abs(kept)), "residual")
        self._kept = 0

    def _fits(self, n: int) -> bool:
        __tracebackhide__ = True
        # The cache is emptied, so that the gaps that one size leaves cannot crowd out the next.
        if not self._call(n, Needs(empty_cache=True)):
            return False
        # A loop meets the gaps that its last step left, which matters once the card is half full.
        measurement = self._opened.measurement
        is_tight = any(
            2 * measurement.totals[device]["total_used"].rise > capacity
            for device, capacity in measurement.card_memory.items()
            if device in measurement.totals
        )
        return not is_tight or self._call(n, Needs())

    def _call(self, n: int, needs: Needs) -> bool:
        __tracebackhide__ = True
        recording = self._recording
        assert recording.whole
        self._progress.show(f"largest, trying {n}")
        recording.meter.settle()
        held = by_device(self._older)
        for device in recording.whole.devices:
            held[device] += recording.whole.totals[device]["own"].change
        self._opened, ran_out = measure_call(recording, f"largest[{n}]", needs, self._fn, n)
        measurement = self._opened.measurement.required()
        if crash := crash_in(measurement):
            raise _Untrustworthy(Note("largest_crashed", crash=crash, n=n), "peak")
        devices = measurement.devices.items()
        self._kept += max((figures.residual or 0 for _, figures in devices), key=abs)
        needed = max(held[device] + (figures.peak or 0) for device, figures in devices)
        self._needed = needed if ran_out is None else None
        return ran_out is None and (self._budget is None or needed <= self._budget)

    def _nothing_fits(self, n: int) -> Note:
        has_budget = self._budget is not None
        budget = f"the budget of {format_exact(self._budget or 0)}" if has_budget else "this card"
        outcome = "runs out of memory"
        if self._needed is not None:
            outcome = f"needs {format_exact(self._needed)}, with all that the test holds"
        return Note("nothing_fits", budget=budget, has_budget=has_budget, n=n, outcome=outcome)
