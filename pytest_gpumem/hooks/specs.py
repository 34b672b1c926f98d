"""The hooks that a conftest.py or another plugin can implement."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_gpumem.data.results import Result


def pytest_gpumem_result(config: pytest.Config, result: Result) -> None:
    """Receive a measured test's result, as `--gpumem-json` would save it.

    Called as the run ends, once for each test, in the process that controls the run.
    """


def pytest_gpumem_environment(config: pytest.Config) -> Mapping[str, str] | None:
    """Return more facts to record with baselines, such as a library's version.

    A failure names those that have changed since. Called once in each process that runs tests.
    """


def pytest_gpumem_release(item: pytest.Item) -> None:
    """Drop what a library caches for the test `item`, so that it is no part of its residual.

    Called after a measured test's teardown, in its own process.
    """
