"""pytest's own process uses the GPU too."""

import contextlib

import pytest
import torch
from work import Worker, alloc, spike

from pytest_gpumem import simulator

pytestmark = pytest.mark.gpumem(baseline=False, max_residual=0)


def test_cuda_is_still_untouched():
    assert not torch.cuda.is_initialized()


def test_both():
    with Worker() as worker:
        alloc(16)
        worker.call(spike, 32)


def test_data_loader(gpumem):
    """In a container, its workers are forks of a process that NVML shows under a strange id."""
    alloc(1)
    with simulator.hide_from_nvml() if simulator.active() else contextlib.nullcontext():
        for batch in torch.utils.data.DataLoader(range(2), num_workers=2):
            with gpumem.phase("step"):
                batch.cuda()
