"""What collection found. Under xdist only the workers collect, so they send this back."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import pytest

from pytest_gpumem.baselines.checkout import Checkout
from pytest_gpumem.baselines.store import Store
from pytest_gpumem.baselines.suite import CollectedTests, Suite
from pytest_gpumem.config import marker
from pytest_gpumem.config.collection import members_key
from pytest_gpumem.config.spec import spec_of
from pytest_gpumem.hooks.scope import Scope, covers_the_suite

_SELECTING_OPTIONS = ("-k", "-m", "--deselect", "--ignore")


class Survey:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.usage_errors: list[str] = []
        self.workers_paths: dict[str, str] = {}
        """Those of the checkouts of the workers that have ended."""
        self.collected_in = functools.cache(self._collected_in)
        self.selected: list[pytest.Item] = []
        """The tests that will run, if one of them is measured."""
        self.has_tests_to_gate = False
        """Some were selected, or a module that has baselines was skipped."""
        self._has_collected = self._collection_failed = False

    @functools.cached_property
    def suite(self) -> Suite:
        """Made once collection is over, since plugins add markers and change ids until then."""
        by_collector = self._config.stash.get(members_key, {})
        suite = Suite()
        suite.collected = {nodeid for nodeid, found in by_collector.items() if found is not None}
        suite.skipped = by_collector.keys() - suite.collected
        members = (node for found in by_collector.values() for node in found or ())
        for node in dict.fromkeys([*members, *self.selected]):
            if not isinstance(node, pytest.Item):
                suite.nodeids.add(node.nodeid)
                continue
            suite.nodeids.add(marker.stable_nodeid(node))
            if marker.is_measured(node):
                with contextlib.suppress(pytest.UsageError):  # a deselected test's faulty marker
                    nodeid, _, _, model, quant = spec_of(node).identity
                    suite.measured[nodeid] = model, quant
        return suite

    def _collected_in(self, store: Store) -> CollectedTests:
        return CollectedTests(self.suite, store.project)

    def scope(self) -> Scope:
        return Scope(self._config, self.suite.collected)

    def to_data(self, checkout: Checkout) -> dict[str, Any]:
        # Most runs under xdist measure nothing, and are spared the sending of every node id.
        is_needed = self.selected or self._has_collected
        return {
            "usage_errors": self.usage_errors,
            "suite": vars(self.suite) if is_needed else {},
            "checkout": checkout.paths,
            "has_tests_to_gate": self.has_tests_to_gate,
            "has_collected": self._has_collected,
            "collection_failed": self._collection_failed,
        }

    def merge(self, data: dict[str, Any] | None) -> None:
        if data:
            self.usage_errors = sorted({*self.usage_errors, *data["usage_errors"]})
            for name, found in data["suite"].items():
                getattr(self.suite, name).update(found)
            self.workers_paths |= data["checkout"]
            self.has_tests_to_gate |= data["has_tests_to_gate"]
            self._has_collected |= data["has_collected"]
            self._collection_failed |= data["collection_failed"]

    def why_incomplete(self, session: pytest.Session) -> str | None:
        """Why a test that is absent from this survey may still exist."""
        config = session.config
        typed = map(str, config.invocation_params.args)
        if selector := next((arg for arg in typed if arg.startswith(_SELECTING_OPTIONS)), None):
            return f"{selector} leaves out part of the suite"
        if getattr(config.option, "lf", False):
            return "--last-failed leaves out part of the suite"
        if not covers_the_suite(config):
            return (
                "only part of the suite was collected; run from the root directory, with no paths"
            )
        if self._collection_failed:
            return "collection had errors"
        if not self._has_collected or session.exitstatus == pytest.ExitCode.INTERRUPTED:
            return "the run was interrupted"
        return None

    # Registered only for pruning.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._has_collected = True
        self._collection_failed |= report.failed
