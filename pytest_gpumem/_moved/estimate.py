"""This module is now `pytest_gpumem.data.estimate`."""

from pytest_gpumem.data.estimate import *  # noqa: F403
