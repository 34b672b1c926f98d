"""Each fidelity workload, measured by the plugin."""

from __future__ import annotations

import pytest
import torch

from pytest_gpumem import GpuMem
from pytest_gpumem.hardware.cases import programs
from pytest_gpumem.hardware.cases.observer import Observer
from pytest_gpumem.hardware.workloads import WORKLOADS, Workload


@pytest.mark.gpumem(baseline=False)
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.id)
def test_workload(gpumem: GpuMem, observer: Observer, workload: Workload) -> None:
    if torch.cuda.get_device_capability(0) < workload.capability:
        observer.skip("needs compute capability {}.{}".format(*workload.capability))
    try:
        program = programs.prepare(workload)
        with gpumem.phase("workload"):
            program()
            torch.cuda.synchronize()
    except torch.cuda.OutOfMemoryError:
        observer.skip("does not fit in this card's free memory")
