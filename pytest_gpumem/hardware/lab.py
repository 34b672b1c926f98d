"""A scratch project in which the cases run under pytest, where no crash or hang reaches us."""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_gpumem.data.results import Result, SectionData
from pytest_gpumem.hardware.findings import Stopped
from pytest_gpumem.report.files import read_results

PATIENCE = 180.0  # seconds for one run of pytest

_CASES = Path(__file__).with_name("cases")
_PACKAGE_PARENT = Path(__file__).parents[2]
_OUTPUT_KEPT = 4000  # characters
_INI = """\
[pytest]
addopts = -q --tb=short -p no:cacheprovider
    -p pytest_gpumem.plugin -p pytest_gpumem.hardware.cases.observer
"""
_ENVIRON = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_ADDOPTS": "",
    "PYTEST_PLUGINS": "",
    "CI": "",  # some cases are meant to leave a figure unmeasured
    "GITHUB_ACTIONS": "",  # the failures that cases provoke are not for the job's annotations
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of compilers would be the case's children
}


class OutOfTime(Exception):
    """The lab's deadline has passed."""


@dataclass(frozen=True)
class Run:
    """One run of pytest."""

    tests: list[Result]
    facts: dict[str, Any]
    """What the cases put in their `facts` fixture."""
    error: str | None
    """The first thing that failed, be it a case or one of the plugin's checks."""
    output: str

    def require_pass(self) -> None:
        if self.error:
            raise Stopped("failed", self.error, self.output)

    @property
    def test(self) -> Result:
        """The last measured test."""
        if not self.tests:
            raise Stopped("failed", self.error or "the plugin saved no result", self.output)
        return self.tests[-1]

    @property
    def checks_failed(self) -> list[str]:
        return [failure["check"] for failure in self.test["failures"]]

    def phase(self, name: str) -> SectionData:
        for phase in self.test["phases"]:
            if phase["name"] == name:
                return phase
        raise Stopped("failed", self.error or f"the results lack the phase {name!r}", self.output)


class Lab:
    def __init__(self, folder: Path, environ: Mapping[str, str], card: Path | str | None) -> None:
        self.folder = folder
        self.deadline = math.inf  # by time.monotonic()
        self.patience = PATIENCE
        self.options: Sequence[str] = ()  # for every run of pytest
        self._environ = {**environ, **_ENVIRON, "PYTHONPATH": _python_path(environ, folder)}
        self._command = [sys.executable, "-m", "pytest_gpumem.hardware.server"]
        self._command += [str(card)] if card else []
        self._log = folder / "output.txt"
        self._server: subprocess.Popen[str] | None = None
        self._server_used_cuda = False

    def passing(self, *arguments: str, fresh: bool = True) -> Run:
        """Like `pytest`, for cases that should pass."""
        run = self.pytest(*arguments, fresh=fresh)
        run.require_pass()
        return run

    def pytest(self, *arguments: str, fresh: bool = True) -> Run:
        """Run pytest. Runs that are not `fresh` share a process, with its imports and context."""
        results, observed = self.folder / "results.json", self.folder / "observed.json"
        results.unlink(missing_ok=True)
        observed.unlink(missing_ok=True)
        self._log.write_bytes(b"")
        status = self._ask([*arguments, *self.options, f"--gpumem-json={results}"], fresh)
        output = self._output()
        if status not in (0, 1) or not (results.exists() and observed.exists()):
            self.close()
            raise Stopped("failed", _describe_end(status, output), output)
        seen = json.loads(observed.read_text())
        if seen["skipped"] and not seen["error"]:
            raise Stopped("skipped" if seen["on_purpose"] else "failed", seen["skipped"])
        error = seen["error"] or (_describe_end(status, output) if status else None)
        tests = read_results(results)["tests"]
        if (
            any(f["check"] == "cuda error" for test in tests for f in test["failures"])
            and not fresh
        ):
            self.close()  # its context is broken for good
        return Run(tests, seen["facts"], error, output)

    def close(self) -> None:
        """End the server, and whatever its runs left behind."""
        if server := self._server:
            self._server, self._server_used_cuda = None, False
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError), server:
                pass  # leaving closes its pipes, and waits for it

    def _ask(self, arguments: list[str], fresh: bool) -> int:
        if (time_left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        if fresh and self._server_used_cuda:
            self.close()  # its forks could not start CUDA
        server = self._server = self._server or self._start_server()
        self._server_used_cuda = not fresh
        assert server.stdin
        assert server.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps({"arguments": arguments, "fresh": fresh}), file=server.stdin)
        if not select.select([server.stdout], [], [], min(time_left, self.patience))[0]:
            self.close()
            if time_left < self.patience:
                raise OutOfTime
            raise Stopped("failed", f"pytest still ran after {self.patience:g} s", self._output())
        return int(server.stdout.readline() or server.wait())

    def _start_server(self) -> subprocess.Popen[str]:
        with self._log.open("ab") as log:
            return subprocess.Popen(
                self._command,
                cwd=self.folder,
                env=self._environ,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
                start_new_session=True,
            )

    def _output(self) -> str:
        return self._log.read_text(errors="replace")[-_OUTPUT_KEPT:]


@contextlib.contextmanager
def open_lab(
    environ: Mapping[str, str] = os.environ, card: Path | str | None = None
) -> Iterator[Lab]:
    """A lab on the first GPU that `environ` leads to, or on a simulation of `card`."""
    with tempfile.TemporaryDirectory(prefix="gpumem-lab-") as name:
        folder = Path(name).resolve()
        (folder / "pytest.ini").write_text(_INI)
        for case in _CASES.glob("case_*.py"):
            shutil.copy(case, folder)
        with contextlib.closing(Lab(folder, environ, card)) as lab:
            yield lab


def _python_path(environ: Mapping[str, str], folder: Path) -> str:
    """Lead every process to this copy of the package, which may be a checkout."""
    theirs = filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))
    # On PYTHONPATH, site-packages would come before the standard library.
    ours = {str(_PACKAGE_PARENT)} - set(site.getsitepackages())
    return os.pathsep.join(str(Path(entry).absolute()) for entry in (*theirs, *ours, str(folder)))


def _describe_end(status: int, output: str) -> str:
    if status < 0:
        return f"pytest was ended by a signal: {signal.strsignal(-status)}"
    errors = [line for line in output.splitlines() if "Error" in line]
    last_words = (errors or output.strip().splitlines() or ["it printed nothing"])[-1]
    return f"pytest ended with status {status}: {last_words.strip()}"
