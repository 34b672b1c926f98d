"""This module is now `pytest_gpumem.data.jsonfile`."""

from pytest_gpumem.data.jsonfile import *  # noqa: F403
