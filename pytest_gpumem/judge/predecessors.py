"""What to hold a section to, if it was recorded under another name, card count or not at all."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pytest_gpumem.baselines.entries import (
    GROUPS,
    OF_TEARDOWN,
    Entry,
    Record,
    count_key,
    find_record,
    has_older_rules,
    recorded_sizes,
    records,
    repeatable_sizes,
)
from pytest_gpumem.baselines.likeness import pair_sections
from pytest_gpumem.baselines.renames import Predecessor
from pytest_gpumem.checks.section import Section, SectionId
from pytest_gpumem.data.figures import BESIDE_WORKSPACE, CLOSE, IN_BASELINES, OF_HOST
from pytest_gpumem.data.notes import Note
from pytest_gpumem.judge.attempt import Attempt, Baseline

_OF_TENSORS = ("peak", "own_peak", "residual", "reserved", "reserved_residual")


class Substitute(NamedTuple):
    """An entry or a record that is compared in place of a missing one."""

    record: Record
    why: Note
    is_same_work: bool
    """Otherwise only a rise fails."""


def substitute_entry(baseline: Baseline) -> Substitute | None:
    """For a test that has no entry for the number of cards that it used."""
    used = count_key(baseline.filing.gpus_used, baseline.filing.world_size)
    own = [Predecessor("", baseline.entries, is_likely=True)] if baseline.entries else []
    found = [
        (old, cards, entry)
        for old in own or baseline.predecessors
        for cards, entry in old.entries.items()
        if cards == used or used not in old.entries
    ]
    if not found:
        return None
    old, cards, entry = max(found, key=lambda each: _height(each[2]))
    if own:
        return Substitute(entry, Note("held_to_other_count", used=used, recorded=cards), True)
    why = Note("held_to_old_name", old=old.name, is_guess=not old.is_likely)
    entry = _with_least_capacities(entry, [each[2] for each in found])
    return Substitute(entry, why, old.is_likely)


def substitute_records(attempt: Attempt, entry: Entry) -> dict[SectionId, Substitute]:
    """For the phases and fixtures of `attempt` that `entry` has no record of."""
    found: dict[SectionId, Substitute] = {}
    for kind, sections in (("phase", attempt.phases), ("fixture", attempt.fixtures)):
        recorded: Mapping[str, Record] = entry.get(GROUPS[kind], {})
        new = {
            section.id.name: section
            for section in sections
            if section.id.name not in recorded and section.wants_baseline and section.deserves_a_row
        }
        if not new:
            continue
        gone = sorted(recorded.keys() - {section.id.name for section in sections})
        for is_teardown in (False, True):
            old = [name for name in gone if name.endswith(OF_TEARDOWN) == is_teardown]
            come = sorted(name for name in new if name.endswith(OF_TEARDOWN) == is_teardown)
            if is_teardown:  # one whose fixture is still in use has merely not run yet
                in_use = {section.id.name + OF_TEARDOWN for section in sections}
                old = [name for name in old if name not in in_use]
            pairs = pair_sections(old, come)
            unclaimed = set(old) - {old[pair.old] for pair in pairs if pair.likely}
            lone = set(come) - {come[pair.new] for pair in pairs if pair.likely}
            if kind == "fixture" and not is_teardown and 0 < len(unclaimed) != len(lone):
                pairs = [pair for pair in pairs if pair.likely]
                gone_records = {name: recorded[name] for name in sorted(unclaimed)}
                found |= _regrouped([new[name] for name in lone], gone_records)
            for i, j, likely in pairs:
                choices = [old[i]] if likely else sorted({old[i], *unclaimed})
                name = max(choices, key=lambda name: _height(recorded[name]))
                why = Note("held_to_old_name", old=f"{kind} {name!r}", is_guess=not likely)
                found[new[come[j]].id] = Substitute(recorded[name], why, likely)
        for section in new.values() if kind == "fixture" else ():
            if section.id not in found and (record := _no_use(section, attempt.test, entry)):
                found[section.id] = Substitute(
                    record, Note("held_to_no_use", section=section.id), False
                )
    return found


def on_as_many_cards(record: Record, section: Section, count: int) -> Record:
    """`record`, with the same bytes in all, dealt over `count` cards."""
    if len(recorded_sizes(record, "peak")) == count:
        return record
    dealt = {
        key: value for key, value in record.items() if key not in ("corrections", BESIDE_WORKSPACE)
    }
    for figure in (name for name in IN_BASELINES if name in record):
        sizes = repeatable_sizes(record, figure)
        if figure in OF_HOST:
            dealt[figure] = [sizes[0]] * count
        elif len(sizes) > count:
            # With the other cards at hand, piling their work onto one is a rise on that card.
            lacks_cards = len(section.measurement.card_memory) < len(sizes)
            dealt[figure] = [sizes[0] + sum(sizes[count:]) * lacks_cards, *sizes[1:count]]
        else:  # the further cards may take what the others have given up
            now = sorted(_repeatable(section, figure), reverse=True)
            given_up = sum(max(then - size, 0) for then, size in zip(sizes, now, strict=False))
            dealt[figure] = sizes + [given_up] * (count - len(sizes))
    return dealt


def _with_least_capacities(entry: Entry, candidates: list[Entry]) -> Entry:
    """Any of the candidates may be its old self, so a capacity is held to the lowest of theirs."""
    entry = copy.deepcopy(entry)
    for kind, name, record in records(entry):
        others = [find_record(each, kind, name) or {} for each in candidates]
        for capacity in record.get("capacities", {}):
            least = min(others, key=lambda r: r.get("capacities", {}).get(capacity, math.inf))
            for key in ("capacities", "capacity_costs"):
                if capacity in least.get(key, {}):
                    record.setdefault(key, {})[capacity] = least[key][capacity]
    return entry


def _regrouped(new: list[Section], old: Mapping[str, Record]) -> dict[SectionId, Substitute]:
    """Fixtures were merged or split. Each new one may take what the others leave of the old."""
    why = Note("held_to_old_fixtures", old=", ".join(map(repr, old)))
    figures = [name for name in IN_BASELINES if all(name in record for record in old.values())]
    found = {}
    for fixture in new:
        others = [each for each in new if each is not fixture]
        taken = sum(max(size, 0) for each in others for size in _repeatable(each, "residual"))
        record: Record = {}
        for figure in figures:
            total = sum(sum(repeatable_sizes(each, figure)) for each in old.values())
            record[figure] = [max(total - taken * (figure in _OF_TENSORS), 0)] * _cards(fixture)
        for key in ("capacities", "capacity_costs"):
            record[key] = {n: v for each in old.values() for n, v in each.get(key, {}).items()}
        found[fixture.id] = Substitute(record, why, False)
    return found


def _cards(fixture: Section) -> int:
    return max(sum(bool(figures.peak) for figures in fixture.measurement.devices.values()), 1)


def _no_use(fixture: Section, test: Section, entry: Entry) -> Record | None:
    """A fixture with no record took no memory. It may take what its test has given up since."""
    is_older = has_older_rules(entry)
    if entry.get("migrated_from") == 1 or (is_older and fixture.id.is_teardown):
        return None
    given_up = 0
    if "peak" in entry and not fixture.id.is_teardown:
        given_up = max(recorded_sizes(entry, "peak")[0] - (test.measurement.peak or 0), 0)
    figures = CLOSE if is_older else IN_BASELINES
    return {name: [given_up * (name in _OF_TENSORS)] * _cards(fixture) for name in figures}


def _repeatable(section: Section, figure: str) -> Iterable[int]:
    for device, size in (section.sizes(figure) or {}).items():
        yield section.measurement.devices[device].repeatable.get(figure, size)


def _height(entry: Entry) -> int:
    return max(
        (sum(recorded_sizes(r, "peak")) for *_, r in records(entry) if "peak" in r), default=0
    )
