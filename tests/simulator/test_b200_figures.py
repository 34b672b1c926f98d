"""The simulated b200 gives the peaks that were published from a real one."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "real_b200.py"


def test_published_b200_peaks_are_reproduced(bare_environ):
    result = subprocess.run(
        [sys.executable, SCRIPT, "--json"], env=bare_environ, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    comparable = [row for row in rows if not row["known_difference"]]
    real, simulated = (
        {row["name"]: row[side] for row in comparable} for side in ("real", "simulated")
    )
    assert len(rows) == 96
    assert len(real) >= 77  # older releases of torch reproduce more
    assert simulated == real
