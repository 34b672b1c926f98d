"""A test's entry in a baseline file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, Final

from pytest_gpumem.baselines.traces import record_of_trace
from pytest_gpumem.data.figures import BESIDE_WORKSPACE, CLOSE, FIGURES, IN_BASELINES, is_notable
from pytest_gpumem.data.results import RULES, Kind, Result, SectionData, notes_with_code, size_of
from pytest_gpumem.data.sizes import KiB

GROUPS: Final = {"phase": "phases", "fixture": "fixtures"}

TRACE_KEYS: Final = ("sites", "routes", "kinds")
"""Each holds something for each figure. own_peak is there only where it differs from peak."""

SMALLEST_STATE: Final = 64 * KiB
"""Less than this gets no row when an import or an unmarked test leaves it."""

OF_TEARDOWN: Final = " (teardown)"
"""After a fixture's name, it names the section of that fixture's teardown."""

Record = dict[str, Any]
"""The gated figures: each a size, or for several cards a list of sizes.

It may have "corrections", which turn a figure into the repeatable one that is compared; the busiest
card's "peak_beside_workspace"; the "state" that it left and freed; and what it keeps of a trace.
"""
Entry = dict[str, Any]
"""The test's own record, with its "environment" and the records of its "phases" and "fixtures".

"children" counts the other processes that took part: their contexts are in none of the figures."""


def count_key(gpus_used: int, world_size: int | None = None) -> str:
    """A test that used no card is filed with those that used one, so that a change is compared."""
    cards = f"{gpus_used} gpus" if gpus_used > 1 else "1 gpu"
    return f"{cards} of {world_size}" if world_size else cards


def row_id(nodeid: str, kind: Kind) -> str:
    """The id of what a file's import, or a test that is not recorded itself, left on the card."""
    return f"{nodeid}::({'import' if kind == 'import' else 'left behind'})"


def subject_of(row: str) -> str:
    """The inverse of `row_id`."""
    return row.rpartition("::")[0]


def has_older_rules(entry: Entry) -> bool:
    return bool(entry.get("rules", 1) < RULES)


def find_record(entry: Entry, kind: str, name: str) -> Record | None:
    if kind == "test":
        return entry if "peak" in entry else None
    record: Record | None = entry.get(GROUPS[kind], {}).get(name)
    return record


def recorded_sizes(record: Record, figure: str) -> list[int]:
    """Busiest card first."""
    sizes = record[figure]
    return sorted(sizes, reverse=True) if isinstance(sizes, list) else [sizes]


def repeatable_sizes(record: Record, figure: str) -> list[int]:
    """What is compared: the recorded sizes, less what chance had added to them."""
    sizes, corrections = recorded_sizes(record, figure), record.get("corrections", {})
    if figure not in corrections:
        return sizes
    by = corrections[figure] if isinstance(corrections[figure], list) else [corrections[figure]]
    return [size + correction for size, correction in zip(sizes, by, strict=True)]


def records(entry: Entry) -> Iterator[tuple[str, str, Record]]:
    """Each record of `entry`, with its kind and name."""
    if "residual" in entry:
        yield "test", "", entry
    for kind, group in GROUPS.items():
        for name, record in entry.get(group, {}).items():
            yield kind, name, record


def left_by(record: Record) -> Counter[tuple[str, int]]:
    """How many blocks it left, by holder and size."""
    left = record.get("state", {}).get("left", {})
    sizes = ((holder, found.get("sizes", {})) for holder, found in left.items())
    return Counter({(name, int(size)): n for name, counts in sizes for size, n in counts.items()})


def figures_of(entry: Entry) -> dict[tuple[str, str, str], list[int]]:
    return {
        (kind, name, figure): repeatable_sizes(record, figure)
        for kind, name, record in records(entry)
        for figure in FIGURES
        if figure in record
    }


def left_behind_by(result: Result) -> Entry | None:
    """The entry for what an import or a test left, where the test itself is not recorded.

    A later test that inherits this state builds it when run alone.
    """
    state, residual = result["state"] or {}, result["residual"]
    left = sum(size * count for (_, size), count in left_by({"state": state}).items())
    if residual is None or left < SMALLEST_STATE:
        return None
    entry = {"kind": result["kind"], "residual": max(residual, 0), "state": state}
    return entry | {"environment": result["environment"]}


def entry_of(result: Result) -> Entry | None:
    """What a test's `result` would record; None if nothing of it belongs in the baselines."""
    count = max(result["gpus_used"], 1)
    entry = _record_of(result, count, result["rules"]) or {}
    for group, sections in (("phases", result["phases"]), ("fixtures", result["fixtures"])):
        found = {
            s["name"]: record for s in sections if (record := _record_of(s, count, result["rules"]))
        }
        if found:
            entry[group] = found
    processes = (p for section in (result, *result["fixtures"]) for p in section["processes"])
    if entry and (children := {p["pid"] for p in processes if p["command"] != "pytest"}):
        entry["children"] = len(children)
    if entry and result["rules"]:
        entry["rules"] = result["rules"]
    return {**entry, "environment": result["environment"]} if entry else None


def _record_of(section: SectionData, count: int, rules: int | None) -> Record | None:
    if not section["in_baselines"]:
        return None
    record: Record = {}
    for figure in IN_BASELINES if rules else (*CLOSE, *section["also_gate"]):
        values = [size_of(device, figure) for device in section["devices"].values()]
        # Memory that an earlier test left and this one freed is no credit to this one.
        sizes = sorted((max(value, 0) for value in values if value is not None), reverse=True)
        if len(sizes) < max(len(values), count):
            if figure in ("peak", "residual"):
                return None
            continue
        record[figure] = sizes[:count] if count > 1 else sizes[0]
        steady = section["steady"].get(figure, sizes)
        if any(by := [new - old for new, old in zip(steady[:count], sizes, strict=False)]):
            record.setdefault("corrections", {})[figure] = by if count > 1 else by[0]
    if beside := section["steady"].get(BESIDE_WORKSPACE):
        record[BESIDE_WORKSPACE] = beside[0]
    given = {n: each for n, each in section["capacities"].items() if each["number"] is not None}
    extras = {
        "state": section["state"],
        "found": section["found"],
        "failed_allocations": section["failed_allocations"],
        "escaped": section["escaped"],
        "bits": min((f["bits"] for f in notes_with_code(section, "quantized").values()), default=0),
        "capacities": {name: each["number"] for name, each in given.items()},
        "capacity_costs": {name: each["costs"] for name, each in given.items() if each["costs"]},
        "gave_back": section["gave_back"],
        "stayed": section["stayed"],
    }
    record |= {key: value for key, value in extras.items() if value}
    if (trace := section["trace"]) and trace["complete"]:
        notable = [name for name in IN_BASELINES if is_notable(name, size_of(section, name))]
        record |= record_of_trace(trace, [*section["also_gate"], *notable])
    return record
