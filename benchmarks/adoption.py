"""Adopt the plugin in other people's suites, then plant regressions in their libraries.

    python benchmarks/adoption.py FOLDER [--library peft] [--stages survey record ...] [--seed 1]

The libraries are downloaded into FOLDER, and their tests run unchanged and offline on a simulated
GPU. Each stage keeps its results there, so a trial can be taken up at any stage:

    survey    with no plugin: which tests pass, use the GPU and reach each regression's place
    record    those tests, in file order, with --gpumem-update-baselines
    shuffled  the recorded tests, as in CI, in the seed's order
    subset    a random fifth of them
    xdist     all that leave half the card free, on two workers
    witness   with no plugin: which regressions exceed the tolerance, by torch's own counters
    planted   which regressions the gate catches
    traced    which of those have their line named by --gpumem-trace

The exit status is 1 after a false failure, or if a test exceeds the tolerance and passes.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from adoption_trial import planted, planting, unchanged
from adoption_trial.runs import Runs
from adoption_trial.suites import SUITES

STAGES = {
    "survey": lambda runs, seed: unchanged.survey(runs),
    "record": lambda runs, seed: unchanged.record(runs),
    "shuffled": unchanged.shuffled,
    "subset": lambda runs, seed: unchanged.subset(runs, seed + 100),
    "xdist": lambda runs, seed: unchanged.xdist(runs, seed + 200),
    "witness": lambda runs, seed: planted.witness(runs),
    "planted": lambda runs, seed: planted.gate(runs),
    "traced": lambda runs, seed: planted.trace(runs),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--library", choices=SUITES, action="append")
    parser.add_argument("--stages", choices=STAGES, nargs="+", default=list(STAGES))
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    faults = 0
    for library in options.library or SUITES:
        runs = Runs(options.folder.resolve(), library)
        planting.restore(runs.package)
        for stage in options.stages:
            for line in STAGES[stage](runs, options.seed):
                print(f"{library} {stage}: {line}", flush=True)
                faults += isinstance(line, unchanged.Fault)
    return faults > 0


if __name__ == "__main__":
    sys.exit(main())
