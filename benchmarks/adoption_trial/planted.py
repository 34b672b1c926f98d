"""The stages that plant regressions: which exceed the tolerance, are caught, and are named."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from adoption_trial.planting import edited
from adoption_trial.regressions import REGRESSIONS, Regression
from adoption_trial.runs import Runs
from adoption_trial.unchanged import Fault, leaving_room
from adoption_trial.witness import Seen

TESTS_EACH = 4
Batch = dict[Regression, list[str]]


def witness(runs: Runs) -> Iterator[str]:
    clean = runs.observed("survey")
    for number, batch in enumerate(_batches(runs)):
        with edited(runs.package, planted=list(batch), probed=list(batch)):
            seen = runs.observe(f"witness-{number}", _tests_of(batch))
        for regression, tests in batch.items():
            over = sum(seen[test].exceeds(clean[test]) for test in tests)
            broken = sum(seen[test].outcome != "passed" for test in tests)
            yield f"{regression.name}: {over} of {len(tests)} tests exceed, {broken} break"


def gate(runs: Runs) -> Iterator[str]:
    clean = runs.observed("survey")
    for number, batch in enumerate(_batches(runs)):
        seen = runs.observed(f"witness-{number}")
        with edited(runs.package, planted=list(batch)):
            results = runs.measure(f"planted-{number}", _tests_of(batch))
        for regression, tests in batch.items():
            over = [test for test in tests if seen[test].exceeds(clean[test])]
            failed = [test for test in tests if results[test]["failures"]]
            yield (
                f"{regression.name}: of {len(tests)} tests, {len(over)} exceed the tolerance "
                f"and the gate failed {len(failed)}"
            )
            for test in tests:
                if test in over and test not in failed and seen[test].outcome == "passed":
                    yield Fault(f"missed: {test}")
                elif test in failed and test not in over:
                    yield f"failed, within the tolerance by torch's counters: {test}"


def trace(runs: Runs) -> Iterator[str]:
    """Reruns each regression's first failed test, against baselines recorded with a trace."""
    caught: Batch = {}
    for number, batch in enumerate(_batches(runs)):
        results = runs.results(f"planted-{number}")
        for regression, tests in batch.items():
            if failed := [test for test in tests if results[test]["failures"]]:
                caught[regression] = failed[:1]
    if not caught:
        return
    options = "--gpumem-trace", f"--gpumem-baselines={runs.output / 'traced-baselines'}"
    runs.measure("traced", _tests_of(caught), "--gpumem-update-baselines", *options)
    for number, batch in enumerate(apart(caught, runs.observed("survey"))):
        with edited(runs.package, planted=list(batch)) as lines:
            results = runs.measure(f"traced-{number}", _tests_of(batch), *options)
        for regression, (test,) in batch.items():
            own = lines[regression.name]
            verdict = "named" if names_a_line(results[test], own) else "not named"
            yield f"{regression.name}: {own[0]} is {verdict}"


def names_a_line(result: Mapping[str, Any], lines: list[str]) -> bool:
    shown = "\n".join(failure["message"] for failure in result["failures"])
    return any(re.search(rf"{re.escape(line)}\b", shown) for line in lines)


def apart(chosen: Batch, seen: Mapping[str, Seen]) -> list[Batch]:
    """Regressions share a run, to save start-ups, where no test of one reaches another."""

    def meets(one: Regression, other: Regression) -> bool:
        return any(other.name in seen[test].reached for test in chosen[one])

    batches: list[Batch] = []
    for new, tests in chosen.items():
        free = (b for b in batches if not any(meets(new, old) or meets(old, new) for old in b))
        if (batch := next(free, None)) is None:
            batches.append(batch := {})
        batch[new] = tests
    return batches


def _batches(runs: Runs) -> list[Batch]:
    """Each regression gets a few of the tests that reach it, from the largest to the smallest."""
    seen = runs.observed("survey")
    by_size = sorted(leaving_room(runs), key=lambda test: (-max(seen[test].peak.values()), test))
    chosen: Batch = {}
    for regression in REGRESSIONS[runs.name]:
        tests = [test for test in by_size if regression.name in seen[test].reached]
        picks = {step * (len(tests) - 1) // (TESTS_EACH - 1) for step in range(TESTS_EACH)}
        chosen[regression] = [test for index, test in enumerate(tests) if index in picks]
    return apart(chosen, seen)


def _tests_of(batch: Batch) -> list[str]:
    return list(dict.fromkeys(test for tests in batch.values() for test in tests))
