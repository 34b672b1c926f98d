"""Format 3: one line of JSON for each section.

Every line names its own test, section and file, so no merge can give its figures to another.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Final, TypedDict

from pytest_gpumem.baselines.entries import GROUPS, TRACE_KEYS, Entry, Record, count_key, records
from pytest_gpumem.baselines.layout import Key
from pytest_gpumem.data import jsonfile, schema
from pytest_gpumem.data.figures import BESIDE_WORKSPACE, FIGURES
from pytest_gpumem.data.kinds import Parts
from pytest_gpumem.data.results import Count, Kind, StateData

FORMAT: Final = 3

Document = dict[Key, Entry]

_Bytes = Annotated[int, schema.Rule("a whole number of bytes", lambda size: size >= 0)]
_Positive = Annotated[int, schema.Rule("a whole number from 1", lambda number: number >= 1)]
_Amount = Annotated[float, schema.Rule("a number from 0", lambda number: 0 <= number < math.inf)]
_NAMES = {"test": str, "section": str, "fixture": bool, "gpus": _Positive, "world_size": _Positive}
FIELDS: Final[dict[str, Any]] = {
    **dict.fromkeys(FIGURES, _Bytes | list[_Bytes]),
    "corrections": dict[str, int | list[int]],
    BESIDE_WORKSPACE: _Bytes,
    "state": StateData,
    "found": dict[str, _Bytes],
    "failed_allocations": Count,
    "escaped": list[str],
    "bits": float,
    "capacities": dict[str, _Amount],
    "capacity_costs": dict[str, dict[str, _Bytes]],
    "gave_back": _Bytes,
    "stayed": _Bytes,
    "children": Count,
    "kind": Kind,
    "record_again": bool,
    "migrated_from": _Positive,
    "rules": _Positive,
    "environment": dict[str, Any],
    "sites": dict[str, dict[str, _Bytes]],
    "routes": dict[str, dict[str, dict[str, _Bytes]]],
    "kinds": dict[str, list[Parts]],
}
"""In the order in which they are written."""
_Line = TypedDict("_Line", _NAMES | FIELDS | {"file": str}, total=False)  # type: ignore[misc]


def parse(data: bytes, name: str, file: str) -> Document:
    """Raises a DamagedFile that names the line. One that names no file belongs to `file`."""
    document: Document = {}
    seen: dict[tuple[Key, str, str], int] = {}
    for number, content in jsonfile.parse_lines(data, name):
        key, kind, section, record = checked(content, f"{name}, line {number}", file)
        if (first := seen.setdefault((key, kind, section), number)) != number:
            raise jsonfile.DamagedFile(f"{name}, line {number}: repeats line {first}; keep one")
        add(document, key, kind, section, record)
    return document


def checked(content: object, where: str, file: str) -> tuple[Key, str, str, Record]:
    """A line's entry, the kind and name of its section, and the rest of it."""
    try:
        line = schema.conform(content, _Line)
        if "format" in line:  # only later formats have it
            jsonfile.check_format(line, where, FORMAT)
        section, gpus = line.pop("section", ""), line.pop("gpus", 1)
        # A test with baseline=False has a line with no figures, if its phases have baselines.
        has_figures = section or "environment" not in line or not line.keys().isdisjoint(FIGURES)
        figures = ("residual",) if "kind" in line else ("peak", "residual")
        for needed in ("test", *figures) if has_figures else ("test",):
            if needed not in line:
                raise schema.absent(needed)
        _check_counts(line, gpus)
    except schema.Mismatch as error:
        raise jsonfile.DamagedFile(f"{where}: {error}") from None
    key = Key(line.pop("file", file), line.pop("test"), count_key(gpus, line.pop("world_size", 0)))
    kind = "fixture" if line.pop("fixture", False) else "phase" if section else "test"
    return key, kind, section, line


def add(document: Document, key: Key, kind: str, section: str, record: Record) -> None:
    entry = document.setdefault(key, {})
    if kind == "test":
        entry.update(record)
    else:
        entry.setdefault(GROUPS[kind], {})[section] = record


def names_of(key: Key, kind: str, section: str) -> dict[str, Any]:
    gpus, _, *world_size = key.cards.split()
    names = {"test": key.nodeid, "section": section} | (
        {"fixture": True} if kind == "fixture" else {}
    )
    return names | {"gpus": int(gpus)} | ({"world_size": int(world_size[-1])} if world_size else {})


def render(document: Document) -> tuple[str, str]:
    """The text of the baselines, and that of their traces."""
    figures, traces = [], []
    for key, kind, section, record in _sections(document):
        ordered = {name: record[name] for name in (*FIELDS, *record) if name in record}
        kept = {n: v for n, v in ordered.items() if n not in (*TRACE_KEYS, *GROUPS.values())}
        figures.append(_line(names_of(key, kind, section), kept, key.file))
        if trace := {name: record[name] for name in TRACE_KEYS if name in record}:
            traces.append(_line(names_of(key, kind, section), _stamp(record) | trace, key.file))
    return "".join(figures), "".join(traces)


def add_traces(document: Document, traces: Document) -> None:
    """A trace that was recorded with other figures is stale, and is left out."""
    found = {(key, kind, name): record for key, kind, name, record in _sections(traces)}
    for key, kind, name, record in _sections({k: document[k] for k in traces if k in document}):
        if (trace := found.get((key, kind, name))) and _stamp(trace) == _stamp(record):
            record.update({name: trace[name] for name in TRACE_KEYS if name in trace})


def _stamp(record: Record) -> Record:
    return {name: record.get(name, 0) for name in ("peak", "residual")}


def _sections(document: Document) -> Iterator[tuple[Key, str, str, Record]]:
    """In the order of their lines."""
    for key in sorted(document, key=lambda key: (key.nodeid, key.cards, key.file)):
        if document[key].keys() - GROUPS.values():
            yield key, "test", "", document[key]
        inner = (each for each in records(document[key]) if each[0] != "test")
        yield from ((key, *each) for each in sorted(inner, key=lambda e: (e[0] != "phase", e[1])))


def _line(names: Mapping[str, Any], values: Mapping[str, Any], file: str) -> str:
    pairs: Iterable[tuple[str, Any]] = {**names, **values, "file": file}.items()
    return "{" + ", ".join(f"{json.dumps(k)}: {_ENCODE(v)}" for k, v in pairs) + "}\n"


_ENCODE = json.JSONEncoder(sort_keys=True).encode


def _check_counts(line: Record, gpus: int) -> None:
    if gpus == 1 and "corrections" not in line and list not in map(type, line.values()):
        return
    figures = {figure: line[figure] for figure in FIGURES if figure in line}
    figures |= {f"corrections.{name}": by for name, by in line.get("corrections", {}).items()}
    for figure, sizes in figures.items():
        if (len(sizes) if isinstance(sizes, list) else 1) != gpus:
            form = "a whole number of bytes" if gpus == 1 else f"{gpus} whole numbers of bytes"
            raise schema.wrong(sizes, form, figure)
