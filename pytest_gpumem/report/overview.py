"""What the Markdown and HTML reports both say about a run, before any markup."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from pytest_gpumem.baselines.layout import SIMULATED
from pytest_gpumem.data import kinds
from pytest_gpumem.data.figures import IN_BASELINES, OF_HOST, WIDE, allowed_change, is_held_closely
from pytest_gpumem.data.results import (
    CardData,
    Result,
    Results,
    SectionData,
    Verdict,
    notes_with_code,
    size_of,
)
from pytest_gpumem.data.sizes import format_size, percentage
from pytest_gpumem.data.wording import GAINS

VERDICTS: tuple[Verdict, ...] = ("failed", "not measured", "no baseline", "passed")  # worst first

_OUTSIDE = "went to contexts and other libraries"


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
    """An improvement is counted as one, whether or not it failed the run."""
    improved = [test for test in tests if has_improved(test)]
    counts: dict[str, int] = {}
    counts |= tally([test for test in tests if not has_improved(test)]).items()
    counts["improved but not recorded"] = sum(map(fails_for_improving, improved))
    counts["improved"] = len(improved) - counts["improved but not recorded"]
    return ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)


def fails_for_improving(test: Result) -> bool:
    """As under `--gpumem-complete`, and for nothing else."""
    return bool(test["failures"]) and all(each.get("code") in GAINS for each in test["failures"])


def has_improved(test: Result) -> bool:
    """It has a gain to record, and nothing is wrong with it."""
    if test["verdict"] != "passed":
        return fails_for_improving(test)
    sections = (test, *test["phases"], *test["fixtures"])
    return any(note["code"] in GAINS for each in sections for note in each["coded_notes"])


def has_failed(results: Results) -> bool:
    """Whether pytest exited with anything but 0."""
    failed_tests = any(test["outcome"] == "failed" for test in results["tests"])
    return bool(results.get("exit_status") or results.get("errors") or failed_tests)


def headline(results: Results) -> str:
    tests = results["tests"]
    is_plain = any(t["verdict"] == "failed" and not has_improved(t) for t in tests)
    lead = "the run failed" if has_failed(results) and not is_plain else ""
    return "; ".join(filter(None, [lead, tally_text(tests)]))


def outcome_remark(test: Result) -> str:
    """Say what pytest showed, where the verdict would lead a reader to expect otherwise."""
    breached = test["verdict"] == "failed"
    if has_improved(test):
        return "improved; record the gain"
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
    return signed(new - old) + percentage(new, old)


def signed(size: int) -> str:
    return ("+" if size > 0 else "") + format_size(size)


def gated_figures(section: SectionData) -> list[str]:
    """Those that repeat to the byte. Pinned memory that depends on timing has a steady figure."""
    timed = section["steady"].keys() & OF_HOST
    close = (name for name in IN_BASELINES if is_held_closely(name, section["also_gate"]))
    return [name for name in close if name not in timed]


def _changes(section: SectionData) -> list[tuple[int, str]]:
    """Within a wide tolerance, a change is no news."""
    close = gated_figures(section)
    return [
        (max(now, 0) - recorded, name)
        for name in dict.fromkeys((*close, *WIDE))
        if (now := size_of(section, name)) is not None
        and (recorded := size_of(section["baseline"] or {}, name)) is not None
        and (name in close or abs(now - recorded) > allowed_change(name, recorded))
    ]


def other_change(section: SectionData) -> str:
    """For a row whose peak has not moved: the gated figure that rose most, or else fell most."""
    changes = _changes(section)
    by, name = max(changes, key=lambda each: (each[0] > 0, abs(each[0])), default=(0, ""))
    return f"{name} {signed(by)}" if by else ""


def against_baseline(section: SectionData) -> str:
    if not (baseline := section["baseline"]):
        return ""
    changes = {name: by for by, name in _changes(section)}
    # A figure that only follows the peak is no news.
    is_outgrown = max(changes.values(), default=0) > 2 * max(changes.get("peak", 0), 0)
    other = other_change(section) if section["peak"] == baseline["peak"] or is_outgrown else ""
    return other or change(section["peak"], baseline["peak"])


def grown_modules(section: SectionData) -> list[tuple[str, int]]:
    """Largest rise first. Nothing unless this run and the baseline's were both traced."""
    before = section["baseline"] and section["baseline"]["modules"]
    if section["modules"] is None or before is None:
        return []
    return kinds.grown(section["modules"], before)


class Room(NamedTuple):
    test: Result
    device: str
    card: CardData

    @property
    def left(self) -> str:
        sizes = f"{format_size(self.card['room'])} of {format_size(self.card['capacity'])}"
        return "at most " * self.card["lacks_context"] + sizes

    @property
    def taken(self) -> str:
        card = self.card
        outside = format_size(max(card["capacity"] - card["room"] - card["reserved"], 0))
        rest = "the context is not measured" if card["lacks_context"] else f"{outside} {_OUTSIDE}"
        reserved = format_size(card["reserved"])
        # Otherwise a test whose freed blocks stay cached would seem to need them all.
        if (total := self.test["total"]) is not None and 2 * total < card["reserved"]:
            reserved += f" (at most {format_size(total)} in use, the rest cached)"
        return f"torch reserved {reserved}, and {rest}"


def least_room(tests: list[Result]) -> list[Room]:
    """The tightest moment on each kind of card. Of tests that tie, the one that asked most."""
    rooms = [Room(test, device, card) for test in tests for device, card in test["cards"].items()]
    rooms.sort(key=lambda room: (room.card["room"], -(room.test["total"] or 0)))
    tightest: dict[str | None, Room] = {}
    for room in rooms:
        tightest.setdefault(room.test["gpu"], room)
    return list(tightest.values())


def cards(tests: list[Result]) -> list[str]:
    return sorted({test["gpu"] for test in tests if test["gpu"]})


def simulation_notice(tests: list[Result]) -> str:
    """Return a sentence if any figure was simulated, so that none passes for a real one."""
    simulated = {card.endswith(SIMULATED) for card in cards(tests)}
    which = "Some of these" if False in simulated else "These"
    return f"{which} figures come from a simulated GPU." if True in simulated else ""


def against_notice(tests: list[Result]) -> str:
    """Return a sentence if tests were held to another card's baselines."""
    pairs = {(test["gpu"] or "", test["against"]) for test in tests if test["against"]}
    if not pairs:
        return ""
    others = ", ".join(sorted({other for _, other in pairs}))
    is_mixed = any(own.endswith(SIMULATED) != other.endswith(SIMULATED) for own, other in pairs)
    left_out = "; non_torch was not compared" if is_mixed else ""
    if count := sum(bool(notes_with_code(test, "unmodelled")) for test in tests):
        left_out += f", nor the peaks of {count:,} test{'s' * (count > 1)} with unmodelled work"
    return f"held to the baselines of {others}{left_out}"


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
