"""This module is now `pytest_gpumem.data.results`."""

from pytest_gpumem.data.results import *  # noqa: F403
from pytest_gpumem.data.results import SectionData as Section  # noqa: F401
