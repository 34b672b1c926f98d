"""Each way for a child to end, and to be there but not answer."""

import ctypes
import os
import signal
import sys
import time

import pytest
from work import Worker, alloc, keep, run, spike

from pytest_gpumem.measure.children import wire

pytestmark = pytest.mark.gpumem(baseline=False, max_residual=0)

LIBC = ctypes.PyDLL(None)  # its calls hold the GIL, and go round `os`


def raises():
    raise ValueError


ENDINGS = {
    "exit": (lambda: sys.exit(3), 3),
    "exception": (raises, 1),
    "os._exit": (lambda: os._exit(4), 4),
    "exec": (lambda: os.execvp("true", ["true"]), 0),
    "own SIGKILL": (lambda: os.kill(os.getpid(), signal.SIGKILL), -signal.SIGKILL),
}


@pytest.mark.parametrize("how", ENDINGS)
def test_leaves(how):
    end, status = ENDINGS[how]
    assert run(lambda: (spike(), end())) == status


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("kill", ["kill", "killpg"])
def test_signalled(kill, name):
    with Worker() as worker:
        worker.call(os.setsid)
        worker.call(spike)
        getattr(os, kill)(worker.pid, signal.Signals[name])
        worker.process.join()
        assert worker.process.exitcode == -signal.Signals[name]


def spike_on_sigterm():
    keep(0)
    signal.signal(signal.SIGTERM, lambda *_: (spike(), sys.exit(0)))


def test_handles_sigterm():
    with Worker() as worker:
        worker.call(spike_on_sigterm)
        worker.process.terminate()
        worker.process.join()
        assert worker.process.exitcode == 0


def test_killed_from_outside():
    with Worker() as worker:
        worker.call(spike)
        time.sleep(1)
        LIBC.kill(worker.pid, signal.SIGKILL)
        worker.process.join()


def test_stopped(gpumem):
    with Worker() as worker:
        worker.call(spike)
        os.kill(worker.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WNOWAIT)
        with gpumem.phase("stopped"):
            pass


def hog_the_interpreter():
    LIBC.pause()


def test_holds_the_gil(gpumem, monkeypatch):
    with Worker() as worker:
        worker.call(spike)
        monkeypatch.setattr(wire, "PATIENCE", 0.2)
        worker.send(hog_the_interpreter)
        time.sleep(0.5)
        with gpumem.phase("stuck"):
            pass


def churn():
    while True:
        alloc(48)


def test_busy(gpumem):
    with Worker() as worker:
        worker.call(spike, 2)
        worker.send(churn)
        with gpumem.phase("busy"):
            time.sleep(0.2)


def test_after_all_that():
    run(spike)
