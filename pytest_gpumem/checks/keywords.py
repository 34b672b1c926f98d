"""Parsing the keywords that users give."""

from __future__ import annotations

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.sizes import Size, parse_size

EstimateSource = Size | Estimate | Callable[..., Size | Estimate]
Parser = Callable[[Any], Any]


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


def parse_figures(value: object, among: Sequence[str]) -> tuple[str, ...]:
    """One name, or a list of them."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset):
        raise ValueError(f"{value!r} is not a list of figures; give some of {', '.join(among)}")
    for name in names:
        if name not in among:
            hint = did_you_mean(str(name), among)
            raise ValueError(f"{name!r} is not one of {', '.join(among)}{hint}")
    return tuple(name for name in among if name in names)


def parse_estimate(value: object) -> object:
    """A function is called later, by `resolve_estimate`."""
    return value if callable(value) else _as_estimate(value)


def resolve_estimate(
    keywords: Mapping[str, Any], parameters: Mapping[str, object]
) -> Estimate | None:
    """The estimate among `keywords`. A function gets those of `parameters` that it names."""
    source = keywords.get("estimate")
    if source is None or isinstance(source, Estimate):
        return source
    signature = inspect.signature(source)
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    arguments = {k: v for k, v in parameters.items() if takes_all or k in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        known = ", ".join(parameters) or "none"
        raise KeywordError(
            f"the estimate function is {error}; the parameters here are: {known}"
        ) from None
    value = source(**arguments)
    try:
        return _as_estimate(value)
    except ValueError as error:
        raise KeywordError(f"the estimate function's result: {error}") from None


def _as_estimate(value: object) -> Estimate:
    return value if isinstance(value, Estimate) else Estimate(parse_size(value))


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
