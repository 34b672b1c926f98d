"""Fetches what the judge needs besides an attempt: its baseline, and the run's policy."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.baselines.entries import GROUPS, Entry, has_older_rules
from pytest_gpumem.baselines.layout import SUFFIX, gpu_name, module_of
from pytest_gpumem.baselines.renames import Predecessor, find_predecessors
from pytest_gpumem.baselines.store import BaselineError, Store
from pytest_gpumem.checks.sharing.known import SharedState, has_state
from pytest_gpumem.config.options import Settings
from pytest_gpumem.config.stores import Stores
from pytest_gpumem.data.secrets import without_secrets
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.hooks import against
from pytest_gpumem.hooks.survey import Survey
from pytest_gpumem.judge.attempt import Attempt, Baseline, Policy, filing_of
from pytest_gpumem.measure import environment

# Real GPUs load kernels lazily, outside torch's allocator. Not yet calibrated on hardware.
_REAL_NON_TORCH_ALLOWANCE = 128 * MiB


class Judging:
    def __init__(
        self, config: pytest.Config, settings: Settings, stores: Stores, survey: Survey
    ) -> None:
        self._config = config
        self._settings = settings
        self.stores = stores
        self._survey = survey
        self._shared = functools.cache(self._read_shared)
        self._predecessors = functools.cache(self._find_predecessors)

    @property
    def non_torch_allowance(self) -> int:
        if self._settings.non_torch_allowance is not None:
            return self._settings.non_torch_allowance
        return 0 if simulator.active() else _REAL_NON_TORCH_ALLOWANCE

    @functools.cached_property
    def policy(self) -> Policy:
        """Made at the first measured test, by when torch has been imported."""
        allowance = self.non_torch_allowance
        facts = environment.describe() | environment.further(self._settings.libraries)
        for more in self._config.hook.pytest_gpumem_environment(config=self._config):
            facts |= {str(name): without_secrets(str(value)) for name, value in more.items()}
        settings = self._settings
        return Policy(
            settings.strict,
            settings.update_baselines,
            allowance,
            facts,
            settings.complete,
            settings.strict_by_ci,
            on_real_card=not simulator.active(),
        )

    @functools.cached_property
    def test_ids(self) -> str:
        return "\n".join(self._survey.suite.nodeids) if self._survey.selected else ""

    def shared_state_on(self, device: int, nodeid: str) -> SharedState:
        from pytest_gpumem.measure.cuda import cards  # it imports torch

        if self._settings.update_baselines:
            return SharedState()
        gpu = gpu_name([cards.visible()[device].name], simulator.active() is not None)
        return self._shared(
            self.stores.of(nodeid), self._settings.against or gpu, bool(self._survey.selected)
        )

    def baseline_of(self, attempt: Attempt, simulator_notes: Iterable[str] = ()) -> Baseline:
        filing = filing_of(attempt, simulated=simulator.active() is not None)
        if not filing.gpu or self._settings.update_baselines:
            return Baseline(filing)
        gpu, not_comparable = self._settings.against or filing.gpu, {}
        if against.is_across_simulation(filing.gpu, gpu):
            not_comparable = against.unmodelled_figures(attempt, simulator_notes)
            not_comparable["non_torch"] = against.NON_TORCH_DIFFERS
        if gpu != filing.gpu:
            filing = filing._replace(against=gpu)
        nodeid, _, _, model, quant = attempt.identity
        store = self.stores.of(nodeid)
        file, stored_id = store.project.place_of(nodeid, model, quant, gpu)
        try:
            entries = store.entries(file, stored_id)
        except BaselineError as error:
            return Baseline(filing, damage=str(error))
        entries = {cards: self._with_local_names(e, attempt, store) for cards, e in entries.items()}
        shared = self._shared(store, gpu, bool(self._survey.selected))
        is_new = not entries and attempt.kind == "test" and self._survey.selected
        former = self._predecessors(store, gpu).get(stored_id, ()) if is_new else ()
        return Baseline(
            filing,
            f"{store.folder.name}/{file}{SUFFIX}",
            entries,
            shared=shared,
            predecessors=former,
            project_has_any=store.has_baselines,
            not_comparable=not_comparable,
        )

    def was_imported_in_a_recording(self, path: str, gpu: str) -> bool:
        store = self.stores.of(path)
        module = store.project.id_of(path)
        return any(
            not ("kind" in entry or has_older_rules(entry))
            for (_, nodeid), entries in store.tests_on(self._settings.against or gpu).items()
            if module_of(nodeid) == module
            for entry in entries.values()
        )

    def _find_predecessors(self, store: Store, gpu: str) -> dict[str, list[Predecessor]]:
        return find_predecessors(store, self._survey.collected_in(store), gpu)

    def _read_shared(self, store: Store, gpu: str, has_collected: bool) -> SharedState:
        """Which tests are gone is known only once collection is over."""
        current: list[Entry] = []
        unused: list[Entry] = []
        for (file, nodeid), by_count in store.tests_on(gpu).items():
            for entry in filter(has_state, by_count.values()):
                fate = has_collected and self._survey.collected_in(store).fate(file, nodeid, entry)
                (current if fate in (False, "in use") else unused).append(entry)
        return SharedState(current, unused)

    def _with_local_names(self, entry: Entry, attempt: Attempt, store: Store) -> Entry:
        """With the names that this checkout gives its sections, and this run's list of libraries.

        As a rule it is the same object, by which the judge knows what it has examined before.
        """
        then = entry.get("environment", {})
        facts = environment.comparable(then, self.policy.environment, self._settings.libraries)
        changes: Entry = {} if facts == then else {"environment": facts}
        names = (section.id.name for section in attempt.sections)
        local = {
            key: name for name in names if (key := store.project.checkout.portable(name)) != name
        }
        for group in entry.keys() & GROUPS.values() if local else ():
            changes[group] = {local.get(name, name): found for name, found in entry[group].items()}
        return entry | changes if changes else entry
