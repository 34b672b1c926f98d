"""The peak of a Llama-3-8B training step: ours, and that of FakeTensorMode with MemTracker.

    python benchmarks/fake_tensors.py [--rounds N]

Each is a whole process, imports included, that builds the model in bf16 and takes two steps of
AdamW on 2,048 tokens. Ours is pytest on a simulated H200. torch's tools run with no GPU and no
simulator, so their tensors are fake CPU ones, and take the CPU's operators.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from whole_process import compare

from pytest_gpumem.data.sizes import format_size

JOB = """
import torch
from transformers import AutoModelForCausalLM
from pytest_gpumem import models

def build(device):
    with torch.device(device):
        config = models.load_config("llama-3-8b")
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.ones(1, 2048, dtype=torch.long)
    return model, torch.optim.AdamW(model.parameters(), foreach=True), tokens

def step(model, optimizer, tokens):
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

def test_steps():
    job = build("cuda")
    step(*job)
    step(*job)
"""
TRACKED = """
from test_job import build, step
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

with FakeTensorMode():
    job, tracker = build("cpu"), MemTracker()
    tracker.track_external(*job)
    with tracker:
        step(*job)
        tracker.reset_mod_stats()
        step(*job)
print(max(each["Total"] for each in tracker.get_tracker_snapshot("peak").values()))
"""
MEASURED = ["-p", "gpumem", "--gpumem-all", "--gpumem-simulate=h200", "--gpumem-json=ours.json"]
VARIANTS = {
    "pytest-gpumem": ["-m", "pytest", *MEASURED, "test_job.py"],
    "MemTracker": ["-c", TRACKED],
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_job.py").write_text(JOB)
        costs = compare(VARIANTS, Path(folder), rounds)
        [result] = json.loads(Path(folder, "ours.json").read_text())["tests"]
    ours, theirs = costs.values()
    peaks = result["peak"], int(theirs.output.split()[-1])
    print("| Tool | Time | CPU time | RAM | Peak |\n|---|--:|--:|--:|--:|")
    for (name, cost), peak in zip(costs.items(), peaks, strict=True):
        sizes = f"{format_size(int(cost.ram))} | {format_size(peak)}"
        print(f"| {name} | {cost.seconds:.1f} s | {cost.cpu_seconds:.1f} s | {sizes} |")
    print(
        f"\nMemTracker takes {theirs.seconds / ours.seconds:.1f} times as long, and "
        f"{theirs.cpu_seconds / ours.cpu_seconds:.1f} times the CPU time."
    )


if __name__ == "__main__":
    main()
