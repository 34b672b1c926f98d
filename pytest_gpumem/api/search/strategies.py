"""Draws from a Hypothesis strategy and shrinks within it, alike in every run."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping
from random import Random
from typing import Any

import hypothesis
from hypothesis import errors
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.strategies import SearchStrategy

from pytest_gpumem.checks.keywords import KeywordError
from pytest_gpumem.startup import patches

_DRAWS = 150
_SHARE_OF_ENDS = 0.25


def sample(name: str, strategy: SearchStrategy[Any], seed: int) -> tuple[list[Any], list[int]]:
    """Values from the simplest to the largest, and which of them are its ends."""
    drawn: dict[str, Any] = {}

    def keep(value: object) -> bool:
        drawn.setdefault(repr(value), value)
        return False

    try:
        _find(strategy, keep, seed)
    except errors.Unsatisfiable:
        pass
    except errors.InvalidArgument as error:
        raise KeywordError(f"{name}: {error}") from None
    if not drawn:
        raise KeywordError(f"{name} is empty: {strategy!r} gives no value")
    simplest, *others = drawn.values()  # Hypothesis begins with it
    values = [simplest, *sorted(others, key=lambda value: abs(_size(value)))]
    sizes = [_size(value) for value in values]
    return values, sorted({0, sizes.index(min(sizes)), sizes.index(max(sizes)), len(values) - 1})


def shrink(
    strategy: SearchStrategy[Any], seed: int, start: object, breaks: Callable[[Any], bool]
) -> None:
    """Offer `breaks` ever simpler values than `start`, which `sample` drew and which breaks.

    Hypothesis shrinks only what it has drawn, so the same draws are made again up to that one.
    """
    verdicts: dict[str, bool] = {}
    wanted = repr(start)

    def condition(value: object) -> bool:
        if (key := repr(value)) not in verdicts:
            verdicts[key] = key == wanted or (wanted in verdicts and breaks(value))
        return verdicts[key]

    _find(strategy, condition, seed)


def _find(strategy: SearchStrategy[Any], condition: Callable[[Any], bool], seed: int) -> None:
    settings = hypothesis.settings(
        max_examples=_DRAWS,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        verbosity=hypothesis.Verbosity.quiet,
        print_blob=False,
        backend="hypothesis",
    )
    patches.STRATEGY_CONSTANTS.wrap(HypothesisProvider, "_maybe_draw_constant", _maybe_an_end)
    try:
        with warnings.catch_warnings(), contextlib.suppress(errors.NoSuchExample):
            # It looks for what holds its generator, and cannot see objects that are frozen.
            warnings.filterwarnings("ignore", "It looks like `register_random`")
            hypothesis.find(strategy, condition, settings=settings, random=Random(seed))
    finally:
        patches.STRATEGY_CONSTANTS.undo()


def _maybe_an_end(
    _original: object, provider: Any, kind: str, constraints: Mapping[str, Any], **_: object
) -> object:
    if kind not in ("integer", "float") or provider._random.random() > _SHARE_OF_ENDS:
        return None
    return constraints[provider._random.choice(("min_value", "max_value"))]


def _size(value: object) -> float:
    if isinstance(value, int | float):
        return value if value == value else 0  # NaN has no place in an order
    if isinstance(value, list | tuple):
        return len(value) + sum(abs(_size(each)) for each in value)
    return len(value) if isinstance(value, str | bytes | dict | set) else 0
