"""Committed figures: where they live, how they are read, and how they are updated."""

from pytest_gpumem.baselines.checkout import Checkout
from pytest_gpumem.baselines.store import BaselineError, Store
from pytest_gpumem.baselines.suite import Suite
from pytest_gpumem.baselines.update import Changes, accept, drop_stale_rows, prune, update

__all__ = [
    "BaselineError",
    "Changes",
    "Checkout",
    "Store",
    "Suite",
    "accept",
    "drop_stale_rows",
    "prune",
    "update",
]
