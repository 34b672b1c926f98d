"""A simulated, measured run of one small test, against the same run on the CPU with no plugin.

    python benchmarks/start_up.py [--rounds N]

A simulated child process is compared in the same way. The exit status is 1 if the test's run
misses its goal in CPU time.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from whole_process import compare

GOAL = 1.15
STEP = """
import torch

def test_step():
    model = torch.nn.Linear(64, 64, device="{0}")
    model(torch.ones(8, 64, device="{0}")).sum().backward()
"""
PYTEST = ["-m", "pytest", "-q"]
MEASURED = ["-p", "gpumem", "--gpumem-all", "--gpumem-simulate=a100-40gb"]
CHILD = "from pytest_gpumem import simulator; simulator.activate('a100-40gb'); "
VARIANTS = {
    "plain test": [*PYTEST, "test_cpu.py"],
    "test": [*PYTEST, *MEASURED, "test_cuda.py"],
    "plain child": ["-c", "import test_cpu; test_cpu.test_step()"],
    "child": ["-c", f"{CHILD}import test_cuda; test_cuda.test_step()"],
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        for device in ("cpu", "cuda"):
            Path(folder, f"test_{device}.py").write_text(STEP.format(device))
        costs = compare(VARIANTS, Path(folder), rounds)
    for name in ("test", "child"):
        plain, ours = costs[f"plain {name}"], costs[name]
        print(
            f"A {name}: {ours.seconds:.2f} s against {plain.seconds:.2f}, "
            f"{ours.seconds / plain.seconds:.2f} times; in CPU time {ours.cpu_seconds:.2f} s "
            f"against {plain.cpu_seconds:.2f}, {ours.cpu_seconds / plain.cpu_seconds:.2f} times"
        )
    return costs["test"].cpu_seconds > GOAL * costs["plain test"].cpu_seconds


if __name__ == "__main__":
    sys.exit(main())
