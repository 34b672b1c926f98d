import os
import subprocess
import sys

import pytest

from pytest_gpumem import simulator


@pytest.fixture(scope="session")
def command():
    """Run pytest-gpumem in a new process, on a simulated `gpu` if one is given."""

    def run(*words, gpu=None, **environ):
        ours = [sys.executable, "-m", "pytest_gpumem"]
        simulate = [*ours, "simulate", str(gpu), "--"] if gpu else []
        return subprocess.run(
            [*simulate, *ours, *map(str, words)],
            env=simulator.without_simulation(os.environ) | environ,
            capture_output=True,
            text=True,
        )

    return run
