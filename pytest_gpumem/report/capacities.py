"""The capacities of a run, as every report lists them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_gpumem.data.capacities import format_number, has_fallen, movement
from pytest_gpumem.data.results import CapacityData, Result
from pytest_gpumem.data.sizes import format_size


class Row(NamedTuple):
    test: Result
    fixture: str | None
    name: str
    data: CapacityData

    @property
    def owner(self) -> str:
        nodeid = self.test["nodeid"]
        return f"fixture {self.fixture} of {nodeid}" if self.fixture else nodeid

    @property
    def has_fallen(self) -> bool:
        old, new = self.data["baseline"], self.data["number"]
        return old is not None and (new is None or has_fallen(old, new))

    @property
    def against_baseline(self) -> str:
        old, new = self.data["baseline"], self.data["number"]
        return format_number(new) if old is None and new is not None else movement(old, new)

    @property
    def costs(self) -> str:
        costs = self.data["costs"].items()
        return ", ".join(f"{use} {format_size(size)}" for use, size in costs if size)


def rows_of(test: Result) -> Iterator[Row]:
    for section in (test, *test["fixtures"]):
        for name, data in section["capacities"].items():
            yield Row(test, section["name"] or None, name, data)


def distinct_rows(tests: Iterable[Result]) -> list[Row]:
    """Those that fell come first. A fixture's is listed by all its tests, and shown once."""
    rows: dict[tuple[object, ...], Row] = {}
    for row in (row for test in tests for row in rows_of(test)):
        owner = row.fixture or row.test["nodeid"], row.test["gpu"]
        rows.setdefault((*owner, row.name, row.against_baseline), row)
    return sorted(rows.values(), key=lambda row: not row.has_fallen)
