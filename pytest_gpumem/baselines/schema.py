"""What a baseline file may hold."""

from __future__ import annotations

import re
from typing import Annotated, Any, TypedDict

from pytest_gpumem.baselines.entries import GROUPS, Record
from pytest_gpumem.data import schema
from pytest_gpumem.data.figures import BESIDE_WORKSPACE, FIGURES
from pytest_gpumem.data.kinds import Parts
from pytest_gpumem.data.results import Count, Kind, StateData

_COUNT_KEY = re.compile(r"(1 gpu|([2-9]|[1-9][0-9]{1,3}) gpus)( of [1-9][0-9]*)?")
_IN_EVERY_RECORD = ("peak", "residual")

_Bytes = Annotated[int, schema.Rule("a whole number of bytes", lambda size: size >= 0)]


def _object(**fields: Any) -> Any:
    return TypedDict("Object", fields, total=False)  # type: ignore[operator]


_RECORD_FIELDS: dict[str, Any] = {
    **dict.fromkeys(FIGURES, _Bytes | list[_Bytes]),
    "corrections": dict[str, int | list[int]],
    BESIDE_WORKSPACE: _Bytes,
    "state": StateData,
    "sites": dict[str, dict[str, _Bytes]],
    "routes": dict[str, dict[str, dict[str, _Bytes]]],
    "kinds": dict[str, list[Parts]],
}
_Record = _object(**_RECORD_FIELDS)
_Entry = _object(
    **_RECORD_FIELDS,
    **dict.fromkeys(GROUPS.values(), dict[str, _Record]),  # type: ignore[valid-type]
    environment=dict[str, Any],
    children=Count,
    kind=Kind,
)
_Document = _object(tests=dict[str, dict[str, _Entry]])  # type: ignore[valid-type]


def validated(document: dict[str, Any]) -> dict[str, Any]:
    """Raises a `schema.Mismatch` that names the first key whose value cannot be right."""
    checked: dict[str, Any] = schema.conform(document, _Document)
    if "tests" not in checked:
        raise schema.absent("tests")
    for nodeid, by_count in checked["tests"].items():
        for key, entry in by_count.items():
            _validate_entry(entry, key, f"tests[{nodeid!r}][{key!r}]")
    return checked


def _validate_entry(entry: dict[str, Any], key: str, where: str) -> None:
    if not _COUNT_KEY.fullmatch(key):
        raise schema.Mismatch('must be a number of cards, such as "1 gpu" or "2 gpus"', where)
    cards = int(key.split()[0])
    if "kind" in entry:  # of what was left behind, which has no peak
        _validate_record({"peak": 0} | entry, cards, where)
    # A test with baseline=False may still have phases that have one.
    elif entry.keys() & _IN_EVERY_RECORD or not entry.keys() & GROUPS.values():
        _validate_record(entry, cards, where)
    for group in GROUPS.values():
        for name, record in entry.get(group, {}).items():
            _validate_record(record, cards, f"{where}.{group}[{name!r}]")


def _validate_record(record: Record, cards: int, where: str) -> None:
    for figure in _IN_EVERY_RECORD:
        if figure not in record:
            raise schema.absent(figure, where)
    figures = {figure: record[figure] for figure in FIGURES.keys() & record}
    figures |= {f"corrections.{name}": by for name, by in record.get("corrections", {}).items()}
    for figure, sizes in figures.items():
        if (len(sizes) if isinstance(sizes, list) else 1) != cards:
            form = "a whole number of bytes" if cards == 1 else f"{cards} whole numbers of bytes"
            raise schema.wrong(sizes, form, f"{where}.{figure}")
