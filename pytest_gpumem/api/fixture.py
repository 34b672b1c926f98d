"""What `gpumem` offers a test."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpumem.api import leaks, levels, profiles, steady
from pytest_gpumem.api.announcer import Announcer
from pytest_gpumem.api.calls import call, measure_call
from pytest_gpumem.api.kept import count_replacements
from pytest_gpumem.api.largest import Bisection
from pytest_gpumem.api.progress import Progress
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.api.search.run import Search, Searcher
from pytest_gpumem.api.search.space import Space, is_strategy
from pytest_gpumem.api.search.trials import ALLOWANCES
from pytest_gpumem.api.sweep import Grid, Point, Sweep, is_axis
from pytest_gpumem.checks import table
from pytest_gpumem.checks.keywords import (
    EstimateSource,
    KeywordError,
    parse_count,
    parse_figures,
    parse_keywords,
    resolve_estimate,
)
from pytest_gpumem.checks.section import WHOLE_TEST, Circumstances, Keywords, Section, SectionId
from pytest_gpumem.data import capacities
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.figures import FIGURES
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.schema import LARGEST_NUMBER
from pytest_gpumem.data.sizes import MiB, Size, parse_size
from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.measurement import Measurement, Needs

if TYPE_CHECKING:
    from pytest_gpumem.measure.section import OpenSection

_enclosing_phase: ContextVar[tuple[Recording | None, str]] = ContextVar("phase", default=(None, ""))


class GpuMem:
    """The `gpumem` fixture's object."""

    def __init__(self, recording: Recording, announcer: Announcer, progress: Progress) -> None:
        self._recording = recording
        self._announcer = announcer
        self._progress = progress

    def phase(self, name: str, **checks: Any) -> contextlib.AbstractContextManager[Measurement]:
        """Measure a block. It takes the marker's check keywords, and has a baseline of its own.

        The measurement is filled in as the block ends. A breach fails the test once its body has
        run, so that later phases are measured too.
        """
        __tracebackhide__ = True
        with _usage(f"gpumem.phase({name!r})"):
            _check_name(name)
            parsed = self._parse(checks)
            estimate = resolve_estimate(parsed, self._recording.spec.estimate_arguments)
        self._recording.attempt.unentered_phases.append(name)
        return self._phase(name, parsed, estimate)

    def capacity(self, name: str, number: float) -> None:
        """Keep `number` in the baseline, and fail if it falls by over 2%.

        It suits what fills a card whatever happens: a cache's tokens, or the largest batch.
        """
        __tracebackhide__ = True
        with _usage(f"gpumem.capacity({name!r})"):
            _check_name(name)
            is_number = isinstance(number, Real) and not isinstance(number, bool)
            if not (is_number and 0 <= number < LARGEST_NUMBER):
                raise KeywordError(f"give a number from 0 to 2**62, not {number!r}")
        self._recording.meter  # noqa: B018 - it refuses a test that has ended
        capacities.record(name, int(number) if number == int(number) else float(number))

    def profile(self, fn: Callable[[], object]) -> Estimate:
        """Run `fn` once, drop what it returns, and give its use as an estimate."""
        self._recording.suspect_garbage()
        needs = Needs(peak_without_workspaces=True, non_torch=True, residual_limit=0)
        with self._recording.measuring("profile", needs) as opened:
            call(fn)
        for note in opened.measurement.required().coded_notes:
            self._recording.note(Note("in_profile", cause=note))
        return profiles.estimate_from(opened.measurement)

    def assert_no_leak(
        self,
        fn: Callable[[], object],
        warmup: int = 2,
        repeats: int = 8,
        *,
        also_gate: Collection[str] = (),
    ) -> int:
        """Fail if memory grows from call to call. Return the bytes that are kept but bounded.

        Growth in "reserved", or by under 1 MiB in "collected", fails only if `also_gate` names it.
        """
        __tracebackhide__ = True
        with _usage("gpumem.assert_no_leak"):
            gated = _parse_leak_check(warmup, also_gate)
            parse_keywords({"repeats": repeats}, {"repeats": partial(parse_count, least=2)})
        return leaks.assert_no_leak(
            self._recording, self._announcer, fn, (warmup, repeats), gated, self._within()
        )

    def assert_steady(
        self, warmup: int = 2, *, also_gate: Collection[str] = ()
    ) -> contextlib.AbstractContextManager[steady.Steps]:
        """Fail if memory grows from step to step of a loop in the block, such as `trainer.fit()`.

        A step is an optimizer's, or a call of the value's `step()`. It needs `warmup` and 8 more.
        Growth in "reserved", or by under 1 MiB in "collected", fails only if `also_gate` names it.
        """
        __tracebackhide__ = True
        with _usage("gpumem.assert_steady"):
            gated = _parse_leak_check(warmup, also_gate)
        return steady.assert_steady(self._recording, self._announcer, warmup, gated, self._within())

    def sweep(
        self, fn: Callable[..., object], /, estimate: EstimateSource | None = None, **axes: Any
    ) -> Sweep:
        """Measure `fn(**point)` at each point of the grid. Running out of memory is a result.

        A check keyword with a single value, such as `max_peak="1 GiB"`, applies to every point.
        """
        __tracebackhide__ = True
        recording = self._recording
        with _usage("gpumem.sweep"):
            keywords = {k: v for k, v in axes.items() if _is_keyword(k, v)}
            checks = self._parse({**keywords, "estimate": estimate})
            grid = Grid({name: values for name, values in axes.items() if name not in keywords})
            estimates = {
                at: resolve_estimate(
                    checks, {**recording.spec.estimate_arguments, **grid.arguments(at)}
                )
                for at in grid
            }
        name = self._name("sweep")
        recording.suspect_garbage()
        measured, left = {}, set[Block]()
        for number, (at, expected) in enumerate(estimates.items(), start=1):
            label, arguments = f"{name}[{grid.label(at)}]", grid.arguments(at)
            self._progress.show(f"{label}, point {number} of {len(estimates)}")
            opened, needed = measure_call(
                recording, label, table.needs_of(checks, expected), fn, **arguments
            )
            measurement = opened.measurement
            count_replacements(measurement, left)
            left.update(measurement.blocks_left())
            if (kept := _kept(measurement)) > MiB:
                measurement.coded_notes.append(Note("point_kept_memory", size=kept))
            measured[at] = Point(arguments, measurement, expected, needed), opened
            point = Section(SectionId("phase", label), measurement, checks, expected, needed, name)
            self._add_phase(point, opened)
        sweep = Sweep(name, grid, measured, self._announcer)
        recording.attempt.sweeps.append(sweep.to_data())
        return sweep

    def search(
        self,
        fn: Callable[..., object],
        /,
        estimate: EstimateSource | None = None,
        runs: int = 200,
        **space: Any,
    ) -> Search:
        """Look for arguments at which `fn` exceeds the estimate or a `max_` keyword.

        Each of `space` is a list, a range or a Hypothesis strategy, with the simplest value first.
        `seed`, if a number, picks other points. Fail with the simplest breach and the worst.
        """
        __tracebackhide__ = True
        with _usage("gpumem.search"):
            parse_keywords({"runs": runs or 0}, {"runs": partial(parse_count, least=2)})
            seed = space.pop("seed") if type(space.get("seed")) is int else 0
            given = {k: v for k, v in space.items() if _is_keyword(k, v) and not is_strategy(v)}
            parsed = parse_keywords({**given, "estimate": estimate}, table.PARSERS)
            checks = {name: value for name, value in parsed.items() if value is not None}
            for name in table.inherited(checks):
                raise KeywordError(f"{name} does not apply: a search's points have no baselines")
            if not checks.keys() - ALLOWANCES:
                raise KeywordError("give an estimate, or a limit such as max_peak, to break")
            varied = Space({k: v for k, v in space.items() if k not in given}, seed)
            name = self._name("search")
            searcher = Searcher(name, fn, varied, checks, self._recording, self._progress)
            return searcher.run(runs, seed, self._announcer)

    def largest(
        self, fn: Callable[[int], object], budget: Size | None = None, low: int = 1, *, high: int
    ) -> int:
        """The largest `n` from `low` to `high` for which `fn(n)` fits `budget`, or else the card.

        A budget counts all that the test and its fixtures hold. `fn(low)` runs first, to warm up.
        """
        __tracebackhide__ = True
        with _usage("gpumem.largest"):
            limit = parse_keywords({"budget": budget}, {"budget": parse_size})["budget"]
            parse_keywords({"low": low}, {"low": lambda n: parse_count(n, least=0)})
            parse_keywords({"high": high}, {"high": lambda n: parse_count(n, least=low)})
        bisection = Bisection(fn, limit, self._recording, self._progress)
        return bisection.largest(low, high, self._announcer)

    @contextlib.contextmanager
    def _phase(
        self, name: str, checks: Keywords, estimate: Estimate | None
    ) -> Iterator[Measurement]:
        __tracebackhide__ = True
        recording = self._recording
        with contextlib.suppress(ValueError):  # used as a decorator, it is entered again and again
            recording.attempt.unentered_phases.remove(name)
        path, outer = self._name(name), _enclosing_phase.get()
        recording.suspect_garbage()
        opened = None
        try:
            _enclosing_phase.set((recording, path))
            with recording.measuring(path, table.needs_of(checks, estimate)) as opened:
                opened.measurement.pending = True
                yield opened.measurement
        finally:
            _enclosing_phase.set(outer)
            if opened and recording.running:
                phase = Section(SectionId("phase", path), opened.measurement, checks, estimate)
                self._add_phase(phase, opened)

    def _add_phase(self, phase: Section, opened: OpenSection) -> None:
        if opened.measurement.pending:  # a timeout or Ctrl-C struck while it was being read
            opened.measurement.pending, opened.measurement.devices = False, {}
            opened.measurement.unknown["peak"] = "it was interrupted as it ended"
        phase = profiles.without_padding(phase)
        self._recording.attempt.phases.append(phase)
        # The judge comes after the body has returned, when the tensors behind a hint are gone.
        if opened.trace and table.check_keywords(phase, Circumstances(FIGURES)).failures:
            self._recording.look_for_unused_graphs(opened)

    def _parse(self, keywords: Mapping[str, object]) -> Keywords:
        parsed = parse_keywords(keywords, table.PARSERS)
        given = {name: value for name, value in parsed.items() if value is not None}
        return {**table.inherited(self._recording.spec.keywords), **given}

    def _enclosing(self) -> str:
        recording, path = _enclosing_phase.get()
        return path if recording is self._recording else ""

    def _within(self) -> SectionId:
        return SectionId("phase", name) if (name := self._enclosing()) else WHOLE_TEST

    def _name(self, name: str) -> str:
        enclosing = self._enclosing()
        return self._recording.unique_name(f"{enclosing}/{name}" if enclosing else name)


@contextlib.contextmanager
def _usage(call_name: str) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except KeywordError as error:
        raise pytest.UsageError(f"{call_name}: {error}") from None


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise KeywordError("the name must be text that is not empty")


def _parse_leak_check(warmup: object, also_gate: object) -> Collection[str]:
    """Return the figures that are also gated."""
    if warmup is None:
        raise KeywordError("warmup: give a number, which may be 0")
    parsers: dict[str, Callable[[Any], Any]] = {
        "warmup": partial(parse_count, least=0),
        "also_gate": partial(parse_figures, among=levels.MAY_ALSO_GATE),
    }
    return parse_keywords({"warmup": warmup, "also_gate": also_gate}, parsers)["also_gate"] or ()


def _is_keyword(name: str, value: object) -> bool:
    return name in table.PARSERS and (name == "also_gate" or not is_axis(value))


def _kept(measurement: Measurement) -> int:
    return max((abs(figures.residual or 0) for figures in measurement.devices.values()), default=0)
