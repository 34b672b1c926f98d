"""This module is now `pytest_gpumem.data.errors`."""

from pytest_gpumem.data.errors import *  # noqa: F403
