"""Time and host memory to gate a large training job as one of its ranks.

    python benchmarks/one_rank.py [fsdp | experts]

fsdp     the mended test of examples/test_fsdp_70b.py: Llama-3-70B, as one rank of 512
experts  all of examples/test_expert_parallel.py: steps and checkpoints, as one rank of 64

Each runs in a fresh pytest, against its baselines. The figures cover that whole process, imports
included. The exit status is 1 if a limit is missed.

On two shared cores, --gpumem-value-limit=0 takes a fifth off the manual's time for fsdp. With no
cached bytecode, on a busy machine, that job takes 34 s.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from pytest_gpumem.data.sizes import GiB, format_size

MAX_SECONDS, MAX_RAM = 30, 2 * GiB
JOBS = {  # the tests, and how they must end
    "fsdp": ("examples/test_fsdp_70b.py::test_training_fits_one_rank[mended]", "1 passed"),
    "experts": ("examples/test_expert_parallel.py", "2 passed, 2 xfailed"),
}


def within_limits(job: str, *options: str) -> bool:
    tests, outcome = JOBS[job]
    command = [sys.executable, "-m", "pytest", tests, "--gpumem-simulate=a100-40gb", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    root, started = Path(__file__).parents[1], time.perf_counter()
    with subprocess.Popen(command, cwd=root, **pipes) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds, ram = time.perf_counter() - started, usage.ru_maxrss * 1024
    if status or outcome not in output:
        sys.exit(f"{output}\nThe test did not pass, so there is nothing to report.")
    met = seconds <= MAX_SECONDS and ram <= MAX_RAM
    times = f"{seconds:.1f} s | {usage.ru_utime + usage.ru_stime:.1f} s"
    cells = job, " ".join(options), times, format_size(ram), "yes" if met else "no"
    print(f"| {' | '.join(cells)} |", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", nargs="?", choices=JOBS)
    chosen = parser.parse_args().job
    print(f"On {os.cpu_count()} cores; the limits are {MAX_SECONDS} s and {format_size(MAX_RAM)}\n")
    print("| Job | Options | Time | CPU time | Peak RAM | Met |\n|---|---|---|---|---|---|")
    met = [
        within_limits(job, "--gpumem-strict", *options)
        for job in ([chosen] if chosen else JOBS)
        for options in ([], ["--gpumem-value-limit=0"])
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
