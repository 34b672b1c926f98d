"""This module is now `pytest_gpumem.data.sizes`."""

from pytest_gpumem.data.sizes import *  # noqa: F403
