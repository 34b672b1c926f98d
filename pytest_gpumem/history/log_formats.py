"""A log as text, as CSV or as a page."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_gpumem.baselines.differences import capacity_changes, plain_figures_of
from pytest_gpumem.data.figures import FIGURES
from pytest_gpumem.history import words
from pytest_gpumem.history.changes import Change
from pytest_gpumem.history.log import Revision
from pytest_gpumem.report.markup import log_line

_COLUMNS = {
    **dict.fromkeys(("commit", "date", "subject", "status", "nodeid", "renamed_from"), "string"),
    **dict.fromkeys(("model", "quant", "gpu", "cards", "phase", "fixture", "figure"), "string"),
    **dict.fromkeys(("old", "new", "change"), "object"),  # a capacity need not be a whole number
}
_ALWAYS = {("test", "", "peak"), ("test", "", "residual")}

_Name = tuple[str, str, str]
"""A section's kind and name, and a figure or a capacity."""


def as_text(revisions: list[Revision]) -> str:
    with_folder, lines = _has_several_folders(revisions), []
    for commit, changes in revisions:
        lines += ["", f"{commit.id[:7]} {commit.date} {commit.subject}"]
        for change in changes:
            place = words.place(change, with_folder)
            lines.append(f"  {change.status}: {words.title(change)} [{place}]")
            lines += [f"    {line}" for line in words.details(change)]
    return "\n".join(map(log_line, lines[1:])) + "\n"


def as_csv(revisions: list[Revision]) -> str:
    from pytest_gpumem.report import frame

    rows = [
        {"commit": commit.id, "date": commit.date, "subject": commit.subject, **row}
        for commit, changes in revisions
        for change in changes
        for row in _rows(change)
    ]
    return frame.to_csv(frame.table(rows, _COLUMNS))


def as_html(revisions: list[Revision]) -> str:
    from pytest_gpumem.report.html import render_page

    commits = [[commit.id[:7], commit.date, commit.subject] for commit, _ in reversed(revisions)]
    notice = words.simulation_notice(c for _, changes in revisions for c in changes)
    baselines = list(_baselines(revisions))
    return render_page("history.html", commits=commits, baselines=baselines, simulated=notice)


def _rows(change: Change) -> Iterator[dict[str, Any]]:
    """One for the test's peak and residual, and one for any other number that differs."""
    old, new = _numbers(change.old), _numbers(change.new)
    model, quant, gpu = change.filing
    for kind, name, figure in new | old:
        then, now = old.get((kind, name, figure)), new.get((kind, name, figure))
        if (kind, name, figure) in _ALWAYS or (then or 0) != (now or 0):
            yield {
                "status": change.status,
                "nodeid": change.key.nodeid,
                "renamed_from": change.former_name or None,
                "model": model,
                "quant": quant,
                "gpu": gpu,
                "cards": change.key.cards,
                **{each: name if kind == each else None for each in ("phase", "fixture")},
                "figure": figure,
                "old": then,
                "new": now,
                "change": None if then is None or now is None else now - then,
            }


def _numbers(entry: dict[str, Any]) -> dict[_Name, float]:
    """As recorded, on the busiest card."""
    found: dict[_Name, float] = {key: sizes[0] for key, sizes in plain_figures_of(entry).items()}
    for kind, name, capacity, _, number in capacity_changes({}, entry):
        found[kind, name, f"capacity {capacity}"] = number or 0
    return found


def _baselines(revisions: list[Revision]) -> Iterator[dict[str, Any]]:
    """Each with its changes under all its names, and the curves that are worth drawing."""
    with_folder = _has_several_folders(revisions)
    lives: list[list[tuple[int, Change]]] = []  # each is newest first
    by_name: dict[object, list[list[tuple[int, Change]]]] = {}  # a split test has several heirs
    for at, (_, changes) in zip(range(len(revisions) - 1, -1, -1), revisions, strict=True):
        earlier_names = []
        for change in changes:
            if not (heirs := by_name.pop((change.folder, change.key), None)):
                heirs = [[]]
                lives += heirs
            for life in heirs:
                life.append((at, change))
            if change.old_key:
                earlier_names.append(((change.old_folder, change.old_key), heirs))
        for name, heirs in earlier_names:
            by_name.setdefault(name, []).extend(heirs)
    for life in lives:
        latest = life[0][1]
        steps = [(at, change, _numbers(change.new)) for at, change in reversed(life)]
        yield {
            "title": words.title(latest),
            "place": words.place(latest, with_folder),
            "status": latest.status,
            "peak": steps[-1][2].get(("test", "", "peak")),
            "changes": [[at, change.status, words.details(change)] for at, change, _ in steps],
            "curves": list(_curves([numbers for *_, numbers in steps], [c for _, c in life])),
        }


def _curves(steps: list[dict[_Name, float]], changes: list[Change]) -> Iterator[dict[str, Any]]:
    """Every peak and capacity, the residual, and any figure that once moved by itself."""
    moved = {
        each[:3]
        for change in changes
        for each in change.moved
        if not any(other.figure == "peak" and other[:2] == each[:2] for other in change.moved)
    }
    for name in dict.fromkeys(name for numbers in steps for name in numbers):
        kind, section, figure = name
        if name in _ALWAYS | moved or figure == "peak" or figure not in FIGURES:
            yield {
                "name": figure + (f" of {kind} {section}" if section else ""),
                "is_capacity": figure not in FIGURES,
                "values": [numbers.get(name) for numbers in steps],
            }


def _has_several_folders(revisions: list[Revision]) -> bool:
    return len({change.folder for _, changes in revisions for change in changes}) > 1
