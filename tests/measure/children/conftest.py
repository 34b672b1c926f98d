"""The scenarios are a user's suite. A run of it costs imports of torch, so many tests share one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from quick import KEEP_BYTECODE, once

from pytest_gpumem import simulator

collect_ignore = ["scenarios"]

ENVIRON = {
    "GITHUB_ACTIONS": "",
    # The order of the scenarios matters, and other plugins would only slow them.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_gpumem.plugin",
}
NEED_TWO_CARDS = (
    *("card[second]", "context_of_unstated_cost", "imbalance", "other_card", "ranks", "torchrun"),
)


class Scenarios(dict):
    def __getitem__(self, name):
        import torch

        if name.startswith(NEED_TWO_CARDS) and torch.cuda.device_count() < 2:
            pytest.skip(f"the scenario {name} needs two GPUs")
        return super().__getitem__(name)


@pytest.fixture(scope="session")
def run_scenarios(tmp_path_factory):
    def run(*args, folder=None, **environ):
        if folder is None:
            folder = tmp_path_factory.mktemp("scenarios")
            shutil.copytree(Path(__file__).with_name("scenarios"), folder, dirs_exist_ok=True)
            (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = error::ResourceWarning")
        options = ["--gpumem-json=results.json"]
        if simulation := simulator.active():  # cards like this run's, be it one or several
            options += [f"--gpumem-simulate={simulation.spec}", "--gpumem-value-limit=0"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *args],
            cwd=folder,
            env=simulator.without_simulation(os.environ) | ENVIRON | KEEP_BYTECODE | environ,
            capture_output=True,
            text=True,
            timeout=900,
        )
        text = done.stdout + done.stderr
        assert (folder / "results.json").exists(), text
        results = json.loads((folder / "results.json").read_text())["tests"]
        print(text)
        return SimpleNamespace(
            tests={test["nodeid"].partition("::test_")[2]: test for test in results},
            text=text,
            status=done.returncode,
            folder=folder,
        )

    return run


@pytest.fixture(scope="session")
def strict_run(run_scenarios, tmp_path_factory):
    # The last file initialises CUDA in pytest's process, after which a fork cannot use it.
    files = ["starts", "ends", "checks", "servers", "ranks", "unreported", "beside_pytest"]
    arguments = "--gpumem-strict", "-v", *(f"{name}.py" for name in files)
    return once(tmp_path_factory, "scenarios", lambda: run_scenarios(*arguments))


@pytest.fixture(scope="session")
def tests(strict_run):
    """Each scenario's result, by its name without `test_`."""
    return Scenarios(strict_run.tests)
