"""A diff as text or Markdown. Both lead with what grew, by model and quantization."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from pytest_gpumem.history import words
from pytest_gpumem.history.changes import Change, Status
from pytest_gpumem.history.diff import Diff
from pytest_gpumem.report import markup
from pytest_gpumem.report.markup import code, log_line, some_of
from pytest_gpumem.report.overview import signed

_Places = dict[str, list[Change]]
_NO_BASELINES = "No baselines are committed here."


def as_text(diff: Diff) -> str:
    lines = [f"Baselines against {diff.base}: {words.totals(diff.changes) or 'no change'}."]
    for status, places in _grouped(diff):
        lines += ["", f"{status.capitalize()}:"]
        for place, changes in places.items():
            lines.append(f"  {place}")
            for change in changes:
                lines.append(f"    {words.title(change)}")
                lines += [f"      {line}" for line in words.details(change)]
                lines += [f"        {line}" for line in words.causes(change)]
    if upgrades := words.upgrades(diff.changes):
        lines += ["", f"Recorded after a change of {some_of(upgrades, 10)}."]
    lines += [] if diff.has_baselines else [_NO_BASELINES]
    return "\n".join(map(log_line, lines)) + "\n"


def as_markdown(diff: Diff, breaches: Sequence[str] = ()) -> str:
    """`breaches` are the tests that fail --fail-above."""
    groups = list(_grouped(diff))
    is_costly = any(status in ("grew", "lost capacity") for status, _ in groups)
    parts = [
        f"## {'📈 ' * is_costly}GPU memory baselines: {words.totals(diff.changes) or 'no change'}",
        f"Against {code(diff.base)}. {words.simulation_notice(diff.changes)}".rstrip(),
    ]
    if breaches:
        parts.append(f"❌ **Fails `--fail-above`:** {some_of(list(map(code, breaches)), 10)}.")
    if upgrades := words.upgrades(diff.changes):
        parts.append(f"Recorded after a change of {some_of(list(map(code, upgrades)), 10)}.")
    parts += [] if diff.has_baselines else [_NO_BASELINES]
    for status, places in groups:
        # Each takes at most half of what is left, so that the later ones get a share.
        budget = (markup.MAX_SIZE - markup.size("".join(parts))) // 2
        parts.append(f"### {status.capitalize()}")
        if status == "grew" and len(places) > 1:
            parts.append(_overview(places, budget // 4))
        rows = (_row(place, change) for place, changes in places.items() for change in changes)
        count = sum(map(len, places.values()))
        head = markup.header(["Model", "Test", "Change"], text_columns=3)
        parts.append("\n".join([head, *markup.fitting(rows, budget, "tests", count)]))
    return "\n\n".join(parts) + "\n"


def _grouped(diff: Diff) -> Iterator[tuple[Status, _Places]]:
    """Within a status, the model with the largest change comes first."""
    with_folder = len({change.folder for change in diff.changes}) > 1
    for status, changes in itertools.groupby(diff.changes, key=lambda change: change.status):
        places: _Places = {}
        for change in changes:
            places.setdefault(words.place(change, with_folder), []).append(change)
        yield status, places


def _overview(places: _Places, budget: int) -> str:
    head = markup.header(["Model", "Tests that grew", "Largest rise"], text_columns=1)
    rows = [
        markup.row([code(place), f"{len(changes):,}", signed(changes[0].size)])
        for place, changes in places.items()
    ]
    return "\n".join([head, *markup.fitting(rows, budget, "models")])


def _row(place: str, change: Change) -> str:
    lines = [*words.details(change), *words.causes(change)]
    return markup.row([code(place), code(words.title(change)), "<br>".join(map(code, lines))])
