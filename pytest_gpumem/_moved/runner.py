"""This module is now `pytest_gpumem.hooks.runner`."""

from pytest_gpumem.hooks.runner import *  # noqa: F403
