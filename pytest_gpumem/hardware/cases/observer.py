"""A pytest plugin that saves what the results file lacks: the cases' facts, errors and skips."""

from __future__ import annotations

import json
from typing import Any, NoReturn

import pytest

Facts = dict[str, Any]


class Observer:
    def __init__(self) -> None:
        self.facts: Facts = {}
        self.error: str | None = None
        self.skipped: str | None = None
        self.on_purpose = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and not self.error:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.error = (crash.message if crash else report.longreprtext).strip().split("\n")[0]
        elif report.skipped and isinstance(report.longrepr, tuple):
            self.skipped = report.longrepr[2].removeprefix("Skipped: ")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not hasattr(session.config, "workerinput"):
            (session.config.rootpath / "observed.json").write_text(json.dumps(vars(self)))

    def skip(self, reason: str) -> NoReturn:
        """Skip the step. Any other skip is the plugin's, which could not measure: a failure."""
        self.on_purpose = True
        pytest.skip(reason)


_key: pytest.StashKey[Observer] = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_key] = Observer()
    config.pluginmanager.register(config.stash[_key])


@pytest.fixture
def observer(pytestconfig: pytest.Config) -> Observer:
    return pytestconfig.stash[_key]


@pytest.fixture
def facts(observer: Observer) -> Facts:
    return observer.facts
