"""The job summary: failures first, then models against baselines, then every test."""

from __future__ import annotations

from pytest_gpumem.data.kinds import KINDS
from pytest_gpumem.data.results import (
    Result,
    Results,
    SectionData,
    Site,
    TraceData,
    Verdict,
    location,
)
from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.report import capacities, overview
from pytest_gpumem.report.markup import MAX_SIZE, block, code, fitting, header, row, size
from pytest_gpumem.report.overview import signed

_ICONS = {"failed": "❌", "not measured": "⚪", "no baseline": "🟡", "passed": "✅"}
_WARNING, _IMPROVED = "⚠️", "📉"
_MOST_QUANTS = 24
_MOST_PHASES = 20
_MOST_SITES = 5
_MOST_MODULES = 3
_MOST_CARDS = 16


def render(results: Results) -> str:
    tests = overview.worst_first(results["tests"])
    breached = [test for test in tests if test["failures"]]
    parts = [
        _headline(results, tests),
        _errors(results.get("errors", [])),
        _failures("Failures", [test for test in breached if not overview.has_improved(test)], 2),
        _failures("Improvements to record", list(filter(overview.has_improved, breached)), 8),
        _capacities(tests),
        _models(tests),
    ]
    top = "\n\n".join(filter(None, parts))
    if not tests:
        return top + "\n"
    bottom = _environment(results)
    every_test = _every_test(tests, MAX_SIZE - size(top) - size(bottom) - 1000)
    return "\n\n".join(filter(None, [top, every_test, bottom])) + "\n"


def _headline(results: Results, tests: list[Result]) -> str:
    """Its mark follows the exit status: a cross if the run failed, and never otherwise."""
    if overview.has_failed(results):
        icon = _ICONS["failed"]
    elif not tests:
        return "## GPU memory\n\nNo test was measured."
    else:
        icon = _WARNING if tests[0]["verdict"] == "failed" else _ICONS[tests[0]["verdict"]]
    cards = overview.cards(tests)
    gated = sum(test["gated"] for test in tests)
    where = f" On {code(', '.join(cards))}." if cards else ""
    text = (
        f"## {icon} GPU memory: {overview.headline(results)}\n\n"
        f"{gated:,} of {len(tests):,} gated by a baseline or a limit.{where}"
    )
    if broken := sum(t["outcome"] == "failed" and not t["failures"] for t in tests):
        text += f" **{broken:,} failed for a reason other than memory.**"
    for room in overview.least_room(tests)[:_MOST_CARDS]:
        text += f"\n\nLeast room: {room.left}, in {code(room.test['nodeid'])}; {room.taken}."
    if notice := overview.against_notice(tests):
        text += f"\n\n{code(notice)}"
    if notice := overview.simulation_notice(tests):
        text += f"\n\n> {notice}"
    return text


def _errors(errors: list[str]) -> str:
    kept = fitting([block(error) for error in errors], MAX_SIZE // 20, "errors")
    return "\n".join(["### Errors of the whole run\n", *kept]) if errors else ""


def _failures(title: str, tests: list[Result], share: int) -> str:
    """They take at most one `share` of a job summary."""
    kept = fitting(list(map(_failure, tests)), MAX_SIZE // share, "failed tests")
    return "\n".join([f"### {title}\n", *kept]).rstrip() if tests else ""


def _failure(test: Result) -> str:
    place = f"{test['path']}:{test['line']}" if test["line"] else test["path"]
    facts = [code(place), code(test["gpu"] or ""), overview.outcome_remark(test)]
    messages = "\n\n".join(failure["message"] for failure in test["failures"])
    hints = [f"Hint: {hint}" for hint in test["hints"] if hint not in messages]
    parts = [
        f"#### {code(test['nodeid'])}",
        " · ".join(filter(None, facts)),
        block("\n\n".join([messages, *hints])),
    ]
    if line := _parts_and_room(test):
        parts.append(line)
    if (trace := test["trace"]) and (sites := _site_rows(trace)):
        partial = "" if trace["complete"] else " (the history overflowed)"
        table = [header(["Held", "Line", "Code", "Size"], text_columns=3), *sites]
        parts.append(_folded(f"Lines that hold the memory{partial}", table))
    return "\n\n".join(parts) + "\n"


def _parts_and_room(test: Result) -> str:
    """The peak by kind, the modules that grew and the room left, in one line."""
    now, before = test["kinds"] or {}, test["baseline"] and test["baseline"]["kinds"]
    by_kind = []
    for kind, name in KINDS.items() if now else ():
        held = now.get(kind, 0)
        rise = held - before.get(kind, 0) if before else 0
        if held or rise:
            by_kind.append(f"{name} {format_size(held)}" + f" ({signed(rise)})" * bool(rise))
    grown = overview.grown_modules(test)[:_MOST_MODULES]
    facts = {
        "Peak by kind": by_kind,
        "Grew": [f"{code(module)} {signed(rise)}" for module, rise in grown],
        "Room left": [f"{room.left}; {room.taken}" for room in overview.least_room([test])],
    }
    return " ".join(f"**{label}:** {', '.join(items)}." for label, items in facts.items() if items)


def _site_rows(trace: TraceData) -> list[str]:
    groups: dict[str, list[Site]] = {
        "ran out": [trace["out_of_memory"]] if trace["out_of_memory"] else [],
        "at the peak": trace["peak"],
        "at the end": trace["residual"],
    }
    return [
        row([held, code(location(site)), code(site["code"]), format_size(site["size"])])
        for held, sites in groups.items()
        for site in sites[:_MOST_SITES]
    ]


def _capacities(tests: list[Result]) -> str:
    rows = [
        row([code(each.name), code(each.owner), code(each.costs), each.against_baseline])
        for each in capacities.distinct_rows(tests)
    ]
    head = header(["Capacity", "Of", "On the card", "Against baseline"], text_columns=3)
    kept = fitting(rows, MAX_SIZE // 8, "rows")
    return "\n".join(["### Capacities\n", head, *kept]) if rows else ""


def _models(tests: list[Result]) -> str:
    grid = overview.model_grid(tests)
    if not grid.rows or len(grid.quants) > _MOST_QUANTS:
        return ""
    several_cards = len(overview.cards(tests)) > 1
    rows = [
        row(
            [
                code(model) + (f" on {code(card)}" if several_cards and card else ""),
                *(_cell(cells[quant]) if quant in cells else "" for quant in grid.quants),
            ]
        )
        for (model, card), cells in grid.rows.items()
    ]
    head = header(["Model", *map(code, grid.quants)], text_columns=1)
    return "\n".join(["### Peaks against baselines\n", head, *fitting(rows, MAX_SIZE // 8, "rows")])


def _cell(cell: overview.Cell) -> str:
    lines = [
        f"{_icon(cell.tests, cell.verdict)} {format_size(cell.shown['peak'])}",
        overview.against_baseline(cell.shown),
        overview.tally_text(cell.tests) if len(cell.tests) > 1 or cell.verdict != "passed" else "",
    ]
    return "<br>".join(filter(None, lines))


def _icon(tests: list[Result], verdict: Verdict) -> str:
    worst = (test for test in tests if test["verdict"] == verdict)
    return _IMPROVED if all(map(overview.has_improved, worst)) else _ICONS[verdict]


def _every_test(tests: list[Result], budget: int) -> str:
    several_cards = len(overview.cards(tests)) > 1
    entries = []
    for test in tests:
        name = code(test["nodeid"])
        if several_cards and test["gpu"]:
            name += f" on {code(test['gpu'])}"
        verdict = f"{_icon([test], test['verdict'])} {test['verdict']}"
        if remark := overview.outcome_remark(test):
            verdict += f" ({remark})"
        rows = [_figures(verdict, name, test, test["notes"])]
        for phase in test["phases"][:_MOST_PHASES]:
            notes = [note for note in phase["notes"] if note not in test["notes"]]
            rows.append(_figures("", f"↳ {code(phase['name'])}", phase, notes))
        if more := len(test["phases"][_MOST_PHASES:]):
            rows.append(row(["", f"↳ {more:,} more phases"]))
        entries.append("\n".join(rows))
    head = header(["Verdict", "Test", "Peak", "Against baseline", "Residual"], text_columns=2)
    return _folded(f"All tests ({len(tests):,})", [head, *fitting(entries, budget, "tests")])


def _figures(verdict: str, name: str, section: SectionData, notes: list[str]) -> str:
    name = "<br>".join([name, *map(code, notes)])
    peak, residual = format_size(section["peak"]), format_size(section["residual"])
    return row([verdict, name, peak, overview.against_baseline(section), residual])


def _environment(results: Results) -> str:
    rows = [row([code(key), code(value)]) for key, value in overview.environment(results).items()]
    head = header(["Name", "Value"], text_columns=2)
    return _folded("Environment", [head, *fitting(rows, MAX_SIZE // 50, "rows")]) if rows else ""


def _folded(summary: str, lines: list[str]) -> str:
    return "\n".join([f"<details><summary>{summary}</summary>\n", *lines, "\n</details>"])
