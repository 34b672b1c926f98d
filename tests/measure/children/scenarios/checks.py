"""Children's use under each kind of check."""

import threading

import pytest
import torch
from work import MiB, Worker, alloc, keep, matmul, run, spike

pytestmark = pytest.mark.gpumem(baseline=False)


@pytest.fixture(scope="module")
def server():
    with Worker() as worker:
        worker.call(keep, 100)
        yield worker


@pytest.mark.parametrize("spare", [0, -1])
def test_max_peak(gpumem, spare):
    with gpumem.phase("child", max_peak=48 * MiB + spare):
        run(spike)


@pytest.mark.parametrize("spare", [0, -1])
@pytest.mark.parametrize("lives", [False, True])
def test_estimate(gpumem, server, lives, spare):
    with gpumem.phase("child", estimate=3 * MiB + spare):
        server.call(matmul) if lives else run(matmul)


def test_profile(gpumem, server):
    estimate = gpumem.profile(lambda: server.call(matmul))
    assert (estimate.peak, estimate.retained) == (3 * MiB, 0)


@pytest.mark.gpumem(max_residual=0)
@pytest.mark.parametrize("turn", [1, 2])
def test_workspace(server, turn):
    server.call(matmul)


def drop_cycle():
    box = [alloc(8)]
    box.append(box)


@pytest.mark.gpumem(max_residual=0)
def test_cycle(server):
    server.call(drop_cycle)


def reset_peaks():
    alloc(48)
    torch.cuda.reset_peak_memory_stats()
    alloc(2)


def own_peak():
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def test_resets_its_peaks(gpumem, server):
    with gpumem.phase("reset"):
        server.call(reset_peaks)
    assert server.call(own_peak) == 2 * MiB


def scratch():
    alloc(2)


@pytest.mark.parametrize("leaks", [False, True])
def test_leak_check(gpumem, server, leaks):
    gpumem.assert_no_leak(lambda: server.call(keep, 2) if leaks else server.call(scratch))


def free_after_answering():
    held = [alloc(8)]

    def finish():
        for _ in range(200_000):
            pass
        held.clear()

    threading.Thread(target=finish).start()


@pytest.mark.gpumem(max_residual=0)
def test_frees_after_answering(server):
    server.call(free_after_answering)


@pytest.fixture(scope="module")
def server_with_a_cache():
    """Not `server`, whose live tensors leave gaps that depend on the card's workspace size."""
    with Worker() as worker:
        worker.call(scratch)
        yield worker


@pytest.mark.gpumem(max_reserved="20 MiB")
def test_reserved_whatever_is_cached(server_with_a_cache):
    server_with_a_cache.call(scratch)


def spin():
    def poll():
        while True:
            pass

    threading.Thread(target=poll, daemon=True).start()


@pytest.mark.gpumem(max_residual=0)
def test_server_that_never_sleeps(gpumem):
    with Worker() as worker:
        worker.call(spin)
        with gpumem.phase("request", max_residual=0):
            worker.call(matmul)


WORKING = threading.Event()


def matmul_and_work_on():
    """Holds 3 MiB at most, a workspace aside, and allocates until `rest`."""

    def work():
        while WORKING.is_set():
            alloc(0.5)

    matmul()
    WORKING.set()
    threading.Thread(target=work).start()


def rest():
    WORKING.clear()


@pytest.mark.gpumem(estimate=3 * MiB)
@pytest.mark.parametrize("spare", [0, -1])
def test_estimate_of_a_busy_server(gpumem, server, spare):
    try:
        with gpumem.phase("busy", estimate=3 * MiB + spare):
            server.call(matmul_and_work_on)
    finally:
        server.call(rest)
    with gpumem.phase("at rest"):
        server.call(scratch)


def test_out_of_memory(gpumem):
    assert run(lambda: (spike(), alloc(1 << 30))) == 1


@pytest.fixture(scope="module")
def doomed():
    with Worker() as worker:
        worker.call(keep, 100)
        yield worker


@pytest.mark.gpumem(max_residual=0)
def test_an_older_server_ends(doomed, server):
    doomed.process.kill()
    doomed.process.join()
    server.call(keep, 4)
