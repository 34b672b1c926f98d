"""Compare the simulator with the CPU over PyTorch's OpInfo database, in float32.

    python benchmarks/conformance.py a100-40gb
    python benchmarks/conformance.py h100-80gb --sample 40 --seed 1
    python benchmarks/conformance.py a100-40gb --results a100.jsonl --only nonzero fft.fft

Each operator runs forward and backward on up to --depth of its samples, and gets a verdict:

    right    outputs and gradients match the CPU's (random ones in distribution)
    marked   the simulator said that it had not computed some value
    refused  the simulator raised an error that names the call
    wrong    a value differs and nothing said so
    error    any other exception
    crash    the process died

The exit status is 1 if any verdict is wrong, error or crash.

Operators with a note on a workspace count as right: 80 on a100-40gb, and 87 on h100-80gb with
--depth 15. The test suite runs a seeded sample.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

VERDICTS = ("right", "marked", "refused", "wrong", "error", "crash")
FAULTS = VERDICTS[3:]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gpu", help="the card to simulate")
    parser.add_argument("--results", type=Path, help="keep verdicts here, and resume from them")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run these operators again")
    parser.add_argument("--retry", action="store_true", help="run those that were not right again")
    parser.add_argument("--sample", type=int, metavar="N", help="run N operators, chosen by seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--depth", type=int, default=3, help="samples for each operator")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def read_results(path: Path) -> dict[str, dict]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


def work(options: argparse.Namespace) -> None:
    from pytest_gpumem import simulator

    simulator.activate(options.gpu)
    import opinfo_cases

    operators = opinfo_cases.operators()
    names = options.only or sorted(operators)
    if unknown := set(names) - set(operators):
        sys.exit(f"OpInfo has no operator named {', '.join(sorted(unknown))}")
    if options.sample:
        names = random.Random(options.seed).sample(names, min(options.sample, len(names)))
    done = read_results(options.results)
    with options.results.open("a", buffering=1) as results:
        for name in names:
            if name not in done:
                # This line stands if the process dies before the next one.
                print(json.dumps({"name": name, "verdict": "crash", "notes": []}), file=results)
                verdict, notes = opinfo_cases.judge(operators[name], options.depth)
                print(json.dumps({"name": name, "verdict": verdict, "notes": notes}), file=results)


def supervise(options: argparse.Namespace, path: Path) -> dict[str, dict]:
    """Run workers until one ends by itself: a crash costs one operator, not the run."""
    kept = [
        row
        for name, row in read_results(path).items()
        if name not in (options.only or ()) and (row["verdict"] == "right" or not options.retry)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in kept))
    command = [sys.executable, __file__, *sys.argv[1:], "--worker", f"--results={path}"]
    while True:
        before = len(read_results(path))
        if not subprocess.run(command, check=False).returncode:
            return read_results(path)
        if len(read_results(path)) == before:
            sys.exit("The worker stopped before it reached an operator.")


def report(gpu: str, results: dict[str, dict]) -> None:
    for name, row in sorted(results.items()):
        if row["verdict"] != "right":
            print(f"{row['verdict']:8} {name}: {'; '.join(row['notes'])}")
    counts = Counter(row["verdict"] for row in results.values())
    noted = sum(row["verdict"] == "right" and bool(row["notes"]) for row in results.values())
    print(f"simulated {gpu}, {len(results)} operators:", end=" ")
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))
    print(f"{noted} of the right ones have a note on a workspace")


def main() -> int:
    options = parse_arguments()
    if options.worker:
        work(options)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        results = supervise(options, options.results or Path(folder, "results.jsonl"))
    report(options.gpu, results)
    return any(row["verdict"] in FAULTS for row in results.values())


if __name__ == "__main__":
    sys.exit(main())
