"""The entry point: options, the marker and the fixture.

Every pytest run on the machine imports this, so the rest is imported only once a run needs it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_gpumem.baselines.project import Projects
from pytest_gpumem.config import collection, marker, options
from pytest_gpumem.config.options import settings_key
from pytest_gpumem.hooks import imports, specs

if TYPE_CHECKING:
    from pytest_gpumem.api.fixture import GpuMem
    from pytest_gpumem.hooks.wiring import Wiring

_wiring_key: pytest.StashKey[Wiring] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(specs)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _precede_torch(early_config, early_config.known_args_namespace)
    imports.note_older_blocks(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _marker_help(config))
    options.refuse_moved_root(config)
    config.stash[settings_key] = options.read_settings(config)
    _precede_torch(config, config.option)  # if a conftest loaded us, too late for the above
    if warning := sys.modules.get("pytest_gpumem.simulator.values.warning"):
        config.add_cleanup(warning.keep_stderr())  # pytest is not capturing just now
    if _has_work_whatever_is_collected(config):
        _wiring(config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    # Nobody knows yet whether the run has a measured test, and later it would be too late.
    with imports.noting(collector):
        report = yield
    collection.note(collector, report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    if _has_baselines(config):  # before -m picks by markers
        _wiring(config).mark_recorded(items)
    yield  # other plugins add markers here
    if measured := list(filter(marker.is_measured, items)):
        _wiring(config).add_tests(measured, items)


@pytest.fixture
def gpumem(request: pytest.FixtureRequest) -> GpuMem:
    """Measure this test's GPU memory, with phases, profiles, leak checks and sweeps."""
    __tracebackhide__ = True
    return _wiring(request.config).runner().gpumem(request.node)


def _marker_help(config: pytest.Config) -> str:
    keywords = "..."
    if config.option.markers:  # any other run is spared these imports
        from pytest_gpumem.config import spec

        keywords = spec.KEYWORDS
    return (
        f"{marker.NAME}({keywords}): measure this test's GPU memory, "
        "and compare it with its baseline and the limits given."
    )


def _precede_torch(config: pytest.Config, parsed: object) -> None:
    """The simulator, and a worker's choice of cards, must be in place before torch is imported."""
    spec, value_limit = options.read_simulation(config, parsed)
    if spec is not None or options.WORKER_VARIABLE in os.environ:
        from pytest_gpumem.hooks.wiring import prepare_process

        prepare_process(config, spec, value_limit)


def _has_work_whatever_is_collected(config: pytest.Config) -> bool:
    settings = config.stash[settings_key]
    return bool(
        (settings.strict and not settings.strict_by_ci)
        or settings.update_baselines
        or settings.prune_baselines
        or settings.share_gpus
        or settings.reports
        or config.getoption("dist", "no") != "no"
        or hasattr(config, "workerinput")
        # As it is in a simulated run, and in an isolated test's process.
        or "pytest_gpumem.simulator" in sys.modules
    )


def _has_baselines(config: pytest.Config) -> bool:
    if _wiring_key in config.stash:  # a remote worker's come from the controller
        return True
    projects = Projects(config.rootpath, config.stash[settings_key].baselines, bool(config.inipath))
    collectors = config.stash.get(collection.members_key, {})
    return any(project.has_baselines for project in set(map(projects.of, collectors)))


def _wiring(config: pytest.Config) -> Wiring:
    if _wiring_key not in config.stash:
        from pytest_gpumem.hooks.wiring import Wiring

        config.stash[_wiring_key] = Wiring(config)
        config.pluginmanager.register(config.stash[_wiring_key], "gpumem-wiring")
    return config.stash[_wiring_key]
