"""Time for `pytest-gpumem diff` and `log` on large repositories.

    python benchmarks/history_cost.py

Each command runs as a fresh process, imports included, and the best of three runs counts. Beside
it stands the time that git itself takes to print the same changes as a patch. The exit status is 1
if a limit is missed.
"""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_gpumem.data.figures import IN_BASELINES
from pytest_gpumem.data.sizes import MiB

ENTRIES, COMMITS, TESTS_IN_A_FILE = 10_000, 1_000, 200
GPU = "nvidia-a100-sxm4-40gb"
ENVIRONMENT = {"cuda": "13.0", "torch": "2.16.0+cu130", "transformers": "5.27.1"}
GROWING = ("peak", "own_peak", "reserved")


def record(mib):
    return dict.fromkeys(IN_BASELINES, 0) | dict.fromkeys(GROWING, mib * MiB)


def nodeid(model, number):
    return f"tests/test_models.py::test_case_{number}[model-{model}-nf4]"


def format_3(model, sizes, phases):
    file, lines = f"model-{model}/nf4/{GPU}", []
    for number, mib in enumerate(sizes):
        for section in ("", *phases):
            names = {"test": nodeid(model, number), "section": section, "gpus": 1}
            facts = {} if section else {"rules": 2, "environment": ENVIRONMENT}
            lines.append(json.dumps(names | record(mib) | facts | {"file": file}) + "\n")
    return {f"baselines/{file}.jsonl": "".join(lines)}


def format_2(model, sizes, phases):
    def entry(mib):
        sections = {phase: record(mib) for phase in phases}
        return record(mib) | {"phases": sections, "environment": ENVIRONMENT}

    tests = {nodeid(model, number): {"1 gpu": entry(mib)} for number, mib in enumerate(sizes)}
    names = {"format": 2, "gpu": GPU, "model": f"model-{model}", "quant": "nf4"}
    return {
        f"baselines/model-{model}/nf4/{GPU}.json": json.dumps(names | {"tests": tests}, indent=2)
    }


def everything(size_of, phases):
    sizes = [size_of(number) for number in range(TESTS_IN_A_FILE)]
    files = (format_3(model, sizes, phases) for model in range(ENTRIES // TESTS_IN_A_FILE))
    return {path: text for file in files for path, text in file.items()}


def two_commits(phases, every):
    yield everything(lambda number: 100, phases)
    yield everything(lambda number: 100 + (number % every == 0) * (10 + number), phases)


def long_history(format, tests_in_the_file):
    """Each commit changes the test that is asked for, and one other in its file."""
    phases = ["load", "serve"]
    yield everything(lambda number: 100, phases)
    sizes = [100] * tests_in_the_file
    for commit in range(COMMITS):
        sizes[0] += 3
        sizes[1 + commit % (len(sizes) - 1)] += 5
        yield format("x", sizes, phases)


def build(folder, commits):
    subprocess.run(["git", "init", "-q", "--initial-branch=main", folder], check=True)
    with subprocess.Popen(
        ["git", "fast-import", "--quiet"], cwd=folder, stdin=subprocess.PIPE
    ) as git:
        for number, files in enumerate(commits):
            when = 1_700_000_000 + 3600 * number
            head = f"commit refs/heads/main\ncommitter b <b@example.invalid> {when} +0000\n"
            changes = (f"M 644 inline {path}\ndata {len(t)}\n{t}\n" for path, t in files.items())
            git.stdin.write(f"{head}data 6\nRecord\n{''.join(changes)}".encode())
    subprocess.run(["git", "reset", "-q", "--hard"], cwd=folder, check=True)


def cost_of(command, folder):
    """The least seconds and CPU seconds of three runs, and the output."""
    runs = []
    for _ in range(3):
        cpu, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        output = subprocess.check_output(command, cwd=folder, text=True)
        seconds = time.perf_counter() - start
        runs.append((seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu))
    return *map(min, zip(*runs, strict=True)), output


DIFF = ["diff", "HEAD^"], ["diff", "HEAD^"], 2
LOG = ["log", "test_case_0[model-x-"], ["log", "-p", "--", "baselines/model-x"], 5
CASES = {
    "diff, 1% of the entries grew, two phases each": (
        two_commits(["a", "b"], 100),
        *DIFF,
        "100 grew",
    ),
    "diff, all grew": (two_commits([], 1), *DIFF, "10,000 grew"),
    "diff, all grew, two phases each": (two_commits(["a", "b"], 1), *DIFF, "10,000 grew"),
    "log, in a file of 200 tests": (long_history(format_3, TESTS_IN_A_FILE), *LOG, "to 3.03 GiB"),
    "log, in a file of 20 tests in format 2": (long_history(format_2, 20), *LOG, "to 3.03 GiB"),
}


def main() -> int:
    all_met = True
    for name, (commits, ours, gits, most_seconds, expected) in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            build(folder := Path(temporary), commits)
            seconds, cpu, output = cost_of([sys.executable, "-m", "pytest_gpumem", *ours], folder)
            _, gits_cpu, _ = cost_of(["git", *gits], folder)
        met = seconds <= most_seconds and expected in output
        all_met &= met
        print(
            f"{name}: {seconds:.2f} s and {cpu:.2f} s of CPU, {cpu / gits_cpu:.1f} times git's; "
            f"the limit of {most_seconds} s is {'met' if met else 'missed'}",
            flush=True,
        )
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
