"""The pytest plugin that picks a suite's tests, shuffles them and keeps them offline."""

from __future__ import annotations

import functools
import json
import random
import re
import socket
import sys
import types
from pathlib import Path

import pytest

from adoption_trial.suites import SUITES


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--suite", choices=SUITES)
    parser.addoption("--only", type=str, help="Run the tests that this JSON list names.")
    parser.addoption("--shuffle", type=int, help="Run in the order that this seed gives.")


def pytest_configure() -> None:
    """Some tests override HF_HUB_OFFLINE, and some download without the hub."""
    look_up = socket.getaddrinfo

    def only_this_machine(host, *arguments, **keywords):
        if host not in (None, "localhost", "127.0.0.1", "::1"):
            raise socket.gaierror(f"the trial runs offline, and {host} was asked for")
        return look_up(host, *arguments, **keywords)

    socket.getaddrinfo = only_this_machine


def pytest_collection(session: pytest.Session) -> None:
    """peft's test helpers import two large libraries that the chosen tests never call."""
    if session.config.option.suite != "peft" or session.config.pluginmanager.has_plugin("dsession"):
        return
    import accelerate.test_utils.testing  # noqa: F401 - these look for the real ones
    import peft  # noqa: F401

    unused = {"diffusers": "StableDiffusionPipeline", "datasets": "load_dataset"}
    for module, name in unused.items():
        sys.modules[module] = types.ModuleType(module)
        setattr(sys.modules[module], name, type(name, (), {}))
    __import__("tests.testing_common")
    for module in unused:
        del sys.modules[module]


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> list | None:
    """Making the tens of thousands of tests that are not wanted takes longer than a short run."""
    only = collector.config.option.only
    return [] if only and name.startswith("test") and name not in _functions_in(only) else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    option, suite = config.option, SUITES[config.option.suite]
    if option.only:
        names = json.loads(Path(option.only).read_text())
    else:
        names = sorted(item.nodeid for item in items if re.search(suite.keep, item.nodeid))
        names = [name for name in names if not re.search(suite.drop, name)]
        names = random.Random(0).sample(names, suite.sample or len(names))
    chosen = set(names)
    items[:] = [item for item in items if item.nodeid in chosen]
    if option.shuffle is not None:
        random.Random(option.shuffle).shuffle(items)


@functools.cache
def _functions_in(path: str) -> set[str]:
    names = json.loads(Path(path).read_text())
    return {name.partition("[")[0].rpartition("::")[2] for name in names}
