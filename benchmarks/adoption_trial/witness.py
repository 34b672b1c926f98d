"""The pytest plugin that gives a second opinion, from torch's counters with pytest-gpumem off.

It writes one line of JSON for each fact about a test, and so do the test's child processes.
"""

from __future__ import annotations

import atexit
import gc
import json
import os
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pytest

FILE_VARIABLE = "ADOPTION_WITNESS"
NO_WORKSPACES = {"CUBLAS_WORKSPACE_CONFIG": ":0:0", "CUBLASLT_WORKSPACE_SIZE": "0"}
"""With these, torch's peak is that of the test's own blocks."""
KiB, MiB = 2**10, 2**20

_is_pytest = False
_reached: set[str] = set()
_peak_before_reset: Counter[str] = Counter()


@dataclass
class Seen:
    """What one test did. Figures are bytes by card."""

    outcome: str = "passed"
    error: str = ""
    peak: Counter[str] = field(default_factory=Counter)
    residual: Counter[str] = field(default_factory=Counter)
    reached: set[str] = field(default_factory=set)

    def exceeds(self, clean: Seen) -> bool:
        """The default tolerances are restated, so that a fault in the gate's cannot hide here."""
        return any(
            size - before[card] > max(floor, before[card] * 0.02)
            for now, before, floor in (
                (self.peak, clean.peak, 64 * KiB),
                (self.residual, clean.residual, 64 * KiB),
            )
            for card, size in now.items()
        )


def read(path: Path) -> dict[str, Seen]:
    tests: defaultdict[str, Seen] = defaultdict(Seen)
    for fact in map(json.loads, path.read_text().splitlines()):
        seen = tests[fact["test"]]
        seen.peak.update(fact.get("peak", {}))
        seen.residual.update(fact.get("residual", {}))
        seen.reached.update(fact.get("reached", ()))
        if "outcome" in fact and seen.outcome != "failed":
            seen.outcome, seen.error = fact["outcome"], fact["error"]
    return dict(tests)


def reach(regression: str) -> None:
    """Called by the line that `planting` puts before a regression's place."""
    if not (_is_pytest or _reached):
        test = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        atexit.register(lambda: _write(test, peak=_counters("peak"), reached=list(_reached)))
    _reached.add(regression)


def pytest_collection_finish() -> None:
    global _is_pytest
    _is_pytest = True
    cuda = sys.modules["torch"].cuda
    reset = cuda.memory.reset_peak_memory_stats

    def remember_and_reset(*arguments, **keywords):
        _peak_before_reset.update(_counters("peak") - _peak_before_reset)
        reset(*arguments, **keywords)

    cuda.reset_peak_memory_stats = cuda.memory.reset_peak_memory_stats = remember_and_reset


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item):
    os.environ.update(NO_WORKSPACES)  # diffusers' tests ask for some as they are imported
    gc.freeze()  # or each collection would walk all that is imported
    _reached.clear()
    before = _counters("current")
    result = yield
    gc.collect()
    _write(item.nodeid, residual=_counters("current") - before, reached=list(_reached))
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item):
    """The peak is the body's, since which test sets a class's fixture up depends on the order."""
    before = _counters("current")
    for card in _cards():
        sys.modules["torch"].cuda.reset_peak_memory_stats(card)
    _peak_before_reset.clear()
    try:
        return (yield)
    finally:
        _write(item.nodeid, peak=(_counters("peak") | _peak_before_reset) - before)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if not report.passed:
        crash = getattr(report.longrepr, "reprcrash", None)
        error = crash.message if crash else str(report.longrepr)
        _write(report.nodeid, outcome=report.outcome, error=error.partition("\n")[0])


def _cards() -> range:
    cuda = sys.modules["torch"].cuda
    return range(cuda.device_count() if cuda.is_initialized() else 0)


def _counters(which: str) -> Counter[str]:
    stats = sys.modules["torch"].cuda.memory_stats_as_nested_dict
    return Counter({str(card): stats(card)["requested_bytes"]["all"][which] for card in _cards()})


def _write(test: str, **facts: object) -> None:
    with Path(os.environ[FILE_VARIABLE]).open("a") as stream:
        stream.write(json.dumps({"test": test, **facts}) + "\n")
