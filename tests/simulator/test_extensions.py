"""Native code beyond torch's operators runs and is marked, or is refused by name."""

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile

import pytest
import torch

from pytest_gpumem.simulator import native
from pytest_gpumem.simulator.toolkit import find_toolkit
from pytest_gpumem.simulator.values import events

pytestmark = pytest.mark.fresh_process

REFUSED = "is not supported on pytest-gpumem's simulated GPU"


def exports(library, prefix):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return set(re.findall(rf" [TW] ({prefix}\w+)", listing))


@contextlib.contextmanager
def captured_stderr():
    with tempfile.TemporaryFile() as file:
        before = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield lambda: os.pread(file.fileno(), 4096, 0).decode()
        finally:
            os.dup2(before, 2)


def test_no_runtime_call_reaches_the_real_library():
    real = exports(find_toolkit().runtime, "_*cuda")
    assert len(real) > 300
    assert real <= exports(native.library()._name, "_*cuda")


@pytest.mark.parametrize("call", ["cudaMallocArray", "cudaDeviceReset", "cuCtxCreate_v2"])
def test_a_call_with_no_model_is_refused_by_name(call):
    library = ctypes.CDLL("libcudart.so")
    library.cudaGetErrorString.restype = ctypes.c_char_p
    with captured_stderr() as stderr:
        statuses = [getattr(library, call)() for _ in range(2)]
        assert stderr().count(f"{call} {REFUSED}") == 1
    assert statuses == [801, 801]
    assert f"{call} {REFUSED}" in library.cudaGetErrorString(801).decode()


EXTENSION = """
#include <stddef.h>
int cudaMalloc(void **, size_t), cuMemAlloc_v2(void **, size_t);
int take(size_t size) { void *p; return cudaMalloc(&p, size) | cuMemAlloc_v2(&p, size); }
"""


def test_an_extension_compiled_at_run_time_links_to_the_runtime_and_the_driver():
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/extension.so"
        options = ["-shared", "-fPIC", "-Wl,--no-undefined", "-lcudart", "-lcuda", "-o", library]
        subprocess.run(["cc", "-x", "c", "-", *options], input=EXTENSION, text=True, check=True)
        free, _ = torch.cuda.mem_get_info()
        assert ctypes.CDLL(library).take(ctypes.c_size_t(8 << 20)) == 0
        assert free - torch.cuda.mem_get_info()[0] == 16 << 20

        # It asks for the real libraries' names, so a cached build also runs on a real GPU.
        dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
    needed = set(re.findall(r"\[(lib(?:cuda|gpumem).*)\]", dynamic))
    assert needed == {"libcuda.so.1", f"libcudart.so.{find_toolkit().major}"}


@pytest.mark.fresh_process(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_sharing_an_expandable_segment_with_another_process_is_refused():
    with pytest.raises(RuntimeError, match=f"cuMemExportToShareableHandle {REFUSED}"):
        torch.multiprocessing.reductions.reduce_tensor(torch.ones(4, device="cuda"))
    assert torch.ones(4, device="cuda").sum().item() == 4


def test_no_nccl_call_that_needs_a_gpu_reaches_the_real_library():
    real = exports(find_toolkit().nccl, "nccl(?!Param)")
    assert len(real) > 30
    assert real <= exports(native.library()._name, "nccl")


def test_gpu_direct_storage_is_refused():
    with pytest.raises(RuntimeError, match="cuFileBufRegister failed"):
        torch.cuda.gds.gds_register_buffer(torch.ones(1024, device="cuda").untyped_storage())


def test_a_private_copy_of_the_runtime_fails_cleanly():
    from cuda.bindings import driver, runtime

    assert driver.cuInit(0) == (driver.CUresult.CUDA_SUCCESS,)
    assert driver.cuDeviceGetCount()[1] == 3
    assert runtime.cudaMalloc(1)[0] != runtime.cudaError_t.cudaSuccess


def test_an_operator_compiled_on_first_use_prints_no_refusal():
    with tempfile.TemporaryDirectory() as cache, captured_stderr() as stderr:
        os.environ["PYTORCH_KERNEL_CACHE_PATH"] = cache
        assert torch.zeros(2, device="cuda").erfinv().tolist() == [0, 0]
        assert stderr() == ""


@pytest.mark.parametrize(("size", "skipped"), [(1024, False), (1025, True)])
def test_a_direct_fill_over_the_copy_limit_is_skipped_and_marked(size, skipped):
    target = torch.empty(2048, dtype=torch.uint8, device="cuda").data_ptr()
    native.library().gpumem_set_copy_limit(1024)
    start = events.checkpoint()
    assert native.library().cudaMemset(ctypes.c_void_p(target), 7, ctypes.c_size_t(size)) == 0
    assert ctypes.string_at(target, 1) == (b"\0" if skipped else b"\7")
    assert events.since(start).values_skipped == skipped


def test_the_clock_counts_kernels():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    x = torch.ones(4, device="cuda")
    start.record()
    x.neg().neg()
    end.record()
    assert start.elapsed_time(end) == pytest.approx(2, abs=0.01)
