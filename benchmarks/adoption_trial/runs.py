"""Runs one library's tests, under the plugin or under the witness."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

from adoption_trial import witness
from adoption_trial.suites import SUITES, download

CARD = "a100-40gb"
_INHERITED = re.compile(r"HOME|LANG|TMPDIR|LD_LIBRARY_PATH|OMP_NUM_THREADS|PYTHON\w+")
"""Other people's tests get no more of the environment, which may hold tokens."""
Results = dict[str, dict[str, Any]]


class Runs:
    """Each run has a label, which names its log and its results in `output`."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self.suite = name, SUITES[name]
        self.source = download(name, folder)
        self.package = self.source / self.suite.package
        self.output = folder / f"{name}-results"
        self.output.mkdir(exist_ok=True)
        self._gpu = f"{CARD}:{self.suite.cards}"
        self._simulate = [sys.executable, "-m", "pytest_gpumem", "simulate", self._gpu, "--"]
        self._paths = [self.source, self.package.parent, folder / "site", Path(__file__).parents[1]]

    def measure(self, label: str, tests: Iterable[str], *options: str) -> Results:
        path, tests = self.output / f"{label}.json", list(tests)
        path.unlink(missing_ok=True)
        plugin = ["--gpumem-all", f"--gpumem-simulate={self._gpu}", f"--gpumem-json={path}"]
        self._pytest(label, tests, [*plugin, *options])
        results = self.results(label)
        if missing := set(tests) - results.keys():
            sys.exit(f"{len(missing)} tests did not run; see {path.with_suffix('.log')}")
        return results

    def results(self, label: str) -> Results:
        tests = json.loads(self._finished(f"{label}.json").read_text())["tests"]
        return {test["nodeid"]: test for test in tests}

    def observe(self, label: str, tests: list[str] | None = None) -> dict[str, witness.Seen]:
        path = self.output / f"{label}.unfinished"
        path.unlink(missing_ok=True)
        self._pytest(
            label,
            tests,
            ["-p", "no:gpumem", "-p", "adoption_trial.witness", "--durations=0"],
            launcher=self._simulate,
            **witness.NO_WORKSPACES,
            **{witness.FILE_VARIABLE: str(path)},
        )
        return witness.read(path.replace(path.with_suffix(".jsonl")))

    def observed(self, label: str) -> dict[str, witness.Seen]:
        return witness.read(self._finished(f"{label}.jsonl"))

    def passes_alone(self, test: str) -> bool:
        """With no plugin, and with the workspaces that the witness does without."""
        status = self._pytest("alone", [test], ["-p", "no:gpumem"], launcher=self._simulate)
        return status == pytest.ExitCode.OK

    def _finished(self, name: str) -> Path:
        if not (path := self.output / name).exists():
            sys.exit(f"{path} is missing: run the {path.stem} stage first")
        return path

    def _pytest(
        self,
        label: str,
        tests: list[str] | None,
        options: list[str],
        launcher: Iterable[str] = (),
        **variables: str,
    ) -> int:
        files = [f"tests/{name}.py" for name in self.suite.files]
        if tests is not None:
            (only := self.output / f"{label}-tests.json").write_text(json.dumps(tests))
            options = [*options, f"--only={only}"]
            files = [file for file in files if any(test.startswith(file) for test in tests)]
        variables |= {
            "PYTHONPATH": os.pathsep.join(map(str, self._paths)),
            # accelerate's tests start its command by name.
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "CI": "true",  # which makes the gate strict
            "HF_HUB_OFFLINE": "1",
            "TORCH_DEVICE": "cuda",  # timm's switch
            # Each BOFT test would spend a minute on an extension that needs nvcc, then do without.
            "TORCH_EXTENSIONS_DIR": os.devnull,
        }
        command = [
            *(*launcher, sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"),
            *("-p", "adoption_trial.selection", f"--suite={self.name}", "-p", "no:randomly"),
            *("-o", "addopts=", f"--rootdir={self.source}"),  # peft's addopts turn coverage on
            *options,
            *files,
        ]
        with (log := self.output / f"{label}.log").open("w") as stream:
            ended = subprocess.run(
                command,
                cwd=self.source,
                env={k: v for k, v in os.environ.items() if _INHERITED.fullmatch(k)} | variables,
                stdout=stream,
                stderr=subprocess.STDOUT,
                check=False,
            )
        if ended.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            sys.exit(f"pytest ended with status {ended.returncode}; see {log}")
        return ended.returncode
