"""Results as pandas tables, and those as CSV."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import pandas as pd

from pytest_gpumem.data.figures import FIGURES, IN_BASELINES
from pytest_gpumem.data.kinds import KINDS
from pytest_gpumem.data.results import Result, Results, SectionData, size_of
from pytest_gpumem.report import capacities
from pytest_gpumem.report.files import read_results

Rows = Literal["tests", "phases", "devices", "modules", "capacities"]
_Row = dict[str, Any]

_SIZES = dict.fromkeys(FIGURES, "Int64")
_TEST = dict.fromkeys(("nodeid", "model", "quant", "gpu", "verdict"), "string")
_SECTION = _SIZES | dict.fromkeys([*(f"baseline_{n}" for n in IN_BASELINES), "estimate"], "Int64")
_KINDS = dict.fromkeys([*KINDS, *(f"baseline_{kind}" for kind in KINDS)], "Int64")
_REMARKS = {"failed_checks": "string", "notes": "string"}
_COLUMNS = {
    "tests": _TEST
    | _SECTION
    | {"outcome": "string", "gated": "boolean", "gpus_used": "Int64"}
    | _REMARKS
    | _KINDS
    | {"room": "Int64"},
    "phases": _TEST | {"phase": "string"} | _SECTION | _REMARKS | _KINDS,
    "modules": _TEST
    | {"phase": "string", "module": "string", "peak": "Int64", "baseline_peak": "Int64"},
    "devices": _TEST | {"phase": "string", "device": "string"} | _SIZES,
    "capacities": _TEST
    | {"fixture": "string", "capacity": "string", "number": "Float64", "baseline": "Float64"},
}


def load_results(*paths: str | os.PathLike[str], rows: Rows = "tests") -> pd.DataFrame:
    """Return files written by `--gpumem-json` as one table.

    It has a row for each test, phase or capacity, or for each device or module of each test and
    phase. The kinds of memory and the modules are known for traced runs.
    Sizes are bytes in `Int64` columns, where "not measured" is `pandas.NA`.
    """
    return to_frame(read_results(*paths), rows)


def to_frame(results: Results, rows: Rows = "tests") -> pd.DataFrame:
    if rows not in _ROWS:
        raise ValueError(f"rows={rows!r} is not one of {', '.join(map(repr, _ROWS))}")
    return table([row for test in results["tests"] for row in _ROWS[rows](test)], _COLUMNS[rows])


def table(rows: list[_Row], columns: Mapping[str, str]) -> pd.DataFrame:
    # A column at a time: from records, pandas would pass a size beside a None through float.
    return pd.DataFrame(
        {
            name: pd.Series([_storable(row[name]) for row in rows], dtype=dtype)
            for name, dtype in columns.items()
        }
    )


def render(results: Results, rows: Rows = "tests") -> str:
    return to_csv(to_frame(results, rows))


def to_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV in which a spreadsheet finds no formula."""
    safe = frame.copy()
    for name in map(str, frame.select_dtypes("string").columns):
        safe[name] = frame[name].str.replace(r"^(\s*[=+\-@]|[\t\r])", r"'\1", regex=True)
    # With CRLF, as RFC 4180 has it, every Python quotes a field that holds either character.
    return safe.to_csv(index=False, lineterminator="\r\n")


def _storable(value: object) -> object:
    """Arrow-backed strings refuse the lone surrogates of an undecodable file name."""
    return value.encode("utf-8", "backslashreplace").decode() if isinstance(value, str) else value


def _section_row(test: Result, section: SectionData) -> _Row:
    baseline, estimate = section["baseline"], section["estimate"]
    checks = [
        failure["check"]
        for failure in test["failures"]
        if section is test or failure["phase"] == section["name"]
    ]
    return {
        **test,
        **section,
        "phase": None if section is test else section["name"],
        **{f"baseline_{name}": size_of(baseline or {}, name) for name in IN_BASELINES},
        **_by_kind("", section["kinds"]),
        **_by_kind("baseline_", baseline["kinds"] if baseline else None),
        "room": _room(test),
        "estimate": estimate["peak"] if estimate else None,
        "failed_checks": ", ".join(dict.fromkeys(checks)),
        "notes": "; ".join(section["notes"]),
    }


def _room(test: Result) -> int | None:
    """A table has no place to mark an upper bound."""
    cards = test["cards"].values()
    rooms = [] if any(card["lacks_context"] for card in cards) else [c["room"] for c in cards]
    return min(rooms, default=None)


def _by_kind(prefix: str, sizes: Mapping[str, int] | None) -> _Row:
    return {prefix + kind: None if sizes is None else sizes.get(kind, 0) for kind in KINDS}


def _module_rows(test: Result) -> Iterator[_Row]:
    for section in (test, *test["phases"]):
        if (now := section["modules"]) is None:
            continue
        before = section["baseline"]["modules"] if section["baseline"] else None
        row = _section_row(test, section)
        for module in now | (before or {}):
            recorded = None if before is None else before.get(module, 0)
            yield {**row, "module": module, "peak": now.get(module, 0), "baseline_peak": recorded}


def _device_rows(test: Result) -> Iterator[_Row]:
    for section in (test, *test["phases"]):
        for device, figures in section["devices"].items():
            yield {**_section_row(test, section), **figures, "device": device}


_ROWS: dict[Rows, Callable[[Result], Iterator[_Row] | list[_Row]]] = {
    "tests": lambda test: [_section_row(test, test)],
    "phases": lambda test: [_section_row(test, phase) for phase in test["phases"]],
    "devices": _device_rows,
    "modules": _module_rows,
    "capacities": lambda test: [
        {**test, "fixture": row.fixture, "capacity": row.name, **row.data}
        for row in capacities.rows_of(test)
    ],
}
