"""The full table at the end of a run, for -v and for a run that only reports."""

from __future__ import annotations

from collections import Counter, defaultdict
from pathlib import PurePath
from typing import Any

from pytest_gpumem.data.figures import NOTABLE_ON_HOST
from pytest_gpumem.data.results import FigureData, Result, SectionData, notes_with_code, size_of
from pytest_gpumem.data.sizes import MiB, format_size
from pytest_gpumem.report import capacities, overview
from pytest_gpumem.report.markup import one_line, some_of

_TESTS_SHOWN = 30
_PHASES_SHOWN = 12
_WIDEST_NAME = 80
_VIEWER = "for https://pytorch.org/memory_viz"
_ALWAYS = ("residual", "non_torch")

Row = tuple[str, ...]


def title(tests: list[Result]) -> str:
    gpus = overview.cards(tests)
    return f"GPU memory on {', '.join(gpus)}" if gpus else "GPU memory"


def summary_lines(tests: list[Result], everything: bool = False) -> list[str]:
    """The table, the room left on the card, the notes, then the breaches."""
    if not tests:
        return []
    shown = tests if everything else _most_telling(tests)
    columns = _columns(shown)
    headings = ("test", "peak", "vs baseline", *(n.replace("_", "-") for n in columns), "verdict")
    rows = [headings, *(row for test in shown for row in _test_rows(test, everything, columns))]
    lines = align([*rows, *_fixture_rows(shown, columns)])
    if hidden := len(tests) - len(shown):
        lines.append(f"... and {hidden} with smaller peaks; -v lists them")
    lines += [
        f"least room: {room.left} on cuda:{room.device}, in {room.test['nodeid']}; {room.taken}"
        for room in overview.least_room(tests)
    ]
    for row in capacities.distinct_rows(tests):
        costs = f"; {row.costs}" if row.costs else ""
        lines.append(one_line(f"{row.name}: {row.against_baseline}, in {row.owner}{costs}"))
    return [*lines, *_notes(tests, everything), *unseen_breaches(tests)]


def counts(tests: list[Result]) -> str:
    verdicts = Counter(test["verdict"] for test in tests)
    gated = [test for test in tests if test["gated"]]
    failed = sum(test["verdict"] == "failed" for test in gated)
    others = len(tests) - len(gated) - verdicts["no baseline"] - verdicts["not measured"]
    return (
        f"{len(gated)} gated{f' ({failed} failed)' if failed else ''}, "
        f"{f'{others} not compared, ' if others else ''}"
        f"{verdicts['no baseline']} with no baseline, {verdicts['not measured']} not measured"
    )


def _most_telling(tests: list[Result]) -> list[Result]:
    """Every failure, all that was left behind, and the largest of the rest."""
    ranked = sorted(tests, key=lambda test: -(test["peak"] or 0))
    largest = {id(test) for test in ranked[:_TESTS_SHOWN]}
    return [
        test
        for test in tests
        if id(test) in largest or test["verdict"] == "failed" or test["kind"] != "test"
    ]


def _columns(tests: list[Result]) -> Row:
    """Those after the peak. Most suites have nothing to show in the last three."""
    sections = [section for test in tests for section in (test, *test["fixtures"])]
    has_news = {
        "total": any((test["total"] or 0) - (test["peak"] or 0) >= MiB for test in tests),
        "pinned": any((section["pinned"] or 0) >= NOTABLE_ON_HOST for section in sections),
        "managed": any(section["managed"] for section in sections),
    }
    return (*_ALWAYS, *(name for name in has_news if has_news[name]))


def _test_rows(test: Result, everything: bool, columns: Row) -> list[Row]:
    failed = {failure["phase"] for failure in test["failures"]}
    rows = _section_rows(test, test["nodeid"], verdict_of(test), "", columns)
    for number, phase in enumerate(test["phases"]):
        if everything or number < _PHASES_SHOWN or phase["name"] in failed:
            verdict = _word_for_failure(test) * (phase["name"] in failed)
            rows += _section_rows(phase, phase["name"], verdict, "  ", columns)
    return rows


def _word_for_failure(test: Result) -> str:
    return "improved" if overview.fails_for_improving(test) else "failed"


def _fixture_rows(tests: list[Result], columns: Row) -> list[Row]:
    """A fixture is listed by every test that uses it, and shown once."""
    first_users: dict[tuple[object, ...], tuple[SectionData, str, str]] = {}
    for test in tests:
        failed = {failure["fixture"] for failure in test["failures"]}
        for fixture in test["fixtures"]:
            verdict = _word_for_failure(test) * (fixture["name"] in failed)
            key = fixture["name"], fixture["peak"], fixture["residual"], change_of(fixture), verdict
            first_users.setdefault(key, (fixture, test["nodeid"].rpartition("::")[2], verdict))
    return [
        row
        for fixture, user, verdict in first_users.values()
        for row in _section_rows(
            fixture, f"fixture {fixture['name']} (of {user})", verdict, "", columns
        )
    ]


def _section_rows(
    section: SectionData, name: str, verdict: str, indent: str, columns: Row
) -> list[Row]:
    def row(label: str, figures: FigureData, change: str = "", verdict: str = "") -> Row:
        others = (format_size(size_of(figures, column)) for column in columns)
        return indent + one_line(label), format_size(figures["peak"]), change, *others, verdict

    rows = [row(name, section, change_of(section), verdict)]
    breakdown = (
        [("", section["devices"])]
        if sum(bool(d["peak"]) for d in section["devices"].values()) > 1
        else []
    )
    if not section["name"]:
        breakdown += [
            (f"pid {p['pid']} ({p['command']}) ", p["devices"]) for p in section["processes"]
        ]
    for owner, devices in breakdown:
        rows += [
            row(f"  {owner}cuda:{index}", d) for index, d in devices.items() if d["peak"] or owner
        ]
    return rows


def verdict_of(test: Result) -> str:
    if overview.fails_for_improving(test):
        return "improved (not recorded)"
    outcome = f" ({test['outcome']})" if test["outcome"] in ("xfailed", "skipped") else ""
    return test["verdict"] + outcome


def change_of(section: SectionData) -> str:
    recorded = section["baseline"]["peak"] if section["baseline"] else None
    if recorded is None or section["peak"] is None:
        return overview.other_change(section) or "-"
    change = section["peak"] - recorded
    return overview.signed(change) if change else overview.other_change(section) or "same"


def align(rows: list[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], _WIDEST_NAME)  # one long id pushes out its own row alone
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), verdict]).rstrip()
        for name, *figures, verdict in rows
    ]


def snapshot_lines(tests: list[Result]) -> list[str]:
    if len(snapshots := _snapshots(tests)) < 2:
        return [f"note: {text}" for text in snapshots]
    where = some_of(sorted({str(PurePath(each["path"]).parent) for each in snapshots.values()}))
    return [f"note: {len(snapshots)} snapshots {_VIEWER} are in {where}; -v lists them"]


def _snapshots(tests: list[Result]) -> dict[str, Any]:
    return {n: fields for test in tests for n, fields in notes_with_code(test, "snapshot").items()}


def _notes(tests: list[Result], everything: bool) -> list[str]:
    """Each note once, with the tests that it applies to."""
    owners: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for test in tests:
        for note in test["notes"]:
            owners[note][test["nodeid"]] = None
        for section in (*test["phases"], *test["fixtures"]):
            for note in section["notes"]:
                if note not in test["notes"]:
                    owners[note][f"{test['nodeid']} ({section['name']})"] = None
    together = [] if everything else snapshot_lines(tests)
    for note in _snapshots(tests) if together else ():
        del owners[note]
    lines = [
        f"note: {note} [{', '.join(names) if everything else some_of(list(names))}]"
        for note, names in owners.items()
    ]
    if not everything and len(lines) > _TESTS_SHOWN:
        lines[_TESTS_SHOWN:] = [f"... and {len(lines) - _TESTS_SHOWN} more notes; -v lists them"]
    return lines + together


def unseen_breaches(tests: list[Result]) -> list[str]:
    """One line for each that pytest has not shown, as under xfail or --gpumem-report-only."""
    return [
        f"{failure['check']}: {test['nodeid']}: " + failure["message"].partition("\n")[0]
        for test in tests
        for failure in test["failures"]
        if test["outcome"] != "failed"
    ]
