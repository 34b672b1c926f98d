"""The summary at the end of an ordinary run: a few lines of at most 100 columns."""

from __future__ import annotations

import textwrap
from collections import defaultdict

from pytest_gpumem.data.results import Result, SectionData, notes_with_code
from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.report import capacities, overview, terminal
from pytest_gpumem.report.markup import one_line

WIDTH = 100
_LARGEST_SHOWN = 3
_FAILURES_SHOWN = 30
_RECORD = "--gpumem-update-baselines"
_REASONS_SHOWN = 3
_NOT_CHECKED = (
    "not_measured",
    "not_checked",
    "figure_not_checked",
    "section_not_checked",
    "not_fully_checked",
    "checked_nothing",
    "not_yet_recorded",
    "did_not_run",
    "unmodelled",
)
_WITH_A_LINE = (
    "improved",
    "capacity_improved",
    "capacity_not_recorded",
    "older_rules",
    "not_measured",
)


def summary_lines(tests: list[Result], is_recording: bool) -> list[str]:
    """The failures and the largest tests, the room left on the card, and what to do next."""
    measured = [test for test in tests if test["verdict"] != "not measured"]
    failed = [test for test in measured if test["verdict"] == "failed"][:_FAILURES_SHOWN]
    others = (test for test in measured if test["verdict"] != "failed")
    largest = sorted(others, key=lambda test: -(test["peak"] or test["residual"] or 0))
    shown = {id(test) for test in failed + largest[:_LARGEST_SHOWN]}
    lines = _table([test for test in tests if id(test) in shown])
    for room in overview.least_room(tests):
        lead = f"least room: {room.left} on cuda:{room.device}, in "
        lines.append(lead + _shortened(room.test["nodeid"], WIDTH - len(lead)))
    for row in (rows := capacities.distinct_rows(tests))[:_LARGEST_SHOWN]:
        lead = f"{_shortened(row.name, WIDTH // 4)}: {row.against_baseline}, in "
        lines.append(lead + _shortened(row.owner, WIDTH - len(lead)))
    if more := len(rows[_LARGEST_SHOWN:]):
        lines.append(f"... and {more:,} more; -v lists every capacity")
    lines += _not_checked(tests) + ([] if is_recording else _to_record(tests))
    lines += terminal.snapshot_lines(tests)
    return lines + terminal.unseen_breaches(tests) + _rest(tests, len(measured) - len(shown))


def _table(tests: list[Result]) -> list[str]:
    rows = [("test", "peak", "vs baseline", "residual", "verdict")]
    for test in tests:
        sizes = format_size(test["peak"]), _change(test), format_size(test["residual"])
        rows.append((test["nodeid"], *sizes, terminal.verdict_of(test)))
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    room = WIDTH - sum(widths[1:])
    return terminal.align([(_shortened(name, room), *rest) for name, *rest in rows]) * bool(tests)


def _change(test: Result) -> str:
    """Its own, unless it has none and a phase or a fixture has failed."""
    change = terminal.change_of(test)
    failed = {failure["phase"] or failure["fixture"] for failure in test["failures"]} - {None}
    lost_capacity = any(failure["check"] == "capacity" for failure in test["failures"])
    return "see failure" if change == "same" and (failed or lost_capacity) else change


def _not_checked(tests: list[Result]) -> list[str]:
    """The commonest reasons why a test or a check did nothing. They are not shortened."""
    owners: defaultdict[str, list[str]] = defaultdict(list)
    for test in (test for test in tests if not test["failures"]):
        for text in notes_with_code(test, *_NOT_CHECKED):
            owners[text].append(test["nodeid"])
    lines = []
    for text in sorted(owners, key=lambda text: -len(owners[text]))[:_REASONS_SHOWN]:
        who = owners[text][0] if len(owners[text]) == 1 else _count(len(owners[text]), "test")
        lines += textwrap.wrap(
            one_line(f"{text} [{who}]"), WIDTH, subsequent_indent="  ", break_on_hyphens=False
        )
    return lines


def _to_record(tests: list[Result]) -> list[str]:
    passed = [test for test in tests if test["verdict"] != "failed"]

    def having(*codes: str) -> int:
        return sum(any(notes_with_code(each, *codes) for each in _sections(t)) for t in passed)

    counts = {
        "with no baseline; record with": sum(test["verdict"] == "no baseline" for test in tests),
        "improved; record the gain with": sum(map(overview.has_improved, tests)),
        "with a baseline that gates fewer figures; renew with": having(
            "older_rules", "capacity_not_recorded"
        ),
    }
    return [f"{_count(n, 'test')} {text} {_RECORD}" for text, n in counts.items() if n]


def _rest(tests: list[Result], hidden: int) -> list[str]:
    sections = [section for test in tests for section in _sections(test)]
    notes = {
        text
        for section in sections
        for text, note in zip(section["notes"], section["coded_notes"], strict=True)
        if note["code"] not in _WITH_A_LINE
    }
    counts = {
        "more test": hidden,
        "phase": sum(len(test["phases"]) for test in tests),
        "fixture": len({fixture["name"] for test in tests for fixture in test["fixtures"]}),
        "note": len(notes),
    }
    parts = [_count(count, noun) for noun, count in counts.items() if count]
    parts += ["child processes"] * any(section["processes"] for section in sections)
    return [f"-v shows {', '.join(parts)}"] if parts else []


def _sections(test: Result) -> list[SectionData]:
    return [test, *test["phases"], *test["fixtures"]]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _shortened(nodeid: str, room: int) -> str:
    """The end of an id says the most."""
    nodeid = one_line(nodeid)
    return nodeid if len(nodeid) <= room else "..." + nodeid[len(nodeid) - room + 3 :]
