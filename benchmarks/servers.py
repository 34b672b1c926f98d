"""What a server costs to start on the simulator, and whether its gate repeats.

    python benchmarks/servers.py start-up --before CHECKOUT
    python benchmarks/servers.py repeat vllm|sglang [--runs 10]

Run it in the engine's own environment. `start-up` starts and ends two vLLM engines in one pytest,
with empty compiler caches, under this code and under another checkout's. It gives the CPU seconds
of each, children included, and the largest difference in any figure. It fails if the cache or the
profile differs. `repeat` records the example in examples/servers,
and fails unless every later run gives the same capacity and verdict.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from pytest_gpumem.data.figures import FIGURES

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples/servers"))
TEST = """
import os, pytest
from pytest_gpumem import models
from pytest_gpumem.servers import vllm

@pytest.mark.parametrize("engine", ["first", "later"])
def test_start(gpumem, engine):
    began = sum(os.times()[:4])
    model = models.load_config("qwen3-8b", num_hidden_layers=2)
    with vllm.start(model, in_process=True, enforce_eager=True, max_model_len=4096) as llm:
        blocks = llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
        room = vllm.estimate(llm).peak
    with open("starts", "a") as file:
        print(sum(os.times()[:4]) - began, blocks, room, file=file)
"""


def start_twice(checkout: Path) -> tuple[list[float], list[int], list[list[str]]]:
    """The CPU seconds, the figures, and vLLM's blocks and profile."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_it.py").write_text(TEST)
        caches = dict.fromkeys(("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT"), name)
        environ = os.environ | caches | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        options = ["--gpumem-simulate=h100-80gb", "--gpumem-value-limit=0", "--gpumem-json=r.json"]
        command = [sys.executable, "-m", "pytest", "-q", *options]
        subprocess.run(command, cwd=folder, env=environ, check=True, capture_output=True)
        starts = [line.split() for line in (folder / "starts").read_text().splitlines()]
        tests = json.loads((folder / "r.json").read_bytes())["tests"]
    figures = [test[name] for test in tests for name in FIGURES]
    return [float(start[0]) for start in starts], figures, [start[1:] for start in starts]


def start_up(before: Path) -> bool:
    seconds, figures, sizing = zip(start_twice(before.resolve()), start_twice(ROOT), strict=True)
    for engine, then, now in zip(("first", "later"), *seconds, strict=True):
        print(f"a {engine} engine: {then:.1f} CPU s before, {now:.1f} now, {now / then:.2f} times")
    difference = max(abs(then - now) for then, now in zip(*figures, strict=True))
    print(f"the figures differ by at most {difference:,} B")
    print("blocks and profile, before and now:", *sizing)
    return sizing[0] == sizing[1]


def repeat(engine: str, runs: int) -> bool:
    import demo

    seen: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        demo.copy_example(engine, folder := Path(name))
        demo.pytest(folder, "-qk", "chat", "--gpumem-update-baselines")
        for _ in range(runs):
            status, [test] = demo.pytest(folder, "-qk", "chat", "--gpumem-complete")
            [capacity] = (each["capacities"] for each in test["fixtures"] if each["capacities"])
            tokens = capacity["kv_cache_tokens"]["number"]
            seen[f"status {status}, {test['verdict']}, {tokens:,} tokens"] += 1
    for outcome, count in seen.items():
        print(f"{count} of {runs} runs: {outcome}")
    return len(seen) == 1 and status == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("start-up").add_argument("--before", type=Path, required=True)
    repeating = commands.add_parser("repeat")
    repeating.add_argument("engine", choices=("vllm", "sglang"))
    repeating.add_argument("--runs", type=int, default=10)
    options = parser.parse_args()
    if options.command == "start-up":
        return not start_up(options.before)
    return not repeat(options.engine, options.runs)


if __name__ == "__main__":
    sys.exit(main())
