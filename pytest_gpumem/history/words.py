"""What `diff` and `log` both say about a change, before any markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from pytest_gpumem.baselines.differences import Figure, headline
from pytest_gpumem.baselines.entries import find_record
from pytest_gpumem.baselines.layout import SIMULATED
from pytest_gpumem.baselines.traces import grown_lines
from pytest_gpumem.data import kinds
from pytest_gpumem.data.capacities import movement
from pytest_gpumem.history.changes import STATUSES, Change
from pytest_gpumem.report.overview import signed
from pytest_gpumem.report.upkeep import largest_changes, named_size, subject_of

_MOST_CAUSES = 3
_MOST_REMARKS = 6


def totals(changes: Iterable[Change]) -> str:
    found = Counter(change.status for change in changes)
    return ", ".join(f"{found[status]:,} {status}" for status in STATUSES if found[status])


def title(change: Change) -> str:
    """The test's id, and how many cards it uses, if more than one."""
    return change.key.nodeid + ("" if change.key.cards == "1 gpu" else f" ({change.key.cards})")


def place(change: Change, with_folder: bool) -> str:
    owner, quant, gpu = change.filing
    quant = "" if quant == "none" else f", {quant}"
    return f"{owner}{quant}, on {gpu}" + (f", in {change.folder}" if with_folder else "")


def details(change: Change) -> list[str]:
    """A line for each thing that happened to it."""
    lines = []
    for each in change.capacities:
        what = subject_of(Figure(each.kind, each.name, repr(each.capacity), 0))
        lines.append(f"capacity {what}: {movement(each.old, each.new)}")
    if change.status in ("added", "removed"):
        lead = "peak " * (headline(entry := change.new or change.old)[1:3] == ("", "peak"))
        return [lead + named_size(headline(entry)), *lines]
    moved = sorted(change.moved, key=lambda each: each.figure != "peak")
    lines += largest_changes(moved, falls_first=change.status == "improved")
    if former := change.former_name:
        lines.append(f"{'perhaps ' * change.pairing.is_guess}renamed from {former}")
    lines += change.remarks[:_MOST_REMARKS]
    if more := len(change.remarks[_MOST_REMARKS:]):
        lines.append(f"and {more:,} more")
    return lines


def causes(change: Change) -> Iterator[str]:
    """The kinds of memory and the source lines behind its largest rise, if both were traced."""
    traced = []
    for each in change.moved if change.is_traced else ():
        old, new = (find_record(e, each.kind, each.name) or {} for e in (change.old, change.new))
        # own_peak has a trace of its own only where it differs from peak's.
        has_own = all(each.figure in record.get("sites", ()) for record in (old, new))
        figure = "peak" if each.figure == "own_peak" and not has_own else each.figure
        if each.new > each.old and all(figure in record.get("sites", ()) for record in (old, new)):
            traced.append((each.new - each.old, figure, old, new))
    if not traced:
        return
    rise, figure, old, new = max(traced, key=lambda each: each[0])
    if all(record.get("kinds", {}).get(figure) for record in (old, new)):
        then, now = (record["kinds"][figure][0] for record in (old, new))
        for kind, by in kinds.grown(kinds.by_kind(now), kinds.by_kind(then))[:_MOST_CAUSES]:
            module = kinds.module_with_most(dict(kinds.grown(now[kind], then.get(kind, {}))))
            if by > rise // 100 and (module or kind != "other"):
                yield f"{signed(by)}  {kinds.KINDS[kind]}" + (f" in {module}" if module else "")
    for line, by in grown_lines(new["sites"][figure], old["sites"][figure])[:_MOST_CAUSES]:
        if by > rise // 100:
            yield f"{signed(by)}  {line}"


def upgrades(changes: Iterable[Change]) -> list[str]:
    """The versions and settings that differ, since one of them may be the cause."""
    found: dict[str, None] = {}
    for change in changes:
        then, now = change.old.get("environment", {}), change.new.get("environment", {})
        if then != now:
            names = (name for name in then if now.get(name, then[name]) != then[name])
            found |= dict.fromkeys(f"{name} {then[name]} -> {now[name]}" for name in names)
    return sorted(found)


def simulation_notice(changes: Iterable[Change]) -> str:
    is_simulated = any(change.key.file.endswith(SIMULATED) for change in changes)
    return f"A card whose name ends in {SIMULATED} is no real GPU." if is_simulated else ""
