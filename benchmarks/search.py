"""How surely `gpumem.search` finds a fault that needs some of eight options together.

    python benchmarks/search.py [--seeds 20] [-k EXPRESSION]

A mock server runs on a simulated card. Its healthy memory rises with three of the options and
reaches its estimate exactly, so climbing leads away from most faults, and none gives a hint until
all its conditions hold. Each "drawn" fault is a different one for each seed.

The exit status is 1 if a fault is missed for more than one seed in 20, if a reported call does not
have the fault, or if the healthy server fails.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import statistics
import sys
from collections import defaultdict

import pytest

MiB = 1 << 20
RUNS = 200
SPACE = {
    "prompt_tokens": range(1, 8193),
    "max_tokens": range(1, 513),
    "n": range(1, 17),
    "top_k": range(101),
    "logprobs": [None, 0, 5, 20],
    "temperature": [1.0, 0.0, 0.7],
    "grammar": [None, "json", "regex", "choice", "ebnf"],
    "stream": [False, True],
}
FAULTS = {
    "1: a choice": {"grammar": ["regex"]},
    "1: the last value of a range": {"top_k": [100]},
    "1: a window of 5% of a range": {"prompt_tokens": range(3000, 3410)},
    "2: two choices": {"grammar": ["choice"], "logprobs": [0]},
    "2: a high and a low threshold": {"prompt_tokens": range(8000, 8193), "n": [1]},
    "2: a choice, and a size that 8 does not divide": {
        "temperature": [0.0],
        "max_tokens": [n for n in range(2, 513) if n % 8],
    },
    "3: three choices": {"grammar": ["json"], "logprobs": [5], "temperature": [0.0]},
    "3: three thresholds": {
        "prompt_tokens": range(1, 65),
        "max_tokens": range(500, 513),
        "top_k": range(95, 101),
    },
    "3: two choices and a threshold": {"grammar": ["regex"], "stream": [False], "n": [1, 2]},
    "3: two choices and a window of a third": {
        "temperature": [0.0],
        "stream": [True],
        "prompt_tokens": range(2000, 4700),
    },
}
DRAWN = {f"{count}: drawn": count for count in (1, 2, 3)}


def drawn_fault(count: int, seed: int) -> dict:
    """Any one choice of a list; of a range, up to a tenth at either end."""
    chance = random.Random(f"{count} {seed}")
    fault = {}
    for name in chance.sample(sorted(SPACE), count):
        values = SPACE[name]
        width = chance.randint(1, max(len(values) // 10, 1))
        ends = values[:width], values[-width:]
        fault[name] = chance.choice(ends if isinstance(values, range) else [[v] for v in values])
    return fault


def healthy_bytes(prompt_tokens: int, max_tokens: int, n: int, **_: object) -> int:
    return 1024 * (prompt_tokens + n * max_tokens)


ESTIMATE = healthy_bytes(8192, 512, 16)


def has(fault: dict | None, request: dict) -> bool:
    return fault is not None and all(request[name] in values for name, values in fault.items())


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(int(os.environ["SEARCH_SEEDS"])))


@pytest.mark.gpumem(baseline=False)
@pytest.mark.parametrize("name", [*FAULTS, *DRAWN, "healthy"])
def test_search(gpumem, record_property, name, seed):
    import torch

    fault = drawn_fault(DRAWN[name], seed) if name in DRAWN else FAULTS.get(name)

    def serve(**request):
        size = healthy_bytes(**request) + has(fault, request) * 64 * MiB
        torch.empty(size, dtype=torch.uint8, device="cuda")

    found_at = None
    try:
        gpumem.search(serve, ESTIMATE, RUNS, seed=seed, **SPACE)
    except AssertionError as failure:
        found_at = int(re.search(r"breach at run (\d+)", str(failure))[1])
        calls = [eval(f"dict{call}") for call in re.findall(r"serve(\(.*\))", str(failure))]
        # The simplest call leaves every other option at its first value.
        simplest = {
            k: next(v for v in vs if v in (fault or {}).get(k, vs)) for k, vs in SPACE.items()
        }
        record_property("points", int(re.search(r"worst of (\d+)", str(failure))[1]))
        record_property("wrong", not all(has(fault, call) for call in calls))
        record_property("simplest", calls[0] == simplest)
    record_property("name", name)
    record_property("found_at", found_at)


class Outcomes:
    def __init__(self) -> None:
        self.by_fault = defaultdict(list)

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            outcome = dict(report.user_properties)
            self.by_fault[outcome["name"]].append(outcome)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("-k", default="", help="only these faults, as for pytest")
    options = parser.parse_args()
    os.environ["SEARCH_SEEDS"] = str(options.seeds)
    outcomes = Outcomes()
    quiet = ["-p", "no:terminal", "-p", "no:cacheprovider", "-o", "addopts="]
    pytest.main([__file__, "--gpumem-simulate=a100-40gb", "-k", options.k, *quiet], [outcomes])

    print(f"{'options: fault':48}  found  median run  latest  simplest  median points in all")
    met = bool(outcomes.by_fault)
    for name, seeds in outcomes.by_fault.items():
        found = [each for each in seeds if each["found_at"]]
        row = f"{name:48}{len(found):4}/{len(seeds)}"
        if found:
            runs = [each["found_at"] for each in found]
            row += f"{statistics.median(runs):12.0f}{max(runs):8}"
            row += f"{sum(each['simplest'] for each in found):10}"
            row += f"{statistics.median(each['points'] for each in found):22.0f}"
        print(row)
        met &= not found if name == "healthy" else len(found) >= 0.95 * len(seeds)
        met &= not any(each["wrong"] for each in found)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
