"""The plugin's main paths, as a user's suite takes them."""

from __future__ import annotations

import os

import pytest
import torch

from pytest_gpumem import GpuMem
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.hardware.cases import tools
from pytest_gpumem.hardware.cases.tools import alloc


@pytest.mark.gpumem(model="trial")
def test_gated(pytestconfig: pytest.Config) -> None:
    weights = alloc(16)
    tools.multiply()
    if (pytestconfig.rootpath / "grow").exists():
        torch.empty(64 * MiB, dtype=torch.uint8, device=weights.device)


@pytest.mark.parametrize("rows", [512, 1024])
def test_estimate(gpumem: GpuMem, rows: int) -> None:
    def serve(rows: int) -> None:
        torch.ones(rows, 1024, device="cuda") @ torch.ones(1024, 1024, device="cuda")

    estimate = gpumem.profile(lambda: serve(512))
    with gpumem.phase("serve", estimate=estimate.peak):
        serve(rows)


@pytest.mark.parametrize("program", ["steady", "leaky"])
def test_leak(gpumem: GpuMem, program: str) -> None:
    layer, losses = torch.nn.Linear(256, 256, device="cuda"), []

    def step() -> None:
        loss = layer(torch.ones(64, 256, device="cuda")).square().mean()
        losses.append(loss if program == "leaky" else loss.item())

    gpumem.assert_no_leak(step)


@pytest.mark.parametrize("order", [1, 2])
def test_sweep(gpumem: GpuMem, order: int) -> None:
    gpumem.sweep(lambda n: alloc(n**order), n=[1, 2, 4, 8]).assert_growth("n", max_order=1)


@pytest.mark.gpumem
class TestOutOfMemory:
    def test_too_much(self) -> None:
        alloc(2 * torch.cuda.get_device_properties(0).total_memory / MiB)

    def test_afterwards(self) -> None:
        alloc(16)


@pytest.mark.gpumem(isolate=True)
def test_isolated() -> None:
    alloc(16)


@pytest.mark.gpumem
@pytest.mark.parametrize("turn", [1, 2])
def test_shared_card(turn: int) -> None:
    assert "PYTEST_XDIST_WORKER" in os.environ
    alloc(16)
