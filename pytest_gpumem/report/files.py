"""The results file: what `--gpumem-json` writes and every other report reads back."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints, is_typeddict

from pytest_gpumem.data import jsonfile
from pytest_gpumem.data.jsonfile import DamagedFile
from pytest_gpumem.data.results import FORMAT, Result, Results

# The annotations in results.py are the schema. A key that is absent reads as None, as empty or as
# its default here. A number has no default unless it is listed: an absent size is never zero.
_REQUIRED = {"tests", "nodeid", "verdict"}
_DEFAULTS = {"start": 0.0, "end": 0.0, "gpus_used": 0, "outcome": "passed"}
_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}
_LARGEST = 2**62  # so that a difference of two sizes still fits pandas' Int64

_Reader = Callable[[Any], Any]


def render(results: Results) -> str:
    """Return the file's text, a test to a line: small, and still fit for grep and diff."""
    head = {key: value for key, value in results.items() if key != "tests"}
    tests = ",\n".join(json.dumps(test) for test in results["tests"])
    return f'{json.dumps(head)[:-1]}, "tests": [\n{tests}\n]}}\n'


def read_results(*paths: str | os.PathLike[str]) -> Results:
    """Return the tests of all these files, in order, or raise DamagedFile."""
    if not paths:
        raise TypeError("name at least one results file, as written by --gpumem-json")
    files = [_read_one(Path(path)) for path in paths]
    return {
        "format": FORMAT,
        "environment": _merge_environments([file["environment"] for file in files]),
        "tests": [test for file in files for test in file["tests"]],
    }


def _read_one(path: Path) -> Results:
    document = jsonfile.check_format(jsonfile.read(path), str(path), FORMAT)
    if not isinstance(document.get("tests"), list):
        raise DamagedFile(f'{path}: has no "tests" list; give a file written by --gpumem-json')
    try:
        results: Results = _reader(Results)(document)
    except _Mismatch as error:
        raise DamagedFile(f"{path}: {error.where.lstrip('.')} {error}") from None
    for index, (test, saved) in enumerate(zip(results["tests"], document["tests"], strict=True)):
        _complete(test, saved)
        for device, rows in test["timeline"].items():
            if any(len(row) != 4 for row in rows):
                where = f"tests[{index}].timeline[{device!r}]"
                raise DamagedFile(f"{path}: {where} must have four numbers in each row")
    return results


def _complete(test: Result, saved: dict[str, Any]) -> None:
    """Work out the absent keys that others imply."""
    if "path" not in saved:
        test["path"] = test["nodeid"].partition("::")[0]
    if "outcome" not in saved and test["verdict"] == "failed":
        test["outcome"] = "failed"
    if "gpus_used" not in saved:
        test["gpus_used"] = sum(bool(device["peak"]) for device in test["devices"].values())


def _merge_environments(environments: list[dict[str, Any]]) -> dict[str, Any]:
    """Where the files disagree on a key, list each value once."""
    seen: dict[str, list[Any]] = {}
    for environment in environments:
        for key, value in environment.items():
            if value not in seen.setdefault(key, []):
                seen[key].append(value)
    return {key: values[0] if len(values) == 1 else values for key, values in seen.items()}


class _Mismatch(Exception):
    where = ""


def _wrong(value: object, expected: str) -> _Mismatch:
    return _Mismatch(f"must be {expected}, not {json.dumps(value)[:60]}")


def _at(step: str, key: object, read: _Reader, value: object) -> Any:
    try:
        return read(value)
    except _Mismatch as error:
        error.where = step.format(key) + error.where
        raise


@cache
def _reader(annotation: Any) -> _Reader:
    """Return a function that checks a value against `annotation` and fills in absent keys."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return lambda value: value
    if is_typeddict(annotation):
        return _record(get_type_hints(annotation))
    if origin is Literal:
        return _choice(arguments)
    if origin is list:
        return _sequence(arguments[0])
    if origin is dict:
        return _mapping(arguments[1])
    kinds = arguments or (annotation,)
    if all(kind in _NAMES for kind in kinds):
        return _scalar(*kinds)
    [present] = (_reader(kind) for kind in kinds if kind is not type(None))
    return lambda value: None if value is None else present(value)


def _scalar(*kinds: type) -> _Reader:
    expected = " or ".join(_NAMES[kind] for kind in kinds)

    def read(value: Any) -> Any:
        kind = type(value)
        if kind is float and float not in kinds and value.is_integer():
            kind, value = int, int(value)  # jq and pandas may save 1024 as 1024.0
        if kind not in kinds and not (kind is int and float in kinds):
            raise _wrong(value, expected)
        if kind is int and str not in kinds and abs(value) >= _LARGEST:
            raise _wrong(value, "below 2**62")
        return value

    return read


def _sequence(annotation: Any) -> _Reader:
    item, as_list = _reader(annotation), _scalar(list)

    def read(value: Any) -> Any:
        if annotation is float and {*map(type, as_list(value))} <= {int, float}:
            return value  # timelines are most of a traced run's file
        return [_at("[{}]", index, item, entry) for index, entry in enumerate(as_list(value))]

    return read


def _mapping(annotation: Any) -> _Reader:
    item, as_dict = _reader(annotation), _scalar(dict)

    def read(value: Any) -> Any:
        keys = list(as_dict(value))
        if all(map(str.isdigit, keys)):  # devices, in whatever order a tool saved them
            keys.sort(key=lambda key: (len(key), key))
        return {key: _at("[{!r}]", key, item, value[key]) for key in keys}

    return read


def _choice(choices: tuple[str, ...]) -> _Reader:
    def read(value: Any) -> Any:
        if value not in choices:
            raise _wrong(value, "one of " + ", ".join(map(json.dumps, choices)))
        return value

    return read


def _record(fields: dict[str, Any]) -> _Reader:
    readers = {key: _reader(annotation) for key, annotation in fields.items()}
    as_dict = _scalar(dict)

    def default(key: str) -> Any:
        annotation = fields[key]
        kind = get_origin(annotation) or annotation
        if key in _DEFAULTS:
            return _DEFAULTS[key]
        if type(None) in get_args(annotation) and kind not in (list, dict):
            return None
        if key not in _REQUIRED and kind in (list, dict, str, bool):
            return kind()
        raise _Mismatch(f'has no "{key}"')

    def read(value: Any) -> Any:
        saved = as_dict(value)
        # Keys that a later release added within this format are kept.
        return saved | {
            key: _at(".{}", key, reader, saved[key]) if key in saved else default(key)
            for key, reader in readers.items()
        }

    return read
