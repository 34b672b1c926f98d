"""Registers the other plugins that this process needs. Imports no torch."""

from __future__ import annotations

import dataclasses
import logging
from functools import partial

import pytest

from pytest_gpumem import parallel
from pytest_gpumem.config import marker
from pytest_gpumem.config.collection import members_key
from pytest_gpumem.config.options import settings_key
from pytest_gpumem.config.spec import spec_of
from pytest_gpumem.config.stores import Stores
from pytest_gpumem.data.log import log
from pytest_gpumem.hooks import against, simulating
from pytest_gpumem.hooks.controller import Controller
from pytest_gpumem.hooks.instruments import Instruments
from pytest_gpumem.hooks.judging import Judging
from pytest_gpumem.hooks.left_behind import LeftBehind
from pytest_gpumem.hooks.recorded import Recorded
from pytest_gpumem.hooks.runner import Runner
from pytest_gpumem.hooks.surroundings import FreshFixtures
from pytest_gpumem.hooks.survey import Survey
from pytest_gpumem.hooks.teardowns import Teardowns


def prepare_process(config: pytest.Config, simulate: str | None, value_limit: int | None) -> None:
    parallel.start_worker(config)
    if simulate is not None:
        simulating.start(config, simulate, value_limit)


class Wiring:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        self._survey = Survey(config)
        self._settings = parallel.with_controllers_flags(config.stash[settings_key], config)
        if card := self._settings.against:
            self._settings = dataclasses.replace(self._settings, against=against.card_named(card))
        config.stash[settings_key] = self._settings
        if self._settings.debug:
            config.add_cleanup(partial(log.setLevel, log.level))
            log.setLevel(logging.DEBUG)
        sent = parallel.from_controller(config).get("gpumem_baselines", {})
        self._stores = Stores(config, self._settings.baselines, sent)
        if self._settings.prune_baselines:
            config.pluginmanager.register(self._survey, "gpumem-survey")
        if not (self._is_worker or parallel.is_isolated_process(config)):
            controller = Controller(config, self._settings, self._survey, self._stores)
            config.pluginmanager.register(controller, "gpumem-controller")
            parallel.register_for_controller(config, controller)

    def mark_recorded(self, items: list[pytest.Item]) -> None:
        recorded, option = Recorded(self._stores), self._config.option
        for item in items:
            if not marker.is_measured(item) and recorded.has_test(item):
                item.add_marker(marker.NAME)
        # Under these, nobody can say whether a skipped module's tests would have been selected.
        if not (option.keyword or option.markexpr or getattr(option, "lf", False)):
            collectors = self._config.stash.get(members_key, {}).items()
            skipped = (nodeid for nodeid, members in collectors if members is None)
            self._survey.has_tests_to_gate |= any(map(recorded.has_module, skipped))

    def add_tests(self, measured: list[pytest.Item], items: list[pytest.Item]) -> None:
        """`items` is all that will run, and is emptied if a marker is not valid."""
        try:
            for item in measured:
                spec_of(item)
                self._stores.require_inside_root(item)
            if card := self._settings.against:
                against.require_baselines(card, {self._stores.of(t.nodeid) for t in measured})
        except pytest.UsageError as error:
            if not self._is_worker:
                raise
            # A worker that raises here only crashes; the controller can say why.
            self._survey.usage_errors.append(str(error))
            items.clear()
            return
        self._survey.selected, self._survey.has_tests_to_gate = list(items), True
        self.runner()
        parallel.register_for_tests(self._config, measured, self._stores)

    def runner(self) -> Runner:
        plugins = self._config.pluginmanager
        runner: Runner | None = plugins.get_plugin("gpumem-runner")
        if runner is None:
            config, settings = self._config, self._settings
            judging = Judging(config, settings, self._stores, self._survey)
            tools = Instruments(config, settings, judging), judging
            plugins.register(runner := Runner(config, settings, *tools), "gpumem-runner")
            plugins.register(LeftBehind(config, settings, *tools), "gpumem-left-behind")
            plugins.register(Teardowns(settings, *tools), "gpumem-teardowns")
            plugins.register(FreshFixtures(), "gpumem-fresh-fixtures")
        return runner

    def pytest_sessionfinish(self) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["gpumem_survey"] = self._survey.to_data(
                self._stores.of("").project.checkout
            )
