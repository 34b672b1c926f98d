"""Time and host memory for `pytest-gpumem fit`, and to load the largest model whole.

    python benchmarks/fit_cost.py

Each runs as a fresh process, imports included. The exit status is 1 if a limit is missed.
"""

from __future__ import annotations

import sys

from large_models import cost_of

from pytest_gpumem.data.sizes import GiB, format_size

FIT = "fit qwen3-8b --quant=bf16,int8,nf4,torchao-int4 --gpu=l4,rtx-5090,h100-80gb --tokens=8192"
LOAD = """
import pytest

from pytest_gpumem import models


@pytest.mark.gpumem(gpus=8)
def test_load(gpumem):
    with gpumem.phase("load") as load:
        llm = models.load("deepseek-v3", "fp8", device_map="auto")
    assert {weight.device.index for weight in llm.parameters()} == set(range(8))
    assert sum(device.residual for device in load.devices.values()) > 671e9
"""
CASES = {
    "fit": (["pytest_gpumem", *FIT.split()], "", 60),
    "deepseek-v3 in fp8 on eight H200s": (["pytest", "--gpumem-simulate=h200:8"], LOAD, 90),
}
MOST_RAM = 3 * GiB


def main() -> int:
    all_met = True
    for name, (arguments, test, most_seconds) in CASES.items():
        cost, output = cost_of(arguments, test)
        met = cost.seconds <= most_seconds and cost.ram <= MOST_RAM and "refused" not in output
        all_met &= met
        print(output * (not test), end="")
        print(
            f"{name}: {cost.seconds:.1f} s, {cost.cpu_seconds:.1f} s of CPU and "
            f"{format_size(cost.ram)}; the limits of {most_seconds} s and {format_size(MOST_RAM)} "
            f"are {'met' if met else 'missed'}"
        )
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
