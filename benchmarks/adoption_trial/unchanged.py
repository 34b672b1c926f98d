"""The stages that run a library as released, where every failure of the gate is a false one."""

from __future__ import annotations

import random
import shutil
from collections import Counter
from collections.abc import Iterator

from adoption_trial.planting import edited
from adoption_trial.regressions import REGRESSIONS
from adoption_trial.runs import CARD, Results, Runs
from pytest_gpumem.data.figures import MAY_ALSO_GATE
from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.simulator.catalogue import find_card


class Fault(str):
    """A line of a stage's report that fails the trial."""


def survey(runs: Runs) -> Iterator[str]:
    with edited(runs.package, probed=REGRESSIONS[runs.name]):
        seen = runs.observe("survey")
    outcomes = Counter(test.outcome for test in seen.values())
    yield f"{len(seen)} tests, {dict(outcomes)}; {len(_on_the_gpu(runs))} pass and use the GPU"
    causes = Counter(test.error[:100] for test in seen.values() if test.outcome == "failed")
    for cause, count in causes.most_common():
        yield f"{count} failed without the plugin: {cause}"


def record(runs: Runs) -> Iterator[str]:
    shutil.rmtree(runs.source / "baselines", ignore_errors=True)
    results = runs.measure("record", _on_the_gpu(runs), "--gpumem-update-baselines")
    tests = recorded(runs)
    several = sum(test["gpus_used"] > 1 for test in tests.values())
    yield f"{len(tests)} tests use the GPU and have a baseline, {several} of them on several cards"
    for name, test in results.items():
        if test["kind"] == "test" and name not in tests:
            if test["outcome"] == "failed":
                yield _whose_failure(runs, name)
            else:
                yield Fault(f"not recorded ({test['outcome']}, {test['verdict']}): {name}")


def shuffled(runs: Runs, seed: int) -> Iterator[str]:
    yield from _gate(runs, f"shuffled-{seed}", list(recorded(runs)), f"--shuffle={seed}")


def subset(runs: Runs, seed: int) -> Iterator[str]:
    tests = sorted(recorded(runs))
    tests = random.Random(seed).sample(tests, len(tests) // 5)
    yield from _gate(runs, f"subset-{seed}", tests, f"--shuffle={seed}")


def xdist(runs: Runs, seed: int) -> Iterator[str]:
    tests = leaving_room(runs)
    for name in sorted(recorded(runs).keys() - tests):
        yield f"left out, since it fills the card: {name}"
    yield from _gate(runs, f"xdist-{seed}", tests, f"--shuffle={seed}", "-n2")


def recorded(runs: Runs) -> Results:
    return {
        name: test
        for name, test in runs.results("record").items()
        if test["kind"] == "test" and test["recordable"] and test["peak"]
    }


def leaving_room(runs: Runs) -> list[str]:
    """A test that takes all free memory starves another worker or a later launch, plugin or no."""
    half = find_card(CARD).memory // 2
    return [name for name, test in recorded(runs).items() if test["peak"] < half]


def _on_the_gpu(runs: Runs) -> list[str]:
    seen = runs.observed("survey")
    return [name for name, test in seen.items() if test.outcome == "passed" and +test.peak]


def _whose_failure(runs: Runs, test: str) -> str:
    """For a test that no check failed, and that passed in the survey."""
    if runs.passes_alone(test):
        return Fault(f"fails under the plugin, and passes alone without it: {test}")
    return f"depends on an earlier test, and fails alone without the plugin too: {test}"


def _gate(runs: Runs, label: str, tests: list[str], *options: str) -> Iterator[str]:
    before, after = recorded(runs), runs.measure(label, tests, *options)
    failed = [name for name, test in after.items() if test["failures"]]
    own = [name for name in tests if after[name]["outcome"] != "passed" and name not in failed]
    moved = [n for n in tests if n not in own and after[n]["own_peak"] != before[n]["own_peak"]]
    yield f"{len(tests)} tests; the gate failed {len(failed)}; own_peak moved in {len(moved)}"
    yield from _widest_rises(before, after, [name for name in tests if name not in own])
    for name in failed:
        yield Fault(f"false failure: {name}: {after[name]['failures'][0]['message']}")
    for name in own:
        yield _whose_failure(runs, name)
    for name in moved:
        yield f"own_peak went from {before[name]['own_peak']} to {after[name]['own_peak']}: {name}"


def _widest_rises(before: Results, after: Results, tests: list[str]) -> Iterator[str]:
    """What the wide tolerances must have room for, with no allowance for the order of tests."""
    for figure in ("residual", *MAY_ALSO_GATE):
        rises = {
            name: max(after[name][figure] or 0, 0) - max(before[name][figure] or 0, 0)
            for name in tests
        }
        if risen := [name for name in tests if rises[name] > 0]:
            worst = max(risen, key=rises.__getitem__)
            yield (
                f"{figure} rose in {len(risen)}, at most by {format_size(rises[worst])} "
                f"from {format_size(before[worst][figure])}: {worst}"
            )
