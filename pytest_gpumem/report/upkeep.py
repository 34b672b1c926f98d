"""What a run or a command says about the upkeep of baselines: renames, merges and other cards."""

from __future__ import annotations

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Final

from pytest_gpumem.baselines.differences import Difference, Figure, differences, headline
from pytest_gpumem.baselines.entries import Entry
from pytest_gpumem.baselines.layout import gpu_of
from pytest_gpumem.baselines.renames import Rename, Renames
from pytest_gpumem.data.capacities import movement
from pytest_gpumem.data.figures import CLOSE
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import Result, card_compared, notes_with_code, with_notes
from pytest_gpumem.data.sizes import Allowance, format_size
from pytest_gpumem.report import overview
from pytest_gpumem.report.markup import one_line, some_of

if TYPE_CHECKING:
    from pytest_gpumem.baselines.resolve import Resolution
    from pytest_gpumem.baselines.update import Changes

GREW: Final = "renamed_and_grew"
"""The code of a rename whose figures rose by more than the tolerance."""

_PAIRS_SHOWN = 10
_FIGURES_SHOWN = 3


def describe(rename: Rename, tolerance: Allowance | None) -> Note:
    rises = [
        each for each in rename.differences if each.new > each.old and each.is_beyond(tolerance)
    ]
    moved = rises or [d for d in rename.differences if d.new != d.old and d.figure in CLOSE]
    largest = largest_changes(moved)
    if not rename.differences:
        figures = f"not measured in this run, and was {named_size(rename.was)}"
    elif largest:
        figures = "; ".join(largest)
    else:
        figures = "the same figures" if rename.likely else f"was {named_size(rename.was)}"
    if not rename.likely:
        figures += "; the pairing is a guess" + ("" if rises else ", so it may have grown")
    code = "renamed" if rename.likely else "perhaps_renamed"
    note = Note(code, old=rename.old, new=rename.new, figures=figures)
    return Note(GREW, rename=note) if rises else note


def with_renames(
    tests: list[Result], renames: Renames, tolerance: Allowance | None
) -> list[Result]:
    """The results, each with a note of its renames, for the saved reports."""
    notes: defaultdict[object, list[Note]] = defaultdict(list)
    for rename in renames.pairs:
        notes[rename.owner].append(describe(rename, tolerance))
    return [
        with_notes(test, first=notes.get((test["baseline_id"], card_compared(test)), ()))
        for test in tests
    ]


def noted_renames(tests: list[Result]) -> list[str]:
    """The lines that `with_renames` left in saved results."""
    by_importance = [GREW], ["renamed", "perhaps_renamed"]
    lines = (line for codes in by_importance for t in tests for line in notes_with_code(t, *codes))
    return list(dict.fromkeys(lines))


def rename_lines(
    renames: Renames, tolerance: Allowance | None, everything: bool
) -> tuple[list[str], list[str]]:
    """Every pair that grew; and the first few of the others, guesses first."""
    owners: defaultdict[Note, list[str]] = defaultdict(list)
    for rename in renames.pairs:
        # A fixture is renamed for all its tests at once.
        is_section = rename.owner and rename.new.startswith(("phase ", "fixture "))
        owners[describe(rename, tolerance)] += (
            [rename.owner[0]] if rename.owner and is_section else []
        )
    lines: defaultdict[str, list[str]] = defaultdict(list)  # by code
    for note, tests in owners.items():
        lines[note.code].append(f"{note} [{some_of(tests)}]" if tests else str(note))
    guesses = lines["perhaps_renamed"]
    others = guesses + lines["renamed"]
    if not everything and (hidden := others[_PAIRS_SHOWN:]):
        are_known = len(guesses) <= _PAIRS_SHOWN and all(r.differences for r in renames.pairs)
        which = "within the tolerance" if are_known else "not all of them sure or measured"
        if not any(rename.differences for rename in renames.pairs):
            which = "not measured in this run"
        others[_PAIRS_SHOWN:] = [f"... and {len(hidden)} more renames, {which}; -v lists them"]
    unpaired = [f"{nodeid} ({named_size(was)})" for nodeid, was in renames.unpaired.items()]
    if unpaired:
        shown = some_of(unpaired, len(unpaired) if everything else _PAIRS_SHOWN)
        others.append(f"unused baselines, in case a new test has taken the place of one: {shown}")
    return lines[GREW], others


def outgrown(old: Mapping[str, int], new: Mapping[str, int]) -> str:
    then, now = (
        some_of([f"{name} ({format_size(peak)})" for name, peak in side.items()], _PAIRS_SHOWN)
        for side in (old, new)
    )
    return (
        f"a peak rose among renamed tests, however they are paired: {now}, in place of {then}. "
        "If that is intended, run with --gpumem-update-baselines and commit the change."
    )


def lost_capacity(name: str, tests: list[str]) -> str:
    return (
        f"capacity {name!r} fell among renamed tests, however they are paired: "
        f"{some_of(tests, _PAIRS_SHOWN)}. If that is intended, run with "
        "--gpumem-update-baselines and commit the change."
    )


def rename_advice(renames: Renames, updating: bool, pruning: bool) -> list[str]:
    if pruning or not renames.pairs:
        return []
    if updating:
        return [
            "The new figures are recorded, so check them before you commit. "
            "--gpumem-prune-baselines drops the entries of tests that are gone."
        ]
    return ["To record the new names: --gpumem-update-baselines --gpumem-prune-baselines"]


def gone_lines(tests: list[str], prune_options: list[str], everything: bool) -> list[str]:
    if not tests:
        return []
    command = shlex.join(["pytest", *prune_options, "--gpumem-prune-baselines", "--collect-only"])
    shown = one_line(some_of(tests, len(tests) if everything else _PAIRS_SHOWN))
    return [
        f"no longer collected, though they have a baseline: {shown}; "
        f"bring them back, or drop their entries with `{command}`"
    ]


def other_cases_lines(tests: list[str]) -> list[str]:
    why = "cases that this run did not generate keep their baselines, unless --gpumem-prune-cases"
    return [f"{why} is given: {one_line(', '.join(tests))}"] if tests else []


def change_lines(changes: Changes) -> Iterator[str]:
    """What an update or pruning did. Entries that grew come first, the most growth at the top."""
    rises = {key: _net_change(moved) for key, moved in changes.changed.items()}
    several_cards = len({gpu_of(key.file) for key in rises}) > 1
    told_below = {key for key, *_ in (*changes.capacities, *changes.new_sections, *changes.dropped)}
    unmoved = {key for key in rises if not changes.changed[key]}
    # After an upgrade, every entry may gain a figure.
    unlisted = unmoved - set(sorted(unmoved - told_below)[:_PAIRS_SHOWN])
    for key in sorted(rises.keys() - unlisted, key=lambda key: (-rises[key], key)):
        lead = "grew" if rises[key] > 0 else "shrank" if rises[key] else "changed"
        figures = (
            "; ".join(largest_changes(changes.changed[key], rises[key] < 0)) or "the same figures"
        )
        yield f"{lead}: {key.nodeid}{f' on {gpu_of(key.file)}' * several_cards}: {figures}"
    for key, each in changes.capacities:
        what = subject_of(Figure(each.kind, each.name, repr(each.capacity), 0))
        yield one_line(f"capacity {what} of {key.nodeid}: {movement(each.old, each.new)}")
    for key, kind, name, figure in changes.kept:
        what = subject_of(Figure(kind, name, figure, 0))
        yield f"not measured, so left as recorded: {what} of {key.nodeid}"
    for key, peak in changes.new_sections:
        yield f"newly recorded: {subject_of(peak)} of {key.nodeid}: {format_size(peak.size)}"
    for key, kind, name in changes.dropped:
        yield f"no longer recorded: {kind} {name!r} of {key.nodeid}"
    counts = f"{len(changes.added)} added, {len(rises)} changed, {changes.unchanged} unchanged"
    counts += f", {len(changes.pruned)} pruned" if changes.pruned else ""
    counts += f", {len(changes.left_out)} not recorded" if changes.left_out else ""
    yield f"baselines: {counts}; {len(changes.files)} file{'s' * (len(changes.files) != 1)} written"
    if changes.left_out:
        yield f"failed, skipped or not measured: {some_of(changes.left_out)}"
    if dropped := list(dict.fromkeys(key.nodeid for key in changes.pruned)):
        yield f"dropped: {', '.join(dropped)}"
    if holders := sorted(holder or "a library's cache" for holder in changes.orphaned):
        yield (
            f"no baseline accounts for {some_of(holders)} any more, so a test that now builds that "
            "state will fail; run with --gpumem-update-baselines"
        )


def _net_change(moved: Sequence[Difference]) -> int:
    """The largest rise, unless a larger fall outweighs it and every rise is within tolerance."""
    changes = [each.new - each.old for each in moved] or [0]
    is_serious = any(each.new > each.old and each.is_beyond(None) for each in moved)
    return max(changes) if is_serious or max(changes) >= -min(changes) else min(changes)


def largest_changes(moved: Sequence[Difference], falls_first: bool = False) -> list[str]:
    """Each change once: own_peak mostly moves with peak, and a phase with its test."""
    told: dict[int, Difference] = {}
    for each in moved:
        told.setdefault(each.new - each.old, each)
    return [_change(told[by]) for by in sorted(told, reverse=not falls_first)[:_FIGURES_SHOWN]]


def missing_libraries(names: list[str]) -> str:
    return (
        f"gpumem_libraries: not installed, so no version was recorded: {', '.join(names)}; "
        "give the names that pip knows, which may differ from those that are imported"
    )


def other_cards(gpu: str, tests: Sequence[str], cards: Mapping[str, str | None]) -> str:
    """`cards` have baselines for `tests`; each comes with the simulator's name for it, if any."""
    who = f"{tests[0]} has" if len(tests) == 1 else f"{len(tests)} tests have"
    ways = (
        f"with --gpumem-simulate={spec}" if spec else f"on {card}" for card, spec in cards.items()
    )
    return (
        f"{who} no baseline for {gpu}, only for {', '.join(cards)}. Figures differ between cards: "
        f"record this one's with --gpumem-update-baselines, or run {' or '.join(ways)}."
    )


def to_record_again(tests: list[str]) -> str:
    return (
        f"both sides of a merge changed the baseline of {some_of(tests)}; "
        "record again with --gpumem-update-baselines"
    )


def resolution_lines(resolutions: Iterable[Resolution]) -> Iterator[str]:
    resolutions = list(resolutions)
    if not resolutions:
        yield "no baseline file is in conflict"
    for file, entries, conflicts, _ in (each for each in resolutions if not each.error):
        outcome = f"{entries} {'entry' if entries == 1 else 'entries'}" if entries else "deleted"
        yield f"resolved {os.path.relpath(file)}: {outcome}, staged"
        for key, *sides in conflicts:
            yield f"  changed on both sides: {key.nodeid} ({key.cards}): {_disagreement(*sides)}"
    if any(resolution.conflicts for resolution in resolutions):
        yield (
            "Each of those keeps its lower or only version, and fails a strict run until it is "
            "recorded again with --gpumem-update-baselines. If its test is gone, prune it."
        )


def _disagreement(ours: Entry | None, theirs: Entry | None) -> str:
    for each in differences(ours or {}, theirs or {}):
        if each.old != each.new:
            subject, *sizes = _as_shown(each)
            return "ours {}, theirs {} ({})".format(*map(format_size, sizes), subject.rstrip(","))
    sides = (named_size(headline(side)) if side else "deleted" for side in (ours, theirs))
    return "ours {}, theirs {}".format(*sides)


def named_size(figure: Figure) -> str:
    """Named, unless it is the test's own peak."""
    subject = subject_of(figure)
    return format_size(figure.size) + ("" if subject == "peak" else f" as {subject}")


def subject_of(each: Figure | Difference) -> str:
    return each.figure + (f" of {each.kind} {each.name!r}" if each.name else "")


def _as_shown(difference: Difference) -> tuple[str, int, int]:
    """The table's figures, unless they would give another change than the one that is gated."""
    subject, (then, now) = subject_of(difference), difference.corrections
    if then == now:
        return subject, difference.old - then, difference.new - now
    aside = "leaving out cuBLAS's workspaces and what depends on timing"
    return f"{subject}, {aside},", difference.old, difference.new


def _change(difference: Difference) -> str:
    subject, old, new = _as_shown(difference)
    return (
        f"{subject} {'rose' if new > old else 'fell'} from {format_size(old)} "
        f"to {format_size(new)}, {overview.change(new, old)}"
    )
