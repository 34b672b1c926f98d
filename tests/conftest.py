"""The suite runs on the machine's GPU if it has one, and otherwise on two simulated A100s."""

import gc
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from _pytest.pytester import SysModulesSnapshot
from support import Suite

import pytest_gpumem
from pytest_gpumem import simulator
from pytest_gpumem.cli import main

SIMULATED_GPUS = "a100-40gb:2"
OTHER_PLUGINS = (
    "anyio",
    "asyncio",
    "hypothesispytest",
    "memray",
    "pytest_cov",
    "randomly",
    "timeout",
)
INSTALLED = (sys.prefix, sys.base_prefix, str(Path(pytest_gpumem.__file__).parents[1]))


def has_real_gpu():
    # In another process: NVML's library, once loaded here, would shadow the simulator's.
    probe = "import pynvml; pynvml.nvmlInit(); assert pynvml.nvmlDeviceGetCount()"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_configure(config):
    # Each xdist worker starts a machine of its own, so that none competes for another's memory.
    only_distributes = getattr(config.option, "numprocesses", None)
    if not (only_distributes or simulator.active() or has_real_gpu()):
        simulator.activate(SIMULATED_GPUS)


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not simulator.active():
        pytest.skip("needs the simulator, and this run is on a real GPU")


@pytest.fixture(autouse=True, scope="session")
def keep_installed_modules():
    """pytester forgets every module that a run imported, and torch's cannot be imported twice."""
    take_snapshot = SysModulesSnapshot.__init__

    def is_installed(name):
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        return not (file and Path(file).is_absolute()) or file.startswith(INSTALLED)

    def init(self, preserve=None):
        take_snapshot(self, is_installed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SysModulesSnapshot, "__init__", init)
        yield


@pytest.fixture(autouse=True, scope="session")
def outside_ci():
    """CI would make every run that a test starts strict."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CI", raising=False)
        yield


@pytest.fixture
def suite(pytester, monkeypatch):
    """A user's project in a temporary folder."""
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)  # Lightning sets it for good
    # Tests rewrite a module within a second, which its cached bytecode would not notice.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    # Installed for test_compatibility.py; every other run that a test starts is spared them.
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(f"-p no:{name}" for name in OTHER_PLUGINS))
    yield Suite(pytester)
    gc.unfreeze()  # a suite that froze objects itself would switch off the plugin's own freezing


@pytest.fixture
def cli(capsys):
    """Runs the pytest-gpumem command in this process."""

    def cli(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return cli


@pytest.fixture
def many_runs(suite):
    """For a test that runs pytest dozens of times. It spares each run's full collections the
    objects of this process, as a program that calls `gc.freeze()` itself would."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def two_gpus():
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
