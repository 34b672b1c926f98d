"""Four xdist workers on one simulated 40 GiB card: is sharing safe, and is it faster?

    python benchmarks/sharing.py [safety] [speed] [--rounds 20] [--sessions 2]

safety  Runs a mix of 2 to 30 GiB tests, shuffled anew for each round, and counts the tests that
        ran out of memory, those that then passed alone included. The rounds are split over
        `--sessions` runs of pytest. A run without --gpumem-share-gpus shows that the mix can fail.
speed   Runs small tests that mostly wait, with baselines and then without, which gives each the
        card to itself. The ratio is of the time from the first test's start to the last one's end,
        and the whole command's is shown beside it.

The exit status is 1 if a goal is missed.

On two shared cores, the 80 small tests take 10.4 s with sharing and 41.0 s one at a time. With the
start-up of pytest and its workers, that is 21.9 s against 52.9.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GPU, WORKERS = "a100-40gb", 4
MIN_SPEED_UP = 3.0
MIX_GIB = (2, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 20, 24, 27, 30)
SMALL_TESTS, SECONDS_EACH = 80, 0.5
SHARED = ("-n", str(WORKERS), "--gpumem-share-gpus")
PLUGINS = ("-p", "gpumem", "-p", "xdist")
ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}

CONFTEST = """
import json, os, random

def pytest_collection_modifyitems(items):
    def place(item):
        number = item.callspec.params["round"]
        return number, random.Random(f"{os.environ['SEED']} {item.nodeid}").random()
    items.sort(key=place)

def pytest_runtest_logreport(report):
    if report.when == "call" and "PYTEST_XDIST_WORKER" not in os.environ:
        row = report.outcome, report.start, report.stop, "out of memory" in report.longreprtext
        with open("calls.jsonl", "a") as file:
            print(json.dumps(row), file=file)
"""
TESTS = """
import os, time, pytest, torch

@pytest.mark.gpumem
@pytest.mark.parametrize("round", range({rounds}))
@pytest.mark.parametrize("gib", {sizes})
def test_holds(round, gib):
    held = [torch.empty(gib << 28, dtype=torch.uint8, device="cuda") for _ in range(4)]
    time.sleep(float(os.environ["SECONDS"]))
"""


class Run:
    def __init__(self, folder: Path, *options: str, seconds: float, seed: int = 0) -> None:
        log = folder / "calls.jsonl"
        log.write_text("")
        started = time.monotonic()
        process = subprocess.run(
            [sys.executable, "-m", "pytest", *PLUGINS, f"--gpumem-simulate={GPU}", *options],
            cwd=folder,
            env=os.environ | ENVIRONMENT | {"SECONDS": str(seconds), "SEED": str(seed)},
            capture_output=True,
            text=True,
        )
        self.whole = time.monotonic() - started
        if not (rows := [json.loads(line) for line in log.read_text().splitlines()]):
            sys.exit(process.stdout + process.stderr)
        outcomes, starts, stops, out_of_memory = zip(*rows, strict=True)
        self.passed, self.out_of_memory = outcomes.count("passed"), sum(out_of_memory)
        self.testing = max(stops) - min(starts)
        self.most_at_once = max(
            sum(start <= moment < stop for start, stop in zip(starts, stops, strict=True))
            for moment in starts
        )


def record(folder: Path, rounds: int, sizes: tuple[int, ...]) -> None:
    (folder / "pytest.ini").write_text("[pytest]")
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "test_it.py").write_text(TESTS.format(rounds=rounds, sizes=sizes))
    Run(folder, "--gpumem-update-baselines", seconds=0)


def safety(folder: Path, rounds: int, sessions: int) -> bool:
    each = -(-rounds // sessions)
    record(folder, each, MIX_GIB)
    runs = [Run(folder, *SHARED, "--gpumem-strict", seconds=0.05, seed=n) for n in range(sessions)]
    unshared = Run(folder, "-n", str(WORKERS), seconds=0.05)
    total = each * sessions * len(MIX_GIB)
    passed, out_of_memory = sum(r.passed for r in runs), sum(r.out_of_memory for r in runs)
    print(
        f"{each * sessions} rounds in {sessions} sessions: {passed} of {total} tests passed, "
        f"{out_of_memory} ran out of memory, up to {max(r.most_at_once for r in runs)} at once\n"
        f"without sharing: {unshared.out_of_memory} of {each * len(MIX_GIB)} ran out of memory"
    )
    return passed == total and not out_of_memory


def speed(folder: Path) -> bool:
    record(folder, SMALL_TESTS, (2,))
    shared = Run(folder, *SHARED, seconds=SECONDS_EACH)
    alone = Run(folder, *SHARED, "--gpumem-baselines=none", seconds=SECONDS_EACH)
    for name, run in (("shared", shared), ("one at a time", alone)):
        print(
            f"{name}: {run.passed} passed, up to {run.most_at_once} at once, "
            f"{run.testing:.1f} s of testing, {run.whole:.1f} s in all"
        )
    ratio = alone.testing / shared.testing
    print(f"{ratio:.2f} times faster; {alone.whole / shared.whole:.2f} with start-up")
    return ratio >= MIN_SPEED_UP and shared.passed == alone.passed == SMALL_TESTS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="safety|speed")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--sessions", type=int, default=2)
    options = parser.parse_args()
    parts = {"safety": lambda path: safety(path, options.rounds, options.sessions), "speed": speed}
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    print(f"{WORKERS} workers on one simulated {GPU}")
    met = []
    for part in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            met.append(parts[part](Path(folder)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
