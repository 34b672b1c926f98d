"""What collection found. Under xdist only the workers collect, so they send this back."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.baselines import Suite
from pytest_gpumem.baselines.layout import gpu_name
from pytest_gpumem.config import marker

_SELECTING_OPTIONS = ("-k", "-m", "--deselect", "--ignore")


class Survey:
    def __init__(self) -> None:
        self.usage_errors: list[str] = []
        self.suite = Suite()
        self.gpus: set[str] = set()
        self._collection_failed = False

    def to_data(self) -> dict[str, Any]:
        return {
            "usage_errors": self.usage_errors,
            "suite": vars(self.suite),
            "gpus": self.gpus,
            "collection_failed": self._collection_failed,
        }

    def merge(self, data: dict[str, Any] | None) -> None:
        if data:
            self.usage_errors = sorted({*self.usage_errors, *data["usage_errors"]})
            for name, found in data["suite"].items():
                getattr(self.suite, name).update(found)
            self.gpus |= data["gpus"]
            self._collection_failed |= data["collection_failed"]

    def why_incomplete(self, session: pytest.Session) -> str | None:
        """Why a test that is absent from this survey may still exist."""
        config = session.config
        typed = map(str, config.invocation_params.args)
        if selector := next((arg for arg in typed if arg.startswith(_SELECTING_OPTIONS)), None):
            return f"{selector} leaves out part of the suite"
        if getattr(config.option, "lf", False):
            return "--last-failed leaves out part of the suite"
        if not _covers_the_suite(config):
            return (
                "only part of the suite was collected; run from the root directory, with no paths"
            )
        if self._collection_failed:
            return "collection had errors"
        if not self.suite.collected or session.exitstatus == pytest.ExitCode.INTERRUPTED:
            return "the run was interrupted"
        if not self.gpus:
            return "no GPU was found; --gpumem-simulate prunes a simulated one's baselines"
        return None

    # The hooks, registered only for pruning.

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.suite.nodeids.add(marker.stable_nodeid(item))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collection_failed |= report.failed
        (self.suite.skipped if report.skipped else self.suite.collected).add(report.nodeid)

    def pytest_collection_finish(self) -> None:
        from pytest_gpumem.measure import cards  # imports torch

        simulated = simulator.active() is not None
        self.gpus = {gpu_name([card.name], simulated) for card in cards.visible()}


def _covers_the_suite(config: pytest.Config) -> bool:
    if config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        return True
    given = [(config.invocation_params.dir / arg).resolve() for arg in config.args]
    root = config.rootpath.resolve()
    wanted = [path for pattern in config.getini("testpaths") for path in _expand(root, pattern)]
    return all(any(path.is_relative_to(arg) for arg in given) for path in wanted or [root])


def _expand(root: Path, pattern: str) -> list[Path]:
    return [(root / pattern).resolve()] if (root / pattern).exists() else list(root.glob(pattern))
