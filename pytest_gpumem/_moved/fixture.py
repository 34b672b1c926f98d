"""This module is now `pytest_gpumem.api.fixture`."""

from pytest_gpumem.api.fixture import *  # noqa: F403
