"""Runs a search: looks for a breach, then for a worse one and a simpler one, and reports."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

import pytest

from pytest_gpumem.api.announcer import Announcer
from pytest_gpumem.api.kept import by_device
from pytest_gpumem.api.progress import Progress
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.api.search import plan
from pytest_gpumem.api.search.space import Place, Space, call_text, label_of
from pytest_gpumem.api.search.trials import CallFailed, Trial, Trials
from pytest_gpumem.api.sweep import Point, plain, point_data, points_to_pandas
from pytest_gpumem.checks.failure import Failure, Findings
from pytest_gpumem.checks.section import Keywords
from pytest_gpumem.data.figures import FIGURES
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import SweepData
from pytest_gpumem.data.sizes import MiB, format_size
from pytest_gpumem.judge.explain import first_line_behind
from pytest_gpumem.measure.measurement import Measurement

if TYPE_CHECKING:
    import pandas

_RUNS_TO_WORSEN = 20
_RUNS_TO_SIMPLIFY = 80
_RUN = "run number"  # no argument can have this name


class Search(Sequence[Point]):
    """What `gpumem.search` returns: the points that it tried, in that order."""

    def __init__(self, points: list[Point], worst: Point) -> None:
        self.points = points
        self.worst = worst
        """The one that came nearest to a limit, or went furthest past it."""

    @overload
    def __getitem__(self, index: int) -> Point: ...
    @overload
    def __getitem__(self, index: slice) -> list[Point]: ...
    def __getitem__(self, index: int | slice) -> Point | list[Point]:
        return self.points[index]

    def __len__(self) -> int:
        return len(self.points)

    def to_pandas(self) -> pandas.DataFrame:
        """One row for each point and each device that the search used."""
        return points_to_pandas(self.points)


class Searcher:
    def __init__(
        self,
        name: str,
        fn: Callable[..., object],
        space: Space,
        checks: Keywords,
        recording: Recording,
        progress: Progress,
    ) -> None:
        self._name, self._fn, self._space = name, fn, space
        self._recording, self._progress = recording, progress
        self._axes = list(space.axes.values())
        self._trials = Trials(name, recording, fn, checks)
        self._tried: dict[Place, Trial | None] = {}
        self._scores: dict[Place, float] = {}
        self._runs_left = 0
        self._errors: list[str] = []  # raised after the first breach, which they must not hide

    def run(self, runs: int, seed: int, announcer: Announcer) -> Search:
        __tracebackhide__ = True
        self._recording.suspect_garbage()
        try:
            first = self._find_breach(runs, seed)
            found_at = len(self._trials.done)
            simplest = None if first is None else self._tried[first]
            if first is not None and simplest and simplest.breaks_alone:
                self._worsen()
                simplest = self._simplify(first, seed)
        finally:
            self._recording.attempt.sweeps.append(self._to_data())
        trials = self._trials.done
        worst = max(
            trials, key=lambda trial: (trial.breaks, trial.point.out_of_memory, trial.score)
        )
        if simplest and simplest.opened:
            failures = [
                self._worded(failure, simplest, worst, found_at)
                if simplest.breaks_alone
                else self._worded_as_a_sequence(failure, simplest, found_at)
                for failure in _one_of_each_check(simplest.findings.failures)
            ]
            announcer.require((Findings(failures, checked=True), simplest.opened))
        else:
            self._recording.attempt.findings.append(self._passed(worst))
        return Search([trial.point for trial in trials], worst.point)

    def _find_breach(self, runs: int, seed: int) -> Place | None:
        __tracebackhide__ = True
        places = itertools.islice(plan.places(self._axes, self._scores, seed), runs)
        for number, place in enumerate(places, start=1):
            highest = max(self._scores.values(), default=0)
            self._progress.show(f"{self._name}, run {number} of {runs}, up to {highest:.0%} so far")
            trial = self._tried[place] = self._trials.run(self._space.arguments(place))
            self._scores[place] = trial.score
            if trial.breaks:
                return place
        if sum(keeper.size for keeper in self._trials.keepers) <= MiB:
            return None
        # The highest point may have run before others built what it would now run beside.
        place = max(self._scores, key=self._scores.__getitem__)
        if self._tried[place] is self._trials.done[-1] or not self._has_grown_since(place):
            return None
        trial = self._tried[place] = self._trials.run(self._space.arguments(place))
        return place if trial.breaks else None

    def _has_grown_since(self, place: Place) -> bool:
        later = itertools.dropwhile(lambda each: each is not self._tried[place], self._trials.done)
        blocks = (b for trial in list(later)[1:] for b in trial.point.measurement.blocks_left())
        return by_device(blocks).total() > MiB

    def _worsen(self) -> None:
        self._runs_left = _RUNS_TO_WORSEN
        for place in plan.towards_the_ends(self._axes, self._scores):
            self._breaks(place)

    def _simplify(self, start: Place, seed: int) -> Trial | None:
        self._runs_left = _RUNS_TO_SIMPLIFY
        place = plan.simplest(self._axes, start, self._breaks)
        simplest = self._tried[place]
        for (name, axis), index in zip(self._space.axes.items(), place, strict=True):
            if simplest and index and axis.strategy is not None:
                simplest = self._shrink_within_strategy(simplest, name, seed)
        return simplest

    def _shrink_within_strategy(self, simplest: Trial, name: str, seed: int) -> Trial:
        from pytest_gpumem.api.search import strategies

        def breaks(value: object) -> bool:
            nonlocal simplest
            trial = self._run_after_breach({**simplest.point.arguments, name: value})
            if trial and trial.breaks:
                simplest = trial
            return trial is simplest

        start = simplest.point.arguments[name]
        strategies.shrink(self._space.axes[name].strategy, seed, start, breaks)
        return simplest

    def _breaks(self, place: Place) -> bool:
        if place not in self._tried and self._runs_left:
            trial = self._tried[place] = self._run_after_breach(self._space.arguments(place))
            self._scores[place] = trial.score if trial else 0
        trial = self._tried.get(place)
        return bool(trial and trial.breaks)

    def _run_after_breach(self, arguments: dict[str, Any]) -> Trial | None:
        if not self._runs_left:
            return None
        self._runs_left -= 1
        self._progress.show(f"{self._name} found a breach, run {len(self._trials.done) + 1}")
        try:
            return self._trials.run(arguments)
        except CallFailed as error:
            self._errors.append(str(error))
        except (pytest.skip.Exception, pytest.fail.Exception) as outcome:
            ended = f"{type(outcome).__name__}: {outcome}"
            self._errors.append(f"{call_text(self._fn, arguments)} raised {ended}")
        return None

    def _worded(self, failure: Failure, simplest: Trial, worst: Trial, found_at: int) -> Failure:
        breach = max(worst.findings.failures, key=lambda each: each.excess)
        figure = breach.figure or "peak"
        measurement = _of_device(worst.point.measurement, figure, breach.device)
        use = _use(replace(worst.point, measurement=measurement), figure)
        card = "" if breach.device is None else f" on cuda:{breach.device}"
        line = first_line_behind(measurement, figure)
        so_far = "" if self._runs_left else " that it had runs for"
        if (kept := sum(keeper.size for keeper in self._trials.keepers)) > MiB:
            so_far += f" that it could find, since {format_size(kept)} that points have kept"
            so_far += " may spare a simpler one its cost"
        # The simplest breach is often the slightest, and a summary shows only the first line.
        of_worst = "" if worst is simplest else use + card
        cause = Note("found_by_search", cause=failure.cause, worst=of_worst)
        lines = (
            f"The search found a breach at run {found_at}. The simplest{so_far}:",
            f"    {call_text(self._fn, simplest.point.arguments)}",
            f"The worst of {len(self._trials.done)} points, with {use}{card}"
            f"{line and f', most of it at {line}'}:",
            f"    {call_text(self._fn, worst.point.arguments)}",
            *(f"On the way, {error}" for error in self._errors[:1]),
        )
        return replace(failure, cause=cause, details=lines + failure.details)

    def _worded_as_a_sequence(self, failure: Failure, trial: Trial, found_at: int) -> Failure:
        earlier = (k for k in self._trials.keepers if k.arguments is not trial.point.arguments)
        keeper = max(earlier, key=lambda each: each.size)
        lines = (
            f"The search found a breach at run {found_at}. It takes more than one call:",
            f"    {call_text(self._fn, trial.point.arguments)}",
            f"The most, {format_size(keeper.size)}, was kept by this earlier one:",
            f"    {call_text(self._fn, keeper.arguments)}",
        )
        return replace(failure, details=lines + failure.details)

    def _passed(self, worst: Trial) -> Findings:
        trials = self._trials.done
        unsure = [trial.findings.unchecked[0] for trial in trials if trial.findings.unchecked]
        points = len(trials)
        unchecked = [
            Note("at_some_points", count=len(unsure), points=points, cause=w) for w in unsure
        ]
        if not any(trial.point.out_of_memory or _used_memory(trial.point) for trial in trials):
            unchecked.append(
                Note("checked_nothing", check=self._name, reason="no point used the GPU")
            )
        use, call = _use(worst.point, "peak"), call_text(self._fn, worst.point.arguments)
        note = Note("no_breach", search=self._name, points=points, use=use, call=call)
        checked = any(trial.findings.checked for trial in trials)
        return Findings(unchecked=unchecked[:1], notes=[note], checked=checked)

    def _to_data(self) -> SweepData:
        """Drawn against the run's number: with many arguments, no two points share a curve."""
        points = []
        for number, trial in enumerate(self._trials.done, start=1):
            values = {k: plain(v, label_of(v)) for k, v in trial.point.arguments.items()}
            points.append(point_data(trial.point, {_RUN: number, **values}))
        return {"name": self._name, "axes": [_RUN], "points": points}


def _one_of_each_check(failures: Sequence[Failure]) -> Iterator[Failure]:
    """Eight cards that break alike would repeat the calls eight times."""
    for check in dict.fromkeys(failure.check for failure in failures):
        yield max((f for f in failures if f.check == check), key=lambda failure: failure.excess)


def _of_device(measurement: Measurement, figure: str, device: int | None) -> Measurement:
    """Where each card has its own estimate, the one that breaks need not be the fullest."""
    if device is None:
        return measurement
    trace = copy.copy(measurement.trace)
    if trace and (moment := FIGURES[figure].sites):
        trace[moment] = [site for site in trace[moment] if site["device"] == device]
    return replace(measurement, devices={device: measurement.devices[device]}, trace=trace)


def _use(point: Point, figure: str) -> str:
    if point.out_of_memory:
        return "an allocation that ran out of memory"
    return f"a {figure} of {format_size(point.measurement.worst(figure))}"


def _used_memory(point: Point) -> bool:
    """`total` is left out, since it also counts what was on the card before."""
    return any(point.measurement.worst(name) for name in FIGURES if name != "total")
