"""The summary at the end of an ordinary run: a few lines of at most 100 columns."""

from __future__ import annotations

from collections import Counter

from pytest_gpumem.data.results import Result, SectionData, notes_with_code
from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.report import overview, terminal
from pytest_gpumem.report.markup import one_line

WIDTH = 100
_LARGEST_SHOWN = 3
_FAILURES_SHOWN = 30
_RECORD = "--gpumem-update-baselines"
_OF_NO_FIGURE = ("improved", "older_rules", "not_measured")  # each has a line of its own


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
    lines += _not_measured(tests) + ([] if is_recording else _to_record(tests))
    return lines + terminal.unseen_breaches(tests) + _rest(tests, len(measured) - len(shown))


def _table(tests: list[Result]) -> list[str]:
    rows = [("test", "peak", "vs baseline", "residual", "verdict")]
    for test in tests:
        outcome = f" ({test['outcome']})" if test["outcome"] in ("xfailed", "skipped") else ""
        sizes = format_size(test["peak"]), _change(test), format_size(test["residual"])
        rows.append((test["nodeid"], *sizes, test["verdict"] + outcome))
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    room = WIDTH - sum(widths[1:])
    return terminal.align([(_shortened(name, room), *rest) for name, *rest in rows]) * bool(tests)


def _change(test: Result) -> str:
    """Its own, unless it has none and a phase or a fixture has failed."""
    change = terminal.change_of(test)
    failed = {failure["phase"] or failure["fixture"] for failure in test["failures"]} - {None}
    return "see failure" if change == "same" and failed else change


def _not_measured(tests: list[Result]) -> list[str]:
    """The commonest reason, which is not shortened: it says what to do."""
    reasons = Counter(
        text
        for test in tests
        for text in notes_with_code(test, "not_measured")
        if not test["failures"]
    )
    return [f"{_count(count, 'test')} {text}" for text, count in reasons.most_common(1)]


def _to_record(tests: list[Result]) -> list[str]:
    passed = [test for test in tests if test["verdict"] != "failed"]

    def having(code: str) -> int:
        return sum(any(notes_with_code(each, code) for each in _sections(t)) for t in passed)

    counts = {
        "with no baseline; record with": sum(test["verdict"] == "no baseline" for test in tests),
        "improved; record the gain with": having("improved"),
        "with a baseline that gates fewer figures; renew with": having("older_rules"),
    }
    return [f"{_count(n, 'test')} {text} {_RECORD}" for text, n in counts.items() if n]


def _rest(tests: list[Result], hidden: int) -> list[str]:
    sections = [section for test in tests for section in _sections(test)]
    notes = {
        text
        for section in sections
        for text, note in zip(section["notes"], section["coded_notes"], strict=True)
        if note["code"] not in _OF_NO_FIGURE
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
