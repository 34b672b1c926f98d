"""Memory that torch still counts and that is not on the card, as while an engine sleeps."""

import gc
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support import COMPLETE, UPDATE, GiB, MiB, codes, fresh_gpu, phase

pytestmark = pytest.mark.simulated

ALLOCATOR = """
#include <cuda.h>
static struct { CUdeviceptr start; size_t size; } segments[64];
static int count;

static void back(CUdeviceptr start, size_t size) {
    CUmemAllocationProp where = {.type = CU_MEM_ALLOCATION_TYPE_PINNED};
    where.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemGenericAllocationHandle pages;
    cuMemCreate(&pages, size, &where, 0);
    cuMemMap(start, size, 0, pages, 0);
    cuMemRelease(pages);
}
void *allocate(size_t size, int device, void *stream) {
    cuMemAddressReserve(&segments[count].start, segments[count].size = size, 0, 0, 0);
    back(segments[count].start, size);
    return (void *)segments[count++].start;
}
void release(void *start, size_t size, int device, void *stream) {
    cuMemUnmap((CUdeviceptr)start, size);
    cuMemAddressFree((CUdeviceptr)start, size);
    count--;
}
void unmap_all(void) {
    for (int i = 0; i < count; i++) cuMemUnmap(segments[i].start, segments[i].size);
}
void map_all(void) { for (int i = 0; i < count; i++) back(segments[i].start, segments[i].size); }
"""
ENGINE = """
    import contextlib, ctypes

    @pytest.mark.gpumem({marker})
    def test_it(gpumem):
        torch.ones(1, device="cuda")
        library = ctypes.CDLL({library!r})
        allocator = torch.cuda.memory.CUDAPluggableAllocator({library!r}, "allocate", "release")
        pool = torch.cuda.MemPool(allocator.allocator())
        with torch.cuda.use_mem_pool(pool):
            weights = alloc({sleeps})
        others = alloc({stays})
        with {sleeping}:
            library.unmap_all()
        with {training}:
            alloc({trains})
        torch.cuda.empty_cache()
        library.map_all()
        del weights, pool
        torch.cuda.empty_cache()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allocator")
    (folder / "sleep.c").write_text(ALLOCATOR)
    headers = next(Path(torch.__file__).parents[1].glob("nvidia/*/include/cuda.h")).parent
    command = [shutil.which("cc"), "-shared", "-fPIC", f"-I{headers}", "sleep.c", "-lcuda"]
    subprocess.run([*command, "-o", "sleep.so"], cwd=folder, check=True)
    return str(folder / "sleep.so")


@pytest.fixture
def write(suite, library):
    def write(sleeps=16384, stays=0, trains=0, marker="", has_phases=True):
        sleeping, training = (
            f"gpumem.phase({name!r})" if has_phases else "contextlib.nullcontext()"
            for name in ("sleep", "train")
        )
        suite.write(ENGINE.format(**{**locals(), "library": library}))

    return write


@pytest.mark.parametrize(("limit", "passes"), [(28 * GiB, True), (28 * GiB - 1, False)])
def test_unmapped_blocks_leave_the_total_and_the_room(suite, write, limit, passes):
    gc.collect()
    held = torch.cuda.memory_allocated()
    write(16383, trains=28 * 1024, marker=f"max_total={limit + held}")
    run = suite.run()
    test = run.tests["test_it"]
    assert (run.ret == 0) == passes
    assert test["total"] - held == phase(test, "train")["total"] - held == 28 * GiB
    assert 10 * GiB < test["cards"]["0"]["room"] + held < 12 * GiB


def test_a_total_above_the_card_is_not_measured(suite, write):
    write(trains=28 * 1024, has_phases=False)
    test = suite.run().tests["test_it"]
    assert (test["total"], test["peak"]) == (None, 44 * GiB)


@pytest.mark.parametrize(
    ("sleeps", "stays", "fails"),
    [(8192, 8192, True), (16384 - 256, 256, True), (16384 - 32, 32, False), (8192, 0, False)],
)
def test_a_phase_that_gives_back_less_fails_if_more_stays(suite, write, sleeps, stays, fails):
    write()
    suite.run(UPDATE)
    assert suite.line("test_it", "sleep")["gave_back"] == pytest.approx(16 * GiB, abs=4 * MiB)
    assert suite.run(COMPLETE).ret == 0
    write(sleeps, stays)
    assert codes(suite.run()) == ({"test_it": ["gives_back_less"]} if fails else {})


@pytest.mark.parametrize(("old", "new"), [("[:2]", "[:1]"), ("torch.cuda.empty_cache()", "")])
def test_a_phase_that_stops_freeing_tensors_or_emptying_the_cache_fails_too(suite, old, new):
    source = """
        def test_it(gpumem):
            weights = [alloc(512), alloc(512)]
            with gpumem.phase("offload"):
                del weights[:2]
                torch.cuda.empty_cache()
    """
    suite.write(source)
    suite.run(UPDATE)
    suite.write(source.replace(old, new))
    assert codes(suite.run()) == {"test_it": ["gives_back_less"]}


def test_an_allocator_that_calls_python_does_not_deadlock(suite, library):
    """Up to 2.14, torch reads its counters without letting go of the GIL."""
    suite.write(f"""
        import ctypes, time

        @ctypes.CFUNCTYPE(None)
        def release_slowly():
            time.sleep(0.3)  # the plugin's thread gets its turn, while torch holds its lock
            KEPT.append("released")

        @pytest.mark.gpumem
        def test_it():
            alloc(1)
            functions = ctypes.CDLL({library!r}).allocate, release_slowly
            addresses = (ctypes.cast(each, ctypes.c_void_p).value for each in functions)
            pool = torch.cuda.MemPool(allocator := torch._C._cuda_customAllocator(*addresses))
            with torch.cuda.use_mem_pool(pool):
                alloc(100)
            del pool
            torch.cuda.empty_cache()
            assert KEPT == ["released"]
    """)
    suite.run_fresh(*fresh_gpu()).assert_outcomes(passed=1)
