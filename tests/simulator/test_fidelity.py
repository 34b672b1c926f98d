"""The simulator gives the peaks that were published from real GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
FIDELITY = BENCHMARKS / "fidelity.py"


def test_published_peaks_are_reproduced(bare_environ):
    result = subprocess.run(
        [sys.executable, FIDELITY, "exact"], env=bare_environ, capture_output=True, text=True
    )
    verdicts = [row.rpartition("  ")[2] for row in result.stdout.splitlines()[2:]]
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert sorted(verdicts) == ["equal"] * 11 + ["within rounding"]


@pytest.fixture
def figures(bare_environ):
    """A workload's real figures and its simulated ones, each by name."""

    def run(workload):
        result = subprocess.run(
            [sys.executable, BENCHMARKS / "real_figures.py", workload, "--json"],
            env=bare_environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        points = [json.loads(line) for line in result.stdout.splitlines()]
        return [{point["name"]: point[side] for point in points} for side in ("real", "simulated")]

    return run


@pytest.mark.parametrize("workload", ["attention", "compiled-attention"])
def test_attention_is_exact(figures, workload):
    real, simulated = figures(workload)
    assert len(real) == 20
    assert simulated == real


def test_lora_and_qlora_are_exact(figures):
    real, simulated = figures("lora")
    assert len(real) == 16
    assert simulated == real


def test_a_vae_is_within_two_percent(figures):
    real, simulated = figures("vae")
    assert len(real) == 18
    assert simulated == pytest.approx(real, rel=0.02)


@pytest.mark.parametrize(
    ("workload", "points", "within"),
    [("conv-forward", 3, 0.5), ("conv-forward-12", 3, 0.5), ("conv-backward", 6, 1.1)],
)
def test_convolutions_are_close(figures, workload, points, within):
    real, simulated = figures(workload)  # workspaces in KiB, and the backward peaks in MiB
    assert len(real) == points
    assert simulated == pytest.approx(real, abs=within)
