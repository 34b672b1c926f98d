"""The keywords that the marker, phases and sweeps share."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.results import FIGURES
from pytest_gpumem.data.sizes import DEFAULT_TOLERANCE, Allowance, Size, parse_size

EstimateSource = Size | Estimate | Callable[..., Size | Estimate]
Parser = Callable[[Any], Any]


@dataclass(frozen=True)
class Checks:
    max_peak: int | None = None
    max_residual: int | None = None
    max_collected: int | None = None
    max_reserved: int | None = None
    max_non_torch: int | None = None
    max_imbalance: float | None = None
    estimate: Estimate | Callable[..., Size | Estimate] | None = None
    max_undershoot: Allowance = Allowance()  # noqa: RUF009 - frozen
    max_overshoot: Allowance | None = None
    tolerance: Allowance = DEFAULT_TOLERANCE
    baseline: bool = True

    @functools.cached_property
    def limits(self) -> dict[str, int]:
        """The `max_*` sizes that are set, by figure."""
        sizes = {figure: getattr(self, f"max_{figure}") for figure in FIGURES}
        return {figure: size for figure, size in sizes.items() if size is not None}

    def inherited(self) -> Checks:
        """What a phase or sweep point starts from."""
        return Checks(tolerance=self.tolerance, baseline=self.baseline)

    def estimate_for(self, parameters: Mapping[str, object]) -> Estimate | None:
        """The estimate; a function gets those of `parameters` that it names."""
        if self.estimate is None or isinstance(self.estimate, Estimate):
            return self.estimate
        signature = inspect.signature(self.estimate)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        arguments = {k: v for k, v in parameters.items() if takes_all or k in signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            known = ", ".join(parameters) or "none"
            raise KeywordError(
                f"the estimate function is {error}; the parameters here are: {known}"
            ) from None
        value = self.estimate(**arguments)
        try:
            return _as_estimate(value)
        except ValueError as error:
            raise KeywordError(f"the estimate function's result: {error}") from None


class KeywordError(ValueError):
    """A keyword or its value is not valid. The caller knows the place, and adds it."""


def parse_flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is not True or False")
    return value


def parse_count(value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{value!r} is not a whole number of at least {least}")
    return value


def parse_number(value: object, least: float = 0) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not least <= value < math.inf
    ):
        raise ValueError(f"{value!r} is not a number of at least {least}")
    return value


def _as_estimate(value: object) -> Estimate:
    return value if isinstance(value, Estimate) else Estimate(parse_size(value))


CHECK_PARSERS: dict[str, Parser] = {
    **{f"max_{figure}": parse_size for figure in FIGURES},
    "max_imbalance": lambda value: parse_number(value, least=1),
    "estimate": lambda value: value if callable(value) else _as_estimate(value),
    "max_undershoot": Allowance.parse,
    "max_overshoot": Allowance.parse,
    "tolerance": Allowance.parse,
    "baseline": parse_flag,
}


def parse_keywords(keywords: Mapping[str, object], parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """Parse each value. None is kept as it is: it stands for the default."""
    parsed = {}
    for name, value in keywords.items():
        if name not in parsers:
            raise KeywordError(
                f"unknown keyword {name!r}{did_you_mean(name, parsers)}; "
                f"the keywords are {', '.join(parsers)}"
            )
        try:
            parsed[name] = None if value is None else parsers[name](value)
        except ValueError as error:
            raise KeywordError(f"{name}: {error}") from None
    return parsed


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
