"""What the Markdown and HTML reports both say about a run, before any markup."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass

from pytest_gpumem.baselines.layout import SIMULATED
from pytest_gpumem.data.results import Result, Results, SectionData, Site, Verdict
from pytest_gpumem.data.sizes import format_size

VERDICTS: tuple[Verdict, ...] = ("failed", "not measured", "no baseline", "passed")  # worst first


@dataclass(frozen=True)
class Cell:
    """The tests of one model and quantization on one card."""

    tests: list[Result]

    @property
    def shown(self) -> Result:
        """The failed test with the highest peak, or else the highest of all."""
        return max(self.tests, key=lambda test: (test["verdict"] == "failed", *_height(test)))

    @property
    def verdict(self) -> Verdict:
        return min((test["verdict"] for test in self.tests), key=VERDICTS.index)


@dataclass(frozen=True)
class Grid:
    quants: list[str]
    rows: dict[tuple[str, str], dict[str, Cell]]  # by model and card, then by quantization


def model_grid(tests: list[Result]) -> Grid:
    rows: dict[tuple[str, str], dict[str, Cell]] = {}
    quants: dict[str, None] = {}
    for test in tests:
        if test["model"] is not None:
            quant = test["quant"] or "none"
            quants[quant] = None
            row = rows.setdefault((test["model"], test["gpu"] or ""), {})
            row.setdefault(quant, Cell([])).tests.append(test)
    return Grid(sorted(quants), dict(sorted(rows.items())))


def worst_first(tests: list[Result]) -> list[Result]:
    highest_first = sorted(tests, key=_height, reverse=True)
    return sorted(highest_first, key=lambda test: VERDICTS.index(test["verdict"]))


def _height(test: Result) -> tuple[bool, int]:
    return test["peak"] is not None, test["peak"] or 0


def tally(tests: list[Result]) -> dict[Verdict, int]:
    found = Counter(test["verdict"] for test in tests)
    return {verdict: found[verdict] for verdict in VERDICTS}


def tally_text(tests: list[Result]) -> str:
    return ", ".join(f"{count:,} {verdict}" for verdict, count in tally(tests).items() if count)


def outcome_remark(test: Result) -> str:
    """Say what pytest showed, where the verdict would lead a reader to expect otherwise."""
    breached = test["verdict"] == "failed"
    if test["outcome"] == "failed":
        return "" if test["failures"] else "the test itself failed"
    if test["outcome"] == "passed":
        return "reported only" if breached else ""
    return test["outcome"]


def change(new: int | None, old: int | None) -> str:
    """Return how far `new` is from `old`, or nothing if either is unknown."""
    if new is None or old is None:
        return ""
    if new == old:
        return "no change"
    size = ("+" if new > old else "-") + format_size(abs(new - old))
    return f"{size} ({(new - old) / old:+.1%})" if old > 0 else size


def against_baseline(section: SectionData) -> str:
    baseline = section["baseline"]
    return change(section["peak"], baseline["peak"]) if baseline else ""


def location(site: Site) -> str:
    """Memory that no line asked for, such as a cuBLAS workspace, has only a name."""
    line = f"{site['file']}:{site['line']} in {site['function']}" if site["line"] else site["file"]
    return f"{line}, in its backward pass" if site["backward"] else line


def cards(tests: list[Result]) -> list[str]:
    return sorted({test["gpu"] for test in tests if test["gpu"]})


def simulation_notice(tests: list[Result]) -> str:
    """Return a sentence if any figure was simulated, so that none passes for a real one."""
    simulated = {card.endswith(SIMULATED) for card in cards(tests)}
    which = "Some of these" if False in simulated else "These"
    return f"{which} figures come from a simulated GPU." if True in simulated else ""


def environment(results: Results) -> dict[str, str]:
    """Return the run's cards, versions and settings, with every value that a test saw."""
    seen: dict[str, dict[str, None]] = {}
    for facts in (results["environment"], *(test["environment"] for test in results["tests"])):
        for key, value in facts.items():
            for item in value if isinstance(value, list) else [value]:
                if item is not None:
                    text = item if isinstance(item, str) else json.dumps(item)
                    seen.setdefault(key, {})[text] = None
    if used := cards(results["tests"]):
        seen["gpus"] = dict.fromkeys(used)
    return {key: ", ".join(sorted(seen[key])) for key in sorted(seen)}
