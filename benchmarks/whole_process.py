"""Times whole processes that take turns, so that they share whatever else the machine is doing."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    ram: float
    output: str


def compare(variants: Mapping[str, list[str]], folder: Path, rounds: int) -> dict[str, Cost]:
    """Each variant's medians. A variant is Python's arguments, and runs in `folder`.

    One more round comes first, to build the simulator and cache bytecode as an installation does.
    """
    environ = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
    }
    runs = [[_run(each, folder, environ) for each in variants.values()] for _ in range(rounds + 1)]
    return {
        name: Cost(*map(statistics.median, [*zip(*costs, strict=True)][:3]), costs[-1].output)
        for name, costs in zip(variants, zip(*runs[1:], strict=True), strict=True)
    }


def _run(arguments: list[str], folder: Path, environ: dict[str, str]) -> Cost:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environ, **pipes) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(output)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - started, cpu_seconds, usage.ru_maxrss * 1024, output)
