"""Each run here starts several processes, so a module makes few runs and asks much of each."""

import json
import os
import re
import subprocess
import sys
import textwrap
import xml.etree.ElementTree as ET
from collections import defaultdict

import pytest
from quick import IMPORT_TORCH, KEEP_BYTECODE, once
from support import PRELUDE

from pytest_gpumem import simulator

HELPERS = """\
import os, signal, time
from pathlib import Path
from pytest_gpumem.simulator import inject_error

GiB = 1024  # in the MiB that `alloc` takes

def note(kind, text):
    with open(f"{kind}.notes", "a") as file:
        print(text, file=file)

def first_time(name):
    flag = Path(f"{name}.flag")
    return not flag.exists() and flag.touch() is None

"""
INHERITED = ("PYTEST_ADDOPTS", "PYTEST_XDIST", "CUDA_VISIBLE_DEVICES", "GITHUB_ACTIONS", "CI")


class Project:
    def __init__(self, path):
        self.path = path
        (path / "pytest.ini").write_text("[pytest]")
        environ = simulator.without_simulation(os.environ)
        self.environ = {k: v for k, v in environ.items() if not k.startswith(INHERITED)}
        self.environ |= KEEP_BYTECODE
        self.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # every process would pay for them

    def write(self, source, name="test_it.py", prelude=IMPORT_TORCH + PRELUDE + HELPERS):
        (self.path / name).write_text(prelude + textwrap.dedent(source))
        return self

    def command(self, *words, **env):
        return subprocess.run(
            [sys.executable, *words],
            cwd=self.path,
            env=self.environ | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )

    def run(self, *args, gpu="a100-40gb", **env):
        for name in ("results.json", "junit.xml"):
            (self.path / name).unlink(missing_ok=True)
        options = ["--gpumem-json=results.json", "--junitxml=junit.xml", "-v", "-rA"]
        options += ["-pgpumem", "-pxdist", "-prerunfailures"]
        options += [f"--gpumem-simulate={gpu}"] if gpu else []
        return Run(self, self.command("-m", "pytest", *options, *args, COLUMNS="200", **env))

    def notes(self, kind):
        return (self.path / f"{kind}.notes").read_text().splitlines()

    def baselines(self, folder="baselines"):
        root = self.path / folder
        return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*.jsonl")}


class Run:
    def __init__(self, project, process):
        self.project, self.process, path = project, process, project.path
        self.status, self.text = process.returncode, process.stdout
        print(self.text)
        assert "INTERNALERROR" not in self.text
        results, junit = path / "results.json", path / "junit.xml"
        self.results = json.loads(results.read_text())["tests"] if results.exists() else []
        self.tests = {test["nodeid"].partition("::")[2]: test for test in self.results}
        self.junit = list(ET.parse(junit).iter("testcase")) if junit.exists() else []
        # What pytest's summary said of each test: {"test_a": ["PASSED", "ERROR"]}
        self.shown = defaultdict(list)
        summary = self.text.partition("short test summary info")[2]
        for word, name in re.findall(r"^([A-Z]+) \S+?::(\S+)", summary, re.MULTILINE):
            self.shown[name].append(word)
        last_line = self.text.rstrip().rpartition("\n")[2].strip("= ")
        self.counts = re.sub(r", \d+ warnings?|, gpumem: nothing was gated| in .*", "", last_line)

    def section(self, title):
        """What pytest printed under a test's heading."""
        return re.search(rf"^_+ {re.escape(title)} _+$(.*?)^(__+ |=+ )", self.text, re.M | re.S)[1]


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    return lambda: Project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def run_once(new_project, tmp_path_factory):
    """For a run that many tests read: `play(project)` makes it, in one xdist worker only."""

    def run(name, play):
        def played():
            run = play(new_project())
            return run.project.path, run.process

        path, process = once(tmp_path_factory, name, played)
        return Run(Project(path), process)

    return run


@pytest.fixture
def project(new_project):
    return new_project()
