"""This module is now `pytest_gpumem.api.sweep`."""

from pytest_gpumem.api.sweep import *  # noqa: F403
