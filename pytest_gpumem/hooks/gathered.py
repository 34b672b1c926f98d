"""The results that have reached the controller: in the end, one for each test and card."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_gpumem.data.results import Result
from pytest_gpumem.report.overview import VERDICTS


class Gathered:
    def __init__(self) -> None:
        self._by_test: dict[tuple[str, str], dict[str, Result]] = {}

    def add(self, result: Result, worker: str = "") -> None:
        """Name the `worker` if others run the same test. A rerun replaces only its own worker's."""
        self._by_test.setdefault((result["nodeid"], result["gpu"] or ""), {})[worker] = result

    def get(self, nodeid: str, gpu: str, worker: str) -> Result | None:
        return self._by_test.get((nodeid, gpu), {}).get(worker)

    def tests(self) -> list[Result]:
        """Where several workers ran a test, the worst of their results."""
        return in_order(max(each.values(), key=_badness) for each in self._by_test.values())


def in_order(tests: Iterable[Result]) -> list[Result]:
    """An order that neither shuffling nor xdist can change."""
    return sorted(tests, key=lambda t: (t["path"], t["line"] or 0, t["nodeid"], t["gpu"] or ""))


def _badness(test: Result) -> tuple[int, ...]:
    breaches, rank = len(test["failures"]), -VERDICTS.index(test["verdict"])
    return test["outcome"] == "failed", breaches, rank, test["peak"] or 0, test["residual"] or 0
