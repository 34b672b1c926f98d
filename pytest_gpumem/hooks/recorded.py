"""Finds the collected tests that have a baseline, so that losing a marker switches no gate off."""

from __future__ import annotations

import functools

import pytest

from pytest_gpumem.baselines.layout import file_of, module_of
from pytest_gpumem.baselines.store import Store
from pytest_gpumem.config import marker
from pytest_gpumem.config.stores import Stores


class Recorded:
    """On any card: which one this machine has is not known until torch is imported."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._by_module = functools.cache(_tests_by_module)

    def has_test(self, item: pytest.Item) -> bool:
        store = self._stores.of(item.nodeid)
        if store.project.id_of(module := module_of(item.nodeid)) in self._by_module(store):
            stored = store.project.checkout.portable(
                store.project.id_of(marker.stable_nodeid(item))
            )
            if stored in self._by_module(store)[module_of(stored)]:
                return True
        return bool(store.damage) and _may_be_in_a_damaged_file(store, module)

    def has_module(self, nodeid: str) -> bool:
        store = self._stores.of(nodeid)
        return store.project.id_of(nodeid) in self._by_module(store)


def _tests_by_module(store: Store) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for gpu in store.cards() if store.has_baselines else ():
        for (_, nodeid), entries in store.tests_on(gpu).items():
            if any("kind" not in entry for entry in entries.values()):
                found.setdefault(module_of(nodeid), set()).add(nodeid)
    return found


def _may_be_in_a_damaged_file(store: Store, module: str) -> bool:
    """Measuring it is what reports the damage."""
    folder = file_of(store.project.id_of(module), None, None, "_").split("/")[0]
    return any(path.startswith(f"{folder}/") for path in store.damage)
