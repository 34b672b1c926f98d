"""What the simulator costs: a Llama-2-7b decode step with and without values, and start-up.

    python benchmarks/simulator_cost.py [--quant nf4]

Each figure is the median CPU time over fresh processes, which take turns so that they share
whatever else the machine is doing. The exit status is 1 if either goal is missed.

With --rounds 1 on two shared cores, a step in fp16 takes 38.9 ms with the stand-in alone and
108.0 ms with values. `import torch` takes 3.42 s against a plain 3.05, and at most 0.75 s more.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time

GPU = "a100-40gb"
PROMPT_TOKENS, STEPS = 512, 30
MAX_STEP_RATIO, MAX_START_UP_SECONDS = 3.0, 1.0


def import_torch(simulated: bool) -> float:
    started = time.process_time()
    if simulated:
        from pytest_gpumem import simulator

        simulator.activate(GPU)
    import torch  # noqa: F401

    return time.process_time() - started


def decode_step(with_values: bool, quant: str) -> float:
    from pytest_gpumem import simulator
    from pytest_gpumem.simulator import values

    if not with_values:
        values.install = lambda value_limit: None
    simulator.activate(GPU)
    import torch

    from pytest_gpumem import models

    model = models.load("llama-2-7b", quant)
    tokens = torch.ones(1, PROMPT_TOKENS, dtype=torch.long, device="cuda")
    seconds = []
    with torch.no_grad():
        cache = model(tokens).past_key_values
        for _ in range(STEPS):
            started = time.process_time()
            model(tokens[:, :1], past_key_values=cache)
            seconds.append(time.process_time() - started)
    return statistics.median(seconds)


def without_and_with(task: str, rounds: int) -> tuple[float, float]:
    def run(*flags: str) -> float:
        command = [sys.executable, __file__, *sys.argv[1:], f"--task={task}", *flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(result.stderr)
        return float(result.stdout.split()[-1])

    pairs = [(run(), run("--on")) for _ in range(rounds)]
    without, with_it = map(statistics.median, zip(*pairs, strict=True))
    return without, with_it


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quant", default="fp16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--task", choices=["import", "decode"], help=argparse.SUPPRESS)
    parser.add_argument("--on", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task == "import":
        print(import_torch(options.on))
        return 0
    if options.task == "decode":
        print(decode_step(options.on, options.quant))
        return 0

    alone, tracked = without_and_with("decode", options.rounds)  # this also fills the build cache
    print(
        f"Llama-2-7b {options.quant} decode step on a simulated {GPU}: {alone * 1000:.1f} ms with "
        f"the stand-in alone, {tracked * 1000:.1f} ms with values: {tracked / alone:.2f} times "
        f"(goal: at most {MAX_STEP_RATIO:g})"
    )
    plain, simulated = without_and_with("import", options.rounds)
    print(
        f"import torch: {plain:.2f} s plain, {simulated:.2f} s simulated: "
        f"{simulated - plain:+.2f} s (goal: under {MAX_START_UP_SECONDS:g})"
    )
    return tracked > MAX_STEP_RATIO * alone or simulated - plain >= MAX_START_UP_SECONDS


if __name__ == "__main__":
    sys.exit(main())
