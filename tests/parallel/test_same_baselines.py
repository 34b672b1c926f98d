"""However a suite is spread over processes and cards, it records the same bytes."""

import shutil
import subprocess
import sys

import pytest
from support import checks_failed, without_gaps

SUITE = """
pytestmark = pytest.mark.gpumem(isolate="ISOLATE" in os.environ)

@pytest.fixture(scope="module")
def layer():
    return torch.nn.Linear(256, 256, device="cuda")

@pytest.mark.gpumem(model="tiny")
@pytest.mark.parametrize("quant", ["fp16", "fp32"])
def test_step(quant, layer, gpumem):
    with gpumem.phase("forward"):
        loss = layer(torch.ones(32 * int(quant[2:]), 256, device="cuda")).sum()
    with gpumem.phase("backward"):
        torch.autograd.grad(loss, layer.weight)

def test_leak_and_cycle():
    KEPT.append(alloc(1.5))
    cycle = [alloc(3)]
    cycle.append(cycle)

@pytest.mark.gpumem(isolate=False)
@pytest.mark.parametrize("size", [0, 0.3, 1.1, 7, 19.5, 300])
def test_sizes(size):
    held = [alloc(size) for _ in range(3)]
    if "GROWN" in os.environ:
        alloc(4 * GiB)
"""
UPDATE, SHARE = "--gpumem-update-baselines", "--gpumem-share-gpus"

SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("thread")
listener = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.startserver(listener)
"""


@pytest.fixture(scope="module")
def recorded(run_once):
    run = run_once("recorded", lambda project: project.write(SUITE).run(UPDATE))
    assert "9 added" in run.text
    return run.project


@pytest.mark.parametrize(
    ("cards", "options", "env"),
    [
        (1, ["-n", "2"], {}),
        (1, ["-n", "2", SHARE], {}),
        (4, [], {}),
        (4, ["-n", "4", SHARE], {}),
        (4, ["-n", "2", SHARE], {"ISOLATE": "1"}),
    ],
    ids=["1-n2", "1-n2-shared", "4-plain", "4-n4-shared", "4-n2-shared-isolated"],
)
def test_the_same_bytes(recorded, project, cards, options, env):
    run = project.write(SUITE).run(UPDATE, *options, gpu=f"a100-40gb:{cards}", **env)
    assert run.counts == "9 passed"
    assert without_gaps(project.baselines()) == without_gaps(recorded.baselines())


def test_workers_change_no_baseline_that_one_process_recorded(recorded, project):
    shutil.copytree(recorded.path / "baselines", project.path / "baselines")
    assert project.write(SUITE).run(UPDATE, "-n", "2").counts == "9 passed"
    assert project.baselines() == recorded.baselines()


@pytest.fixture
def remote(new_project):
    """Starts a socket worker on loopback, in a folder that has the tests and no baselines."""
    servers = []

    def start(*launcher, **env):
        folder = new_project().write(SUITE)
        server = subprocess.Popen(
            [*launcher, sys.executable, "-c", SERVER],
            cwd=folder.path,
            env=folder.environ | env,
            stdout=subprocess.PIPE,
            text=True,
        )
        servers.append(server)
        return f"--tx=socket=127.0.0.1:{server.stdout.readline().strip()}//chdir={folder.path}"

    yield start
    for server in servers:
        server.kill()
        server.communicate()


def test_remote_workers_file_results_under_their_own_gpus(recorded, project, remote):
    simulate = [sys.executable, "-c", "from pytest_gpumem.cli import main; main()", "simulate"]
    workers = remote(*simulate, "a100-40gb", "--"), remote(*simulate, "t4", "--")
    run = project.write(SUITE).run(UPDATE, "--dist=each", *workers, gpu=None)
    assert run.counts == "18 passed"
    files = project.baselines()
    assert {path: files[path] for path in files if "a100" in path} == recorded.baselines()
    assert sum("t4-simulated" in path for path in files) == len(recorded.baselines())


def test_a_remote_worker_is_sent_the_simulation_the_flags_and_the_baselines(
    recorded, project, remote
):
    shutil.copytree(recorded.path / "baselines", project.path / "baselines")
    shutil.rmtree(project.path / "baselines" / "tiny" / "fp16")
    worker = remote(GROWN="1")
    unseen = f"--gpumem-simulate=a100-40gb --gpumem-strict {SHARE}"
    run = project.write(SUITE).run("--dist=load", worker, gpu=None, PYTEST_ADDOPTS=unseen)
    assert run.tests["test_step[fp32]"]["verdict"] == "passed"
    assert checks_failed(run.tests["test_sizes[7]"]) == ["baseline"]
    assert run.tests["test_step[fp16]"]["verdict"] == "no baseline"
    assert run.shown["test_step[fp16]"] == ["FAILED"]
