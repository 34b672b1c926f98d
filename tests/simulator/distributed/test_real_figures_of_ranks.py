"""Two ranks with their collectives give the figures that were published from real GPUs."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "real_two_ranks.py"
MEASURED_WITH = "2.11."


def test_a_decoder_with_a_sharded_optimizer(bare_environ):
    run = subprocess.run(
        [sys.executable, BENCHMARK, "--json"], env=bare_environ, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    points = [json.loads(line) for line in run.stdout.splitlines()]
    # In thousandths of a GiB, as they were published.
    misses = {p["name"]: round(1000 * (p["simulated"] - p["real"])) for p in points}
    assert len(misses) == 18
    for name, miss in misses.items():
        # Other releases of torch hold up to 2 MiB more or less after the sharded step.
        may_move = name.startswith("sharded") and "step" in name
        assert abs(miss) <= (
            2 if may_move and not version("torch").startswith(MEASURED_WITH) else 0
        )
