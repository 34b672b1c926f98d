"""Each way of starting a child."""

import gc
import multiprocessing
import os
import subprocess
import sys
from unittest import mock

import pytest
from work import FORK, Worker, keep, run, spike

pytestmark = pytest.mark.gpumem(baseline=False, max_residual=0)

THRESHOLDS = gc.get_threshold()


def test_fork():
    if not (pid := os.fork()):
        spike()
        os._exit(0)
    os.waitpid(pid, 0)


def test_multiprocessing_fork():
    assert run(spike) == 0


def test_mocked_json():
    with mock.patch("json.loads"), mock.patch("json.dumps"):
        assert run(spike) == 0


def test_spawn():
    assert run(spike, context=multiprocessing.get_context("spawn")) == 0


def test_forkserver():
    assert run(spike, context=multiprocessing.get_context("forkserver")) == 0


def test_pool():
    with FORK.Pool(1) as pool:  # which ends by sending SIGTERM
        pool.apply(spike)


def test_subprocess(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('their own')")
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "work.py", "spike()", "--key=secret"],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "their own\n", "")


def test_grandchild():
    assert run(run, spike) == 0


def test_daemon():
    reader, writer = os.pipe()

    def daemonize():
        if not os.fork():
            os.setsid()
            spike()

    run(daemonize)
    os.close(writer)
    assert os.read(reader, 1) == b""
    os.close(reader)


def test_pytest(tmp_path):
    (tmp_path / "test_inner.py").write_text(
        "import work\n"
        "def test_inner(gpumem):\n"
        "    with gpumem.phase('its own child') as phase:\n"
        "        work.run(work.spike, 16)\n"
        "    assert phase.peak == 16 * work.MiB\n"
        "    with gpumem.phase('itself') as phase:\n"
        "        work.alloc(32)\n"
        "    assert phase.peak == 32 * work.MiB\n"
    )
    subprocess.run([sys.executable, "-m", "pytest", tmp_path], check=True)


def test_one_after_the_other():
    for mib in (20, 48, 30):
        run(spike, mib)


def test_side_by_side():
    with Worker() as first, Worker() as second:
        first.call(spike, 20)
        second.call(spike, 28)


def test_held_side_by_side(gpumem):
    with Worker() as first, Worker() as second, gpumem.phase("both"):
        first.call(keep, 20)
        second.call(keep, 28)


def test_other_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert run(spike) == 0


def test_fork_keeps_its_garbage_collector():
    with Worker() as worker:
        assert worker.call(gc.get_threshold) == THRESHOLDS
