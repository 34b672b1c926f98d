"""Holds a JSON document to a schema that is written as type annotations.

Unknown keys are kept, since a later release may add some within one format.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Container
from functools import cache
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}
LARGEST_NUMBER = 2**62  # so that a difference of two sizes still fits pandas' Int64

_Reader = Callable[[Any], Any]
Default = Callable[[str, Any], Any]
"""From an absent key and its annotation to its value. It may raise `absent(key)`."""


class Rule(NamedTuple):
    """In `Annotated`: what a value must be, beyond its type."""

    expected: str
    holds: Callable[[Any], object]


class Mismatch(Exception):
    """A value cannot be right. `str()` gives its place in the document, and why."""

    def __init__(self, problem: str, where: str = "") -> None:
        self.problem, self.where = problem, where

    def __str__(self) -> str:
        return f"{self.where.lstrip('.')} {self.problem}".lstrip()


def absent(key: str, where: str = "") -> Mismatch:
    return Mismatch(f'has no "{key}"', where)


def wrong(value: object, expected: str, where: str = "") -> Mismatch:
    return Mismatch(f"must be {expected}, not {json.dumps(value)[:60]}", where)


def _refuse(key: str, annotation: Any) -> Any:
    raise absent(key)


def conform(document: object, annotation: Any, default: Default = _refuse) -> Any:
    """Return a checked copy of `document`. An absent key that is required takes its `default`."""
    return _reader(annotation, default)(document)


def _at(step: str, key: object, read: _Reader, value: object) -> Any:
    try:
        return read(value)
    except Mismatch as error:
        error.where = step.format(key) + error.where
        raise


@cache
def _reader(annotation: Any, default: Default) -> _Reader:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return lambda value: value
    if is_typeddict(annotation):
        fields = get_type_hints(annotation, include_extras=True)
        return _record(fields, annotation.__required_keys__, default)
    if origin is Annotated:
        return _ruled(_reader(arguments[0], default), arguments[1])
    if origin is Literal:
        choices = "one of " + ", ".join(map(json.dumps, arguments))
        return _ruled(lambda value: value, Rule(choices, arguments.__contains__))
    if origin is list:
        return _sequence(arguments[0], _reader(arguments[0], default))
    if origin is dict:
        is_free = arguments[1] is Any
        return _scalar(dict) if is_free else _mapping(_reader(arguments[1], default))
    kinds = arguments or (annotation,)
    if all(kind in _NAMES for kind in kinds):
        return _scalar(*kinds)
    # Otherwise it is `X | None` or `X | list[X]`.
    usual, other = (_reader(kind, default) for kind in kinds)
    shape = get_origin(kinds[1]) or kinds[1]
    return lambda value: other(value) if type(value) is shape else usual(value)


def _scalar(*kinds: type) -> _Reader:
    expected = " or ".join(_NAMES[kind] for kind in kinds)

    def read(value: Any) -> Any:
        kind = type(value)
        if kind is float and float not in kinds and value.is_integer():
            kind, value = int, int(value)  # jq and pandas may save 1024 as 1024.0
        if kind not in kinds and not (kind is int and float in kinds):
            raise wrong(value, expected)
        if kind is int and str not in kinds and abs(value) >= LARGEST_NUMBER:
            raise wrong(value, "below 2**62")
        return value

    return read


def _ruled(typed: _Reader, rule: Rule) -> _Reader:
    def read(value: Any) -> Any:
        try:
            if rule.holds(checked := typed(value)):
                return checked
        except Mismatch as error:
            if error.where:  # the fault is deeper, and better told there
                raise
        raise wrong(value, rule.expected)

    return read


def _sequence(annotation: Any, item: _Reader) -> _Reader:
    as_list = _scalar(list)

    def read(value: Any) -> Any:
        if annotation is float and {*map(type, as_list(value))} <= {int, float}:
            return value  # timelines are most of a traced run's file
        return [_at("[{}]", index, item, entry) for index, entry in enumerate(as_list(value))]

    return read


def _mapping(item: _Reader) -> _Reader:
    as_dict = _scalar(dict)

    def read(value: Any) -> Any:
        keys = list(as_dict(value))
        if all(map(str.isdigit, keys)):  # devices, in whatever order a tool saved them
            keys.sort(key=lambda key: (len(key), key))
        return {key: _at("[{!r}]", key, item, value[key]) for key in keys}

    return read


def _record(fields: dict[str, Any], required: Container[str], default: Default) -> _Reader:
    readers = {key: _reader(annotation, default) for key, annotation in fields.items()}
    as_dict = _scalar(dict)

    needed = [key for key in fields if key in required]
    # Most figures are 0, so each field remembers the last plain number that it took as it was.
    last: dict[str, int] = {}

    def read(value: Any) -> Any:
        record = dict(as_dict(value))
        for key, item in record.items():
            if (type(item) is not int or last.get(key) != item) and key in readers:
                record[key] = _at(".{}", key, readers[key], item)
                if type(item) is int:
                    last[key] = item
        for key in needed:
            if key not in record:
                record[key] = default(key, fields[key])
        return record

    return read
