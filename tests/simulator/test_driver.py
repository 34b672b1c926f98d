"""The driver's view: contexts, NVML, visible devices, direct calls and other processes."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import pynvml
import pytest
import torch

from pytest_gpumem import simulator
from pytest_gpumem.data.sizes import GiB, MiB
from pytest_gpumem.simulator.toolkit import find_toolkit
from pytest_gpumem.simulator.values import events

pytestmark = pytest.mark.fresh_process

OUT_OF_MEMORY, INVALID_VALUE, NOT_INITIALISED = 2, 1, 3
HOLDER = """if True:
    import ctypes, sys
    size = ctypes.c_size_t(int(sys.argv[1]))
    print(ctypes.CDLL("libcudart.so").cudaMalloc(ctypes.byref(ctypes.c_void_p()), size), flush=True)
    sys.stdin.read()
"""


def handle(card=0):
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(card)


def processes(card=0):
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle(card))
    return {process.pid: process.usedGpuMemory for process in listed}


def contexts():
    return [torch._C._cuda_hasPrimaryContext(device) for device in range(3)]


def context_bytes():
    return simulator.active().card.context_bytes


def malloc(size, library="libcudart.so"):
    pointer = ctypes.c_void_p()
    return ctypes.CDLL(library).cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)), pointer


@contextlib.contextmanager
def child_holding(size, **environ):
    command = [sys.executable, "-c", HOLDER, str(size)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environ, **pipes) as child:
        child.status = int(child.stdout.readline())
        yield child


def in_fork(function):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function()))
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return result


def test_asking_about_devices_creates_no_context():
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == 3
    assert torch.cuda.get_device_name(2) == "NVIDIA A100-SXM4-40GB"
    torch.cuda.memory_stats(1)
    torch.cuda.empty_cache()
    assert contexts() == [False, False, False]
    assert [processes(card) for card in range(3)] == [{}, {}, {}]


@pytest.mark.parametrize("call", ["set_device", "synchronize", "mem_get_info", "Stream"])
def test_using_a_device_creates_its_context_alone(call):
    getattr(torch.cuda, call)(1)
    assert contexts() == [False, True, False]
    assert [processes(card) for card in range(3)] == [{}, {os.getpid(): context_bytes()}, {}]


def test_a_launcher_can_pin_itself_to_the_cpus_nearest_its_card():
    def cpus(words):
        return {
            64 * i + bit for i, word in enumerate(words) for bit in range(64) if word >> bit & 1
        }

    device = handle()
    for allowed in (os.sched_getaffinity(0), {max(os.sched_getaffinity(0))}):
        os.sched_setaffinity(0, allowed)
        assert cpus(pynvml.nvmlDeviceGetCpuAffinity(device, 32)) == allowed
        assert cpus(pynvml.nvmlDeviceGetCpuAffinityWithinScope(device, 32, 0)) == allowed
        pynvml.nvmlDeviceSetCpuAffinity(device)
        pynvml.nvmlDeviceClearCpuAffinity(device)
        assert os.sched_getaffinity(0) == allowed
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        pynvml.nvmlDeviceGetCpuAffinity(device, 0)


def test_nvml_and_cuda_agree():
    card = simulator.active().card
    kept = torch.empty(GiB, dtype=torch.uint8, device="cuda:2")
    properties = torch.cuda.get_device_properties(2)
    handle()
    found = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
    assert pynvml.nvmlDeviceGetIndex(found) == 2
    assert pynvml.nvmlDeviceGetName(found) == properties.name
    assert pynvml.nvmlDeviceGetPciInfo(found).bus == properties.pci_bus_id

    used = kept.nbytes + card.context_bytes
    old = pynvml.nvmlDeviceGetMemoryInfo(found)
    new = pynvml.nvmlDeviceGetMemoryInfo(found, version=pynvml.nvmlMemory_v2)
    assert torch.cuda.mem_get_info(2) == (card.memory - used, properties.total_memory)
    assert (old.total, old.free, old.used) == (40 * GiB, card.memory - used, used + new.reserved)
    assert (new.total, new.free, new.used) == (40 * GiB, card.memory - used, used)
    assert processes(2) == {os.getpid(): used}


def test_nvml_reports_its_errors():
    device = handle()
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        pynvml.nvmlDeviceGetHandleByIndex(3)
    with pytest.raises(pynvml.NVMLError_NotFound):
        pynvml.nvmlDeviceGetHandleByUUID("GPU-0")
    with pytest.raises(pynvml.NVMLError_NotSupported):
        pynvml.nvmlDeviceGetPowerUsage(device)
    with pytest.raises(pynvml.NVMLError_Uninitialized):
        [pynvml.nvmlShutdown() for _ in range(10)]  # some releases of torch start it too
    with pytest.raises(pynvml.NVMLError_Uninitialized):
        pynvml.nvmlDeviceGetName(device)


@pytest.mark.parametrize(
    ("visible", "cards"),
    [
        ("2,0", [2, 0]),
        ("1, 2", [1, 2]),
        ("1,7,0", [1]),
        ("0,-1,1", [0]),
        ("1,1", []),
        ("", []),
        ("none", []),
        ("{uuids[2]},{uuids[1]}", [2, 1]),
        ("{uuids[1]:.6}", [1]),
        ("GPU-", []),
    ],
)
def test_visible_devices_are_read_when_cuda_starts(visible, cards):
    uuids = [pynvml.nvmlDeviceGetUUID(handle(card)) for card in range(3)]
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.format(uuids=uuids)
    assert torch.cuda.is_available() == bool(cards)
    assert torch._C._cuda_getDeviceCount() == torch.cuda.device_count() == len(cards)
    for device, card in enumerate(cards):
        assert f"GPU-{torch.cuda.get_device_properties(device).uuid}" == uuids[card]
        torch.cuda.synchronize(device)
    assert [card for card in range(3) if processes(card)] == sorted(cards)
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
    assert torch._C._cuda_getDeviceCount() == len(cards)


@pytest.mark.parametrize("library", ["libcudart.so", "{runtime.name}", "{runtime}"])
def test_a_direct_allocation_is_seen_by_nvml_and_not_by_torch(library):
    library = library.format(runtime=find_toolkit().runtime)
    status, pointer = malloc(63 * MiB, library)
    assert (status, processes()) == (0, {os.getpid(): context_bytes() + 64 * MiB})
    assert torch.cuda.memory_reserved() == 0
    assert [ctypes.CDLL(library).cudaFree(pointer) for _ in range(2)] == [0, INVALID_VALUE]
    assert processes() == {os.getpid(): context_bytes()}


def test_small_direct_allocations_share_a_page():
    for _ in range(4):
        malloc(MiB // 2)
    assert processes() == {os.getpid(): context_bytes() + 2 * MiB}
    malloc(1)
    assert processes() == {os.getpid(): context_bytes() + 4 * MiB}


def test_bad_direct_calls_fail_without_crashing():
    runtime = ctypes.CDLL("libcudart.so")
    assert malloc(2**64 - 1)[0] == malloc(2**62)[0] == OUT_OF_MEMORY
    _, pointer = malloc(4096)
    assert runtime.cudaMemset(pointer, 0, ctypes.c_size_t(4096)) == 0
    assert runtime.cudaMemset(pointer, 0, ctypes.c_size_t(4097)) == INVALID_VALUE
    assert runtime.cudaMemcpy(None, pointer, ctypes.c_size_t(8), 2) == INVALID_VALUE
    assert [runtime.cudaGetLastError() for _ in range(2)] == [INVALID_VALUE, 0]


def test_a_user_object_lives_as_long_as_the_graphs_that_refer_to_it():
    runtime, destroyed, move = ctypes.CDLL("libcudart.so"), [], 1
    destroy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroyed.append)
    stream = ctypes.c_void_p(torch.cuda.Stream().cuda_stream)
    graph, executable, owned = (ctypes.c_void_p() for _ in range(3))
    statuses = [
        runtime.cudaStreamBeginCapture(stream, 0),
        runtime.cudaStreamEndCapture(stream, ctypes.byref(graph)),
        runtime.cudaUserObjectCreate(ctypes.byref(owned), ctypes.c_void_p(7), destroy, 1, 1),
        runtime.cudaGraphRetainUserObject(graph, owned, 1, move),
        runtime.cudaGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_uint64()),
        runtime.cudaGraphDestroy(graph),
    ]
    assert (statuses, destroyed) == ([0] * 6, [])
    assert (runtime.cudaGraphExecDestroy(executable), destroyed) == (0, [7])
    assert runtime.cudaUserObjectRelease(None, 1) == INVALID_VALUE


def test_threads_keep_the_books_straight():
    def churn():
        runtime = ctypes.CDLL("libcudart.so")
        for size in range(1, 4 * MiB, 9973):
            runtime.cudaFree(malloc(size)[1])

    threads = [threading.Thread(target=churn) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert processes() == {os.getpid(): context_bytes()}


@pytest.mark.parametrize("killed", [False, True])
def test_a_child_shares_the_card_until_it_ends(killed):
    with child_holding(30 * GiB) as child:
        assert processes() == {child.pid: 30 * GiB + context_bytes()}
        with pytest.raises(torch.OutOfMemoryError, match=f"Process {child.pid} has 30.41 GiB"):
            torch.empty(10 * GiB, dtype=torch.uint8, device="cuda")
        child.send_signal(signal.SIGKILL) if killed else child.stdin.close()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # dead, though not yet reaped
        assert processes() == {os.getpid(): context_bytes()}
        torch.empty(10 * GiB, dtype=torch.uint8, device="cuda")


def test_a_child_is_charged_on_the_card_that_it_sees():
    with child_holding(GiB, CUDA_VISIBLE_DEVICES="2") as child:
        assert [list(processes(card)) for card in range(3)] == [[], [], [child.pid]]


def test_a_context_needs_room_too():
    malloc(torch.cuda.mem_get_info()[0] - context_bytes() + 2 * MiB)
    with child_holding(0) as child:
        assert child.status == OUT_OF_MEMORY


def test_racing_processes_never_oversubscribe_a_card():
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(4), context.SimpleQueue()

    def fill():
        malloc(0)
        barrier.wait()
        results.put(sum(malloc(64 * MiB)[0] == 0 for _ in range(700)))
        barrier.wait()

    racers = [context.Process(target=fill) for _ in range(4)]
    for racer in racers:
        racer.start()
    room = simulator.active().card.memory - 4 * context_bytes()
    assert sum(results.get() for _ in range(4)) == room // (64 * MiB)
    for racer in racers:
        racer.join()  # or the next test would find the card still full


def test_a_fork_before_cuda_starts_has_its_own_account():
    def allocate():
        malloc(GiB)
        return processes() == {os.getpid(): GiB + context_bytes()}

    assert in_fork(allocate)
    assert processes() == {}


def test_a_fork_after_cuda_starts_cannot_use_it_or_free_the_parents_memory():
    _, pointer = malloc(GiB)
    runtime = ctypes.CDLL("libcudart.so")
    held = {os.getpid(): GiB + context_bytes()}
    seen = in_fork(lambda: (malloc(1)[0], runtime.cudaFree(pointer), processes()))
    assert seen == (NOT_INITIALISED, NOT_INITIALISED, held)
    assert processes() == held


def test_the_container_case_hides_the_pid_and_not_the_memory():
    malloc(GiB)
    with simulator.hide_from_nvml():
        assert os.getpid() not in processes()
        assert list(processes().values()) == [GiB + context_bytes()]
    assert os.getpid() in processes()


def test_an_injected_error_sticks_and_spares_the_statistics():
    kept = torch.ones(MiB, device="cuda")
    simulator.inject_error()
    for call in (torch.cuda.synchronize, torch.cuda.mem_get_info, kept.neg, kept.cpu) * 2:
        with pytest.raises(RuntimeError, match="an illegal memory access was encountered"):
            call()
    assert torch.cuda.max_memory_allocated(0) >= kept.nbytes
    assert os.getpid() in processes()
    with child_holding(MiB) as child:
        assert child.status == 0


def test_a_kernel_from_a_library_launches_and_is_marked():
    torch.ones(1, device="cuda")
    driver, library, kernel, function = (
        ctypes.CDLL("libcuda.so.1"),
        *[ctypes.c_void_p() for _ in range(3)],
    )
    start = events.checkpoint()
    assert driver.cuLibraryLoadData(ctypes.byref(library), b"image", *[None, None, 0] * 2) == 0
    assert driver.cuLibraryGetKernel(ctypes.byref(kernel), library, b"name") == 0
    assert driver.cuKernelGetFunction(ctypes.byref(function), kernel) == 0
    assert driver.cuLaunchKernel(function, *[1] * 6, 0, None, None, None) == 0
    assert driver.cuLibraryUnload(library) == 0
    assert events.STRAY_KERNEL in events.since(start).notes
