"""Time and host memory to load a full-size model and generate with it, on simulated GPUs.

    python benchmarks/large_models.py [MODEL ...]

Each model runs as a marked test in a fresh pytest, whose only flag is --gpumem-simulate. The
figures cover that whole process, imports included. The exit status is 1 if a limit is missed.

It loads in nf4, and generates 16 tokens after a prompt of 512. On two shared cores Llama-2-7b
misses its limit of 20 s in the slower runs.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem.data.sizes import GiB, format_size

PROMPT_TOKENS, NEW_TOKENS = 512, 16

TEST = """
import pytest
import torch

from pytest_gpumem import models


@pytest.mark.gpumem(gpus={cards})
def test_generate(gpumem):
    with gpumem.phase("load") as load:
        llm = models.load({model!r}, "nf4", device_map="auto")
    prompt = torch.ones(1, {prompt}, dtype=torch.long, device=llm.device)
    tokens = llm.generate(prompt, max_new_tokens={new}, do_sample=False)

    assert tokens.shape == (1, {prompt} + {new})
    assert len({{weight.device for weight in llm.parameters()}}) == {cards}
    held = sum(device.residual for device in load.devices.values())
    assert held == pytest.approx(models.weight_bytes({model!r}, "nf4"), rel=0.01)
"""


class Case(NamedTuple):
    cards: int
    max_seconds: int
    max_ram: int


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    ram: int


CASES = {"llama-2-7b": Case(1, 20, 2 * GiB), "llama-3-70b": Case(4, 60, 3 * GiB)}


def cost_of(arguments: list[str], test: str = "") -> tuple[Cost, str]:
    """Of `python -m ARGUMENTS` beside `test`, with its output. The RAM is its largest process's."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        Path(folder, "test_large_model.py").write_text(test)
        command = [sys.executable, "-m", *arguments]
        started = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if status or (test and "1 passed" not in output):
        sys.exit(f"{output}\nThat did not pass, so there is nothing to report.")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024), output


def measure(model: str, cards: int) -> Cost:
    test = TEST.format(model=model, cards=cards, prompt=PROMPT_TOKENS, new=NEW_TOKENS)
    return cost_of(["pytest", f"--gpumem-simulate=a100-40gb:{cards}"], test)[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=" or ".join(CASES))
    chosen = parser.parse_args().models or list(CASES)
    if unknown := [model for model in chosen if model not in CASES]:
        parser.error(f"unknown model {unknown[0]!r}; give {' or '.join(CASES)}")

    print(f"nf4, {PROMPT_TOKENS} tokens in and {NEW_TOKENS} out, on {os.cpu_count()} cores\n")
    print("| Model | Simulated cards | Time | CPU time | Peak RAM | Limits | Met |")
    print("|---|---|---|---|---|---|---|")
    all_met = True
    for model in chosen:
        case = CASES[model]
        cost = measure(model, case.cards)
        met = cost.seconds <= case.max_seconds and cost.ram <= case.max_ram
        all_met &= met
        print(
            f"| {model} | {case.cards} | {cost.seconds:.1f} s | {cost.cpu_seconds:.1f} s "
            f"| {format_size(cost.ram)} | {case.max_seconds} s, {format_size(case.max_ram)} "
            f"| {'yes' if met else 'no'} |",
            flush=True,
        )
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
