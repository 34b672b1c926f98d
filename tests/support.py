"""A user's project, written and run as the user would."""

import json
import os
import re
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from pytest_gpumem import simulator
from pytest_gpumem.data.environment import takes_workspace_per_operation

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

UPDATE, STRICT, COMPLETE = "--gpumem-update-baselines", "--gpumem-strict", "--gpumem-complete"

PYTHON = Path(sys.executable).name

# Before 2.15, torch keeps a cuBLAS workspace for each thread and stream. Later ones keep none.
KEEPS_WORKSPACES = not takes_workspace_per_operation({**os.environ, "torch": version("torch")})

PRELUDE = """\
import pytest
import torch

import pytest_gpumem

MiB = 1 << 20
KEPT = []

def alloc(mib, device="cuda"):
    return torch.empty(int(mib * MiB), dtype=torch.uint8, device=device)

"""


class Suite:
    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path
        pytester.makeini("[pytest]")
        # pytester's recorder keeps every hook's arguments, and so a failed test's tensors.
        pytester.make_hook_recorder = lambda manager: SimpleNamespace(
            calls=[], getcalls=lambda names: []
        )

    def write(self, source, name="test_it.py", prelude=PRELUDE):
        """Write a test module that has `torch`, `pytest`, `MiB`, `KEPT` and `alloc(mib)`."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(source))
        return path

    def run(self, *args, **options):
        """Run in this process, on this run's GPUs, real or simulated. Quick."""
        return self._run(self.pytester.runpytest_inprocess, args, **options)

    def run_fresh(self, *args, env=None, timeout=300, report=True):
        """Run in a new process that inherits no simulation. Costs an import of torch."""
        environ = simulator.without_simulation(os.environ) | (env or {})
        with mock.patch.dict(os.environ, environ, clear=True):
            return self._run(self.pytester.runpytest_subprocess, args, report, timeout=timeout)

    def baselines(self, folder="baselines"):
        """The bytes of every file under the baselines folder, by relative path."""
        root = self.path / folder
        files = sorted(path for path in root.rglob("*") if path.is_file())
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}

    def lines(self, folder="baselines", suffix=".jsonl"):
        """Every line of the baselines, parsed. Their traces have the suffix ".traces.jsonl"."""
        files = self.baselines(folder).items()
        texts = (
            data
            for name, data in files
            if name.endswith(suffix) and (".traces" in name) == (".traces" in suffix)
        )
        return [json.loads(line) for text in texts for line in text.splitlines()]

    def line(self, test, section="", **where):
        [found] = (
            line
            for line in self.lines(**where)
            if (line["test"].partition("::")[2], line["section"]) == (test, section)
        )
        return found

    def edit_lines(self, change):
        for file in self.path.glob("baselines/*/*/*.jsonl"):
            lines = list(map(json.loads, file.read_text().splitlines()))
            for line in lines:
                change(line)
            file.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def _run(self, runner, args, report=True, **options):
        results = self.path / "results.json"
        results.unlink(missing_ok=True)
        outcome = runner(*[f"--gpumem-json={results}"] * report, *args, **options)
        outcome.results = json.loads(results.read_text()) if results.exists() else {"tests": []}
        # By name, without the module: run.tests["test_a[nf4]"]["peak"]
        outcome.tests = {t["nodeid"].partition("::")[2]: t for t in outcome.results["tests"]}
        outcome.text = "\n".join(outcome.outlines + outcome.errlines)
        return outcome


def checks_failed(test):
    return [failure["check"] for failure in test["failures"]]


def failed(run):
    """The names of the tests and rows with a breach."""
    return {name for name, test in run.tests.items() if test["failures"]}


def phase(test, name):
    [found] = [phase for phase in test["phases"] if phase["name"] == name]
    return found


def fresh_gpu(spec="a100-40gb"):
    """The options with which a fresh process gets a GPU: none where the machine has its own."""
    return [f"--gpumem-simulate={spec}"] if simulator.active() else []


def figures(section, *names):
    return tuple(section[name] / MiB for name in names or ("peak", "residual", "collected"))


def codes(run):
    """What each test or row with a breach failed for."""
    return {name: [f["code"] for f in run.tests[name]["failures"]] for name in failed(run)}


def without_gaps(baselines):
    """A test reserves less where it finds gaps beside what earlier tests in its process left."""
    keys = rb'"(reserved|reserved_residual)": \d+, |"found": {[^}]*}, '
    return {name: re.sub(keys, b"", data) for name, data in baselines.items()}
