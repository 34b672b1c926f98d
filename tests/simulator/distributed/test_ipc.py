"""CUDA tensors that one process sends to another."""

import ctypes
import os
import threading
from pathlib import Path

import pynvml
import pytest
import torch
import torch.multiprocessing
from ranks import in_processes, read
from torch.multiprocessing.reductions import reduce_tensor

from pytest_gpumem import simulator
from pytest_gpumem.data.sizes import GiB, MiB

pytestmark = pytest.mark.fresh_process


class Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 64),)


def between(owner, borrower):
    """Run both, each with its end of a pipe."""
    ends = torch.multiprocessing.Pipe()

    def run(index):
        try:
            return (owner, borrower)[index](ends[index])
        except BaseException:
            ends[index].send(None)  # or the other would wait for ever
            raise

    return in_processes(2, run)


def test_both_processes_see_each_others_writes():
    def owner(pipe):
        small, large = torch.arange(4.0, device="cuda"), torch.full((MiB,), 3.0, device="cuda")
        pipe.send((small[1:], large))
        pipe.recv()
        seen = read(small)
        large.fill_(5)
        pipe.send("written")
        pipe.recv()
        return seen

    def borrower(pipe):
        small, large = pipe.recv()
        seen = read(large[-1:])
        small.mul_(2)
        pipe.send("written")
        pipe.recv()
        seen += read(large[-1:])
        pipe.send("read")
        return seen

    assert between(owner, borrower) == [[0, 2, 4, 6], [3, 5]]


def test_shared_memory_is_charged_once_takes_no_ram_and_is_kept_while_borrowed():
    def owner(pipe):
        pipe.send(torch.empty(8 * GiB, dtype=torch.uint8, device="cuda"))
        levels = []
        for _ in range(2):
            pipe.recv()
            torch.cuda.ipc_collect()
            levels.append(torch.cuda.memory_allocated())
            pipe.send("looked")
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        assert resident < GiB
        return levels

    def borrower(pipe):
        tensor = pipe.recv()
        pynvml.nvmlInit()
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        context = simulator.active().card.context_bytes
        held = {p.pid == os.getpid(): p.usedGpuMemory - context for p in listed}
        assert (held, torch.cuda.memory_reserved()) == ({True: 0, False: tensor.nbytes}, 0)
        pipe.send("holding")
        pipe.recv()
        del tensor
        pipe.send("dropped")
        pipe.recv()

    assert between(owner, borrower)[0] == [8 * GiB, 0]


def test_what_one_process_skips_is_unknown_in_the_other():
    def skipped():
        return torch.ones(GiB // 4, device="cuda")[:2].clone()

    def owner(pipe):
        tensors = skipped(), torch.ones(2, device="cuda")
        pipe.send(tensors)
        pipe.recv()
        seen = list(map(read, tensors))
        pipe.send("read")
        return seen

    def borrower(pipe):
        unknown, known = pipe.recv()
        seen = [read(unknown), read(known)]
        unknown.fill_(7)
        torch.cuda.synchronize()
        known.add_(skipped())
        pipe.send("written")
        pipe.recv()
        return seen

    assert between(owner, borrower) == [[[7, 7], None], [None, [1, 1]]]


def test_no_write_is_lost_while_another_thread_exports():
    for _ in range(8):
        tensor = torch.empty(16 * MiB, dtype=torch.uint8, device="cuda")
        ctypes.memset(tensor.data_ptr(), 1, tensor.nbytes)
        counter = ctypes.c_uint64.from_address(tensor.data_ptr())
        counter.value = writes = 0
        exporter = threading.Thread(target=export_directly, args=(tensor,))
        exporter.start()
        while exporter.is_alive():
            counter.value += 1
            writes += 1
        assert counter.value == writes
        del tensor
        torch.cuda.empty_cache()


def export_directly(tensor):
    handle, pointer = Handle(), ctypes.c_void_p(tensor.data_ptr())
    assert ctypes.CDLL("libcudart.so").cudaIpcGetMemHandle(ctypes.byref(handle), pointer) == 0
    return handle


def test_a_handle_is_of_no_use_to_its_owner_or_after_it():
    [(rebuild, arguments)] = in_processes(1, lambda _: reduce_tensor(torch.ones(4, device="cuda")))
    with pytest.raises(RuntimeError, match="invalid resource handle"):
        rebuild(*arguments)
    runtime, opened = ctypes.CDLL("libcudart.so"), ctypes.c_void_p()
    handle = export_directly(torch.ones(4, device="cuda"))
    assert runtime.cudaIpcOpenMemHandle(ctypes.byref(opened), handle, 1) == 201
    assert runtime.cudaIpcGetMemHandle(ctypes.byref(handle), ctypes.byref(opened)) == 1
    assert runtime.cudaIpcCloseMemHandle(ctypes.byref(opened)) == 1
