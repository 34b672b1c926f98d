"""Child processes. Each test starts before CUDA has, so its forks can use the card."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import pytest
import torch
from torch import multiprocessing
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader, TensorDataset

from pytest_gpumem import GpuMem
from pytest_gpumem.data.sizes import KiB
from pytest_gpumem.hardware.cases import tools
from pytest_gpumem.hardware.cases.observer import Observer
from pytest_gpumem.hardware.cases.tools import alloc

pytestmark = pytest.mark.gpumem(baseline=False)

# Under -I, Python reads no PYTHONPATH. As far as the plugin can tell, this is a C program.
HOLD_64_MIB = """
import ctypes, sys
size, pointer = ctypes.c_size_t(64 << 20), ctypes.c_void_p()
print(ctypes.CDLL(sys.argv[1]).cudaMalloc(ctypes.byref(pointer), size), flush=True)
sys.stdin.read()
"""


class Child:
    """A process that runs `work`, and a pipe to it."""

    def __init__(self, work: Callable[[Connection], None], method: str = "fork") -> None:
        context: Any = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=work, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def join(self) -> None:
        self._process.join()
        assert not self._process.exitcode, f"the child ended with {self._process.exitcode}"


def spike(_: Connection) -> None:
    alloc(48)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_started_by(method: str) -> None:
    Child(spike, method).join()


def multiply_until_told(pipe: Connection) -> None:
    spike(pipe)
    pipe.send("begun")
    while not pipe.poll():
        assert tools.multiply().cpu().eq(256).all()


def test_busy(gpumem: GpuMem) -> None:
    child = Child(multiply_until_told)
    child.pipe.recv()
    with gpumem.phase("beside"):  # its first multiplication, the slowest, meets a boundary
        pass
    with contextlib.suppress(BrokenPipeError):  # it has died, and `join` says how
        child.pipe.send("stop")
    child.join()


def test_untracked(gpumem: GpuMem) -> None:
    command = [sys.executable, "-I", "-c", HOLD_64_MIB, tools.cuda_runtime_path()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout
        assert child.stdout.readline() == b"0\n", "the child's cudaMalloc failed"
        with gpumem.phase("held"):
            pass


def test_data_loader(gpumem: GpuMem) -> None:
    alloc(1)  # as in training, the workers are forks of a process that has a context
    rows = TensorDataset(torch.zeros(4, 512 * KiB))
    for (batch,) in DataLoader(rows, num_workers=2, multiprocessing_context="fork"):
        with gpumem.phase("step"):
            batch.cuda()


def read_a_shared_tensor(pipe: Connection) -> None:
    rebuild, arguments = pipe.recv()
    first = rebuild(*arguments)[0].item()
    pipe.send(first)


def test_ipc(observer: Observer) -> None:
    child, tensor = Child(read_a_shared_tensor), alloc(16)
    tensor[:1].fill_(7)
    try:
        handle = reduce_tensor(tensor)
    except RuntimeError as error:
        observer.skip(f"torch cannot share a tensor here: {str(error).splitlines()[0]}")
    child.pipe.send(handle)
    del tensor  # the child still holds it, so torch frees it late
    assert child.pipe.recv() == 7, "the child read a wrong value"
    child.join()
