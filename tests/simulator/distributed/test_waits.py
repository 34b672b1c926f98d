"""Nothing hangs: a wait is put off, ends with an error, or lets a signal through."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import NcclError, on_ranks, read

from pytest_gpumem import simulator

pytestmark = pytest.mark.fresh_process


def cuda(*values):
    return torch.tensor(values, device="cuda")


def connect(rank):
    """torch's first backend waits for the peer as it makes a pair's communicator."""
    dist.send(cuda(0), 1) if rank == 0 else dist.recv(cuda(0), 0)


@pytest.mark.parametrize("ending", ["wait", "batch", "poll", "synchronize", "barrier"])
def test_posted_receives_return_at_once_and_keep_their_order(ending):
    told, tell = os.pipe()

    def run(rank):
        connect(rank)
        if rank == 1:
            os.read(told, 1)
            sends = [dist.P2POp(dist.isend, cuda(number), 0) for number in (5, 6)]
            if ending == "batch":
                dist.batch_isend_irecv(sends)[0].wait()
            else:
                for send in sends:
                    dist.send(send.tensor, 0)
            return dist.barrier()
        first, second = cuda(0), cuda(0)
        if ending == "batch":
            works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, t, 1) for t in (first, second)])
        else:
            works = [dist.irecv(first, 1), dist.irecv(second, 1)]
        assert not any(work.is_completed() for work in works)
        os.write(tell, b".")
        if ending in ("wait", "batch"):
            works[-1].wait()
        elif ending == "synchronize":
            torch.cuda.synchronize()
        elif ending == "barrier":
            dist.barrier()
        while ending == "poll" and not works[-1].is_completed():
            pass
        seen = read(first) + read(second)
        if ending != "barrier":
            dist.barrier()
        return seen

    assert on_ranks(2, run, eager=True)[0] == [5, 6]


def test_a_posted_receive_fails_when_its_peer_has_gone_and_holds_nothing_afterwards():
    told, tell = os.pipe()

    def run(rank):
        connect(rank)
        if rank == 1:
            os.read(told, 1)
            os._exit(0)
        awaited = dist.irecv(cuda(0), 1)
        dist.irecv(cuda(0), 1)
        os.write(tell, b".")
        with pytest.raises(NcclError, match=r"rank 1 of 2 .* has ended or left.* in ncclRecv"):
            awaited.wait()
        del awaited
        dist.destroy_process_group()
        os._exit(torch.cuda.memory_allocated() != 0)

    on_ranks(2, run, eager=True)


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_that_wait_for_each_other_fail_without_a_timeout(count):
    def wait_for_the_next(rank):
        if rank == 0:
            dist.all_reduce(cuda(1))
        receive = dist.P2POp(dist.irecv, cuda(0), (rank + 1) % count)
        dist.batch_isend_irecv([receive])[0].wait()

    def run(rank):
        dist.barrier()
        with pytest.raises(NcclError) as error:
            wait_for_the_next(rank)
        return str(error.value)

    errors = on_ranks(count, run, timeout=3600, eager=True)
    assert any("deadlock: rank" in error for error in errors)


def test_a_receive_from_oneself_needs_a_send():
    refusal = pytest.raises(RuntimeError, match="receives 8 bytes from itself")
    with simulator.one_rank(4, 1), refusal:
        dist.all_to_all_single(cuda(0), cuda(0, 0), [0, 1, 0, 0], [0, 2, 0, 0])


class Timeout(BaseException):
    """Like pytest-timeout's, which `except Exception` does not catch."""


def time_out(*_):
    raise Timeout


def in_backward():
    leaf = cuda(1.0).requires_grad_()
    leaf.register_hook(lambda gradient: dist.all_reduce(gradient))
    try:
        (leaf * 2).backward()
    finally:
        time.sleep(0)  # a signal's handler runs at the first call after NCCL's error


@pytest.mark.parametrize(
    ("wait", "name"),
    [
        ("collective", "SIGINT"),
        ("collective", "SIGALRM"),
        ("receive", "SIGINT"),
        ("split", "SIGALRM"),
        ("backward", "SIGINT"),
        ("backward", "SIGALRM"),
    ],
)
def test_a_signal_ends_a_wait_with_its_handlers_exception(wait, name):
    told, tell = os.pipe()
    waits = {
        "collective": lambda: dist.all_reduce(cuda(1)),
        "receive": lambda: dist.recv(cuda(1), 1),
        "split": dist.new_group,
        "backward": in_backward,
    }

    def run(rank):
        connect(rank)
        in_backward()  # so that the next is waiting before the signal comes
        if rank == 1:
            os.read(told, 1)
            return
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, time_out)
        threading.Timer(0.5, os.kill, (os.getpid(), getattr(signal, name))).start()
        try:
            with pytest.raises(KeyboardInterrupt if name == "SIGINT" else Timeout):
                waits[wait]()
        finally:
            os.write(tell, b".")

    on_ranks(2, run, timeout=3600, eager=True)


def test_a_handler_that_returns_leaves_the_wait_alone():
    told, tell = os.pipe()

    def run(rank):
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: os.write(tell, b"."))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            os.read(told, 1)
        dist.all_reduce(total := cuda(1))
        return read(total)

    assert on_ranks(2, run, eager=True) == [[2], [2]]
