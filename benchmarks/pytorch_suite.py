"""PyTorch's own tests on the simulator, with and without the plugin measuring them.

    python benchmarks/pytorch_suite.py FOLDER [--resume]

FOLDER is the `test` folder of PyTorch 2.4, which is no part of this repository. The manual's
figures are from the copy in MetaX-MACA/mcPytorch (commit b3db5eed), which skips a few tests. Logs
and outcomes go to FOLDER/gpumem-results, from which --resume goes on.

The exit status is 1 if measuring breaks a test, or if one fails for a cause that is not listed in
pytorch_suite_causes.py. This file is also the pytest plugin of those runs.
"""

from __future__ import annotations

import argparse
import collections
import importlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from pytorch_suite_causes import CAUSES, NEED_LAG, TOO_SLOW

from pytest_gpumem import simulator

GPU = "a100-40gb:4"
FSDP = "distributed/_composable/fsdp/test_fully_shard_"
FSDP_PARTS = "comm extensions init memory mixed_precision state state_dict training"
GROUPS = [  # each has a process of its own
    ["test_cuda.py"],
    ["test_cuda_multigpu.py"],
    ["test_cuda_trace.py"],
    [f"{FSDP}{part}.py" for part in FSDP_PARTS.split()],
]
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_OUTCOMES = "PYTORCH_SUITE_OUTCOMES"
# Other people's tests get no more of the environment, which may hold tokens.
_INHERITED = re.compile(r"HOME|LANG|PATH|TMPDIR|LD_LIBRARY_PATH")
_MOVED = {
    "torch.distributed._tensor.debug": "torch.distributed.tensor.debug",
    "torch.distributed._tensor.debug.comm_mode": "torch.distributed.tensor.debug._comm_mode",
    **{
        f"torch.distributed._composable.fsdp._fsdp_{name}": (
            f"torch.distributed.fsdp._fully_shard._fsdp_{name}"
        )
        for name in ("collectives", "common", "init", "param", "param_group")
    },
}


def pytest_collection() -> None:
    """Give the tests the names that later releases have moved or dropped."""
    if any(FSDP in argument for argument in sys.argv):
        helpers = importlib.import_module("torch.testing._internal.common_fsdp")
        vars(helpers).setdefault("test_compiled_fsdp", lambda **_: lambda test: test)
        sys.modules.update({old: importlib.import_module(new) for old, new in _MOVED.items()})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    from torch.testing._internal.common_fsdp import FSDPTest

    def is_wanted(item: pytest.Item) -> bool:
        """Most of FSDP's tests start a process for each rank, and take minutes on two cores."""
        is_slow = issubclass(item.cls, FSDPTest) and not re.search("memory|state_dict", item.nodeid)
        return not (is_slow or item.name in TOO_SLOW or item.cls.__name__.endswith("CPU"))

    done = _read(Path(os.environ[_OUTCOMES]))
    items[:] = [item for item in items if item.cls and is_wanted(item) and item.nodeid not in done]


@pytest.fixture(autouse=True)
def _lag_if_needed(request: pytest.FixtureRequest) -> Iterator[None]:
    if request.node.name in NEED_LAG:
        with simulator.lag():
            yield
    else:
        yield


def pytest_runtest_logstart(nodeid: str) -> None:
    _note(nodeid, "crashed")


_worst: dict[str, str] = {}


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if not report.passed and _worst.get(report.nodeid) != "failed":
        _worst[report.nodeid] = report.outcome
    if report.failed:  # at once, since a crash would lose pytest's summary
        with Path(os.environ[_OUTCOMES]).with_suffix(".failures").open("a") as file:
            print(f"___ {report.nodeid} ___\n{report.longreprtext}", file=file)
    if report.when == "teardown":
        _note(report.nodeid, _worst.get(report.nodeid, "passed"))


def _note(test: str, outcome: str) -> None:
    with Path(os.environ[_OUTCOMES]).open("a") as file:
        print(json.dumps([test, outcome]), file=file)


def _read(path: Path) -> dict[str, str]:
    return dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}


def run(folder: Path, label: str, options: list[str], resume: bool) -> dict[str, str]:
    """Each test's outcome. After a crash, a new process goes on with the next."""
    outcomes = folder / "gpumem-results" / f"{label}.jsonl"
    outcomes.parent.mkdir(exist_ok=True)
    if not resume:
        outcomes.unlink(missing_ok=True)
        outcomes.with_suffix(".failures").unlink(missing_ok=True)
    here = Path(__file__).resolve().parent
    environ = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)} | {
        _OUTCOMES: str(outcomes),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join([str(here), str(here.parent)]),
    }
    command = [sys.executable, "-m", "pytest_gpumem", "simulate", GPU, "--", sys.executable]
    command += ["-m", "pytest", "--noconftest", "--rootdir=.", "-c", os.devnull, "--tb=short"]
    command += ["-p", "pytorch_suite", "-p", "timeout", "--timeout=120", *options]
    with outcomes.with_suffix(".log").open("a" if resume else "w") as log:
        for files in GROUPS:
            status = None
            while status not in _FINISHED:
                before = _read(outcomes)
                status = subprocess.call(
                    [*command, *files], cwd=folder, env=environ, stdout=log, stderr=log
                )
                if status not in _FINISHED and _read(outcomes) == before:
                    sys.exit(f"pytest could not run {files[0]}; see {log.name}")
    return _read(outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    if missing := [
        name for files in GROUPS for name in files if not (options.folder / name).exists()
    ]:
        parser.error(f"{options.folder} has no {missing[0]}")
    plain = run(options.folder, "plain", [], options.resume)
    measured = run(options.folder, "measured", ["-p", "gpumem", "--gpumem-all"], options.resume)

    for label, outcomes in (("Without the plugin", plain), ("Measured", measured)):
        counts = collections.Counter(outcomes.values())
        print(f"{label}: {len(outcomes)} tests,", *(f"{n} {kind}," for kind, n in counts.items()))
    by_cause = collections.defaultdict(list)
    for test, outcome in plain.items():
        name = test.rpartition("::")[2]
        if outcome in ("failed", "crashed"):
            causes = (cause for cause, names in CAUSES.items() if re.fullmatch(names, name))
            by_cause[next(causes, "CAUSE UNKNOWN")].append(name)
        elif outcome == "passed" and measured.get(test) != "passed":
            by_cause["BROKEN BY MEASURING"].append(name)
    for cause, names in by_cause.items():
        print(f"\n{len(names)}: {cause}", *names, sep="\n    ")
    return int(bool({"CAUSE UNKNOWN", "BROKEN BY MEASURING"} & by_cause.keys()))


if __name__ == "__main__":
    sys.exit(main())
