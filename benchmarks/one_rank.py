"""Time and host memory to gate FSDP2 training of Llama-3-70B, as one rank of 512.

    python benchmarks/one_rank.py

It runs the mended test of examples/test_fsdp_70b.py in a fresh pytest, against its baseline. The
figures cover that whole process, imports included. The exit status is 1 if a limit is missed.

On two shared cores, --gpumem-value-limit=0 takes a fifth off the manual's time. With no cached
bytecode, on a busy machine, it takes 34 s.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path

from pytest_gpumem.data.sizes import GiB, format_size

MAX_SECONDS, MAX_RAM = 30, 2 * GiB
TEST = "examples/test_fsdp_70b.py::test_training_fits_one_rank[mended]"


def within_limits(*options: str) -> bool:
    command = [sys.executable, "-m", "pytest", TEST, "--gpumem-simulate=a100-40gb", *options]
    root, started = Path(__file__).parents[1], time.perf_counter()
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds, ram = time.perf_counter() - started, usage.ru_maxrss * 1024
    if status or "1 passed" not in output:
        sys.exit(f"{output}\nThe test did not pass, so there is nothing to report.")
    met = seconds <= MAX_SECONDS and ram <= MAX_RAM
    print(
        f"| {' '.join(options)} | {seconds:.1f} s | {usage.ru_utime + usage.ru_stime:.1f} s "
        f"| {format_size(ram)} | {'yes' if met else 'no'} |",
        flush=True,
    )
    return met


def main() -> int:
    print(f"On {os.cpu_count()} cores; the limits are {MAX_SECONDS} s and {format_size(MAX_RAM)}\n")
    print("| Options | Time | CPU time | Peak RAM | Met |\n|---|---|---|---|---|")
    with_values = within_limits("--gpumem-strict")
    without = within_limits("--gpumem-strict", "--gpumem-value-limit=0")
    return 0 if with_values and without else 1


if __name__ == "__main__":
    sys.exit(main())
