"""A test's entry in a baseline file."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

from pytest_gpumem.data.results import Result, SectionData, Site

GATED_FIGURES: Final = ("peak", "residual")
GROUPS: Final = {"phase": "phases", "fixture": "fixtures"}

Record = dict[str, Any]
"""The gated figures: each a size, or for several cards a list of sizes. May have "sites"."""
Entry = dict[str, Any]
"""The test's own record, with its "environment" and the records of its "phases" and "fixtures".

"children" counts the other processes that took part: their contexts are in none of the figures."""

_COUNT_KEY = re.compile(r"1 gpu|([2-9]|[1-9][0-9]{1,3}) gpus")


def count_key(gpus_used: int) -> str:
    """A test that used no card is filed with those that used one, so that a change is compared."""
    return f"{gpus_used} gpus" if gpus_used > 1 else "1 gpu"


def find_record(entry: Entry, kind: str, name: str) -> Record | None:
    if kind == "test":
        return entry if "peak" in entry else None
    record: Record | None = entry.get(GROUPS[kind], {}).get(name)
    return record


def recorded_sizes(record: Record, figure: str) -> list[int]:
    """Busiest card first."""
    sizes = record[figure]
    return sorted(sizes, reverse=True) if isinstance(sizes, list) else [sizes]


def records(entry: Entry) -> Iterator[tuple[str, str, Record]]:
    """Each record of `entry`, with its kind and name."""
    if "peak" in entry:
        yield "test", "", entry
    for kind, group in GROUPS.items():
        for name, record in entry.get(group, {}).items():
            yield kind, name, record


def figures_of(entry: Entry) -> dict[tuple[str, str, str], list[int]]:
    return {
        (kind, name, figure): recorded_sizes(record, figure)
        for kind, name, record in records(entry)
        for figure in GATED_FIGURES
    }


def site_key(site: Site) -> str:
    """Names a line by its text, so that it is still found after lines above it are added."""
    if not site["line"]:  # a cuBLAS workspace, say
        return site["file"]
    backward = " (backward)" if site["backward"] else ""
    return f"{site['file']} in {site['function']}: {site['code']}{backward}"


def sizes_by_site(sites: Iterable[Site]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for site in sites:
        sizes[site_key(site)] += site["size"]
    return sizes


def grown_sites(sites: Sequence[Site], before: Mapping[str, int]) -> list[tuple[int, Site]]:
    """The lines that hold more than `before` has for them, with how much, largest rise first."""
    rises = sizes_by_site(sites)
    rises.subtract(before)
    first = {site_key(site): site for site in reversed(sites)}
    return [(rise, first[key]) for key, rise in rises.most_common() if rise > 0]


def entry_of(result: Result) -> Entry | None:
    """What `result` would record; None if nothing of it belongs in the baselines."""
    count = max(result["gpus_used"], 1)
    entry = _record_of(result, count) or {}
    for group, sections in (("phases", result["phases"]), ("fixtures", result["fixtures"])):
        found = {s["name"]: record for s in sections if (record := _record_of(s, count))}
        if found:
            entry[group] = found
    processes = (p for section in (result, *result["fixtures"]) for p in section["processes"])
    if entry and (children := {p["pid"] for p in processes if p["command"] != "pytest"}):
        entry["children"] = len(children)
    return {**entry, "environment": result["environment"]} if entry else None


def _record_of(section: SectionData, count: int) -> Record | None:
    if not section["in_baselines"]:
        return None
    record: Record = {}
    for figure in GATED_FIGURES:
        values = [device[figure] for device in section["devices"].values()]
        # Memory that an earlier test left and this one freed is no credit to this one.
        sizes = sorted((max(value, 0) for value in values if value is not None), reverse=True)
        if len(sizes) < max(len(values), count):
            return None
        record[figure] = sizes[:count] if count > 1 else sizes[0]
    if (trace := section["trace"]) and trace["complete"]:
        record["sites"] = {figure: dict(sizes_by_site(trace[figure])) for figure in GATED_FIGURES}
    return record


def validate_tests(tests: object) -> None:
    """Raise a ValueError that names the first key whose value cannot be right."""
    for nodeid, by_count in _items(tests, '"tests"'):
        for key, entry in _items(by_count, f'"{nodeid}"'):
            where = f'"{nodeid}" > "{key}"'
            if not _COUNT_KEY.fullmatch(key):
                raise ValueError(f'{where} must be a number of cards, such as "1 gpu" or "2 gpus"')
            _validate_entry(entry, int(key.split()[0]), where)


def _validate_entry(entry: Any, count: int, where: str) -> None:
    keys = {key for key, _ in _items(entry, where)}
    _items(entry.get("environment", {}), f'{where} > "environment"')
    if not _is_size(entry.get("children", 0)):
        raise ValueError(f'{where} > "children" must be a whole number')
    if keys & set(GATED_FIGURES) or not keys & set(GROUPS.values()):
        _validate_record(entry, count, where)
    for group in GROUPS.values():
        for name, record in _items(entry.get(group, {}), f'{where} > "{group}"'):
            _validate_record(record, count, f'{where} > "{group}" > "{name}"')


def _validate_record(record: Any, count: int, where: str) -> None:
    _items(record, where)
    for figure in GATED_FIGURES:
        if figure not in record:
            raise ValueError(f'{where} has no "{figure}"')
        sizes = record[figure] if isinstance(record[figure], list) else [record[figure]]
        if len(sizes) != count or not all(map(_is_size, sizes)):
            form = "a whole number of bytes" if count == 1 else f"{count} whole numbers of bytes"
            raise ValueError(f'{where} > "{figure}" must be {form}, not {record[figure]!r:.60}')
    for figure, sites in _items(record.get("sites", {}), f'{where} > "sites"'):
        if not all(_is_size(size) for _, size in _items(sites, f'{where} > "sites" > "{figure}"')):
            raise ValueError(f'{where} > "sites" > "{figure}" must hold whole numbers of bytes')


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _items(value: object, where: str) -> Iterable[tuple[str, Any]]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be an object, not {value!r:.60}")
    return value.items()
