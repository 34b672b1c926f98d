"""At the end of a run, holds one project's tests against its baselines, and changes those."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import starmap
from pathlib import Path
from typing import cast

from pytest_gpumem.baselines.checkout import Checkout
from pytest_gpumem.baselines.entries import Entry, count_key, subject_of
from pytest_gpumem.baselines.layout import OF_TRACES, Key, file_of, gpu_name, gpu_of, module_of
from pytest_gpumem.baselines.renames import Renames, find_predecessors, find_renames
from pytest_gpumem.baselines.rivals import lost_capacity, outgrown
from pytest_gpumem.baselines.store import Store
from pytest_gpumem.baselines.update import Changes, update
from pytest_gpumem.config.options import Settings
from pytest_gpumem.data.results import Result, UnusedData, card_compared
from pytest_gpumem.data.sizes import Allowance
from pytest_gpumem.hooks.survey import Survey
from pytest_gpumem.judge.explain import environment_changes
from pytest_gpumem.measure import environment
from pytest_gpumem.report import overview, upkeep
from pytest_gpumem.report.markup import one_line
from pytest_gpumem.simulator import catalogue


class Upkeep:
    """Make it before any baseline is changed."""

    def __init__(
        self, tests: list[Result], settings: Settings, survey: Survey, store: Store, pruning: bool
    ) -> None:
        self._settings, self._store, self._survey = settings, store, survey
        self._pruning, self._collected = pruning, survey.collected_in(store)
        self.checkout = Checkout(survey.workers_paths | store.project.checkout.paths)
        self._tests = tests
        self._stored = [self.checkout.portable_result(t | {"gpu": card_compared(t)}) for t in tests]
        self._tolerance = cast("Allowance | None", settings.default_keywords.get("tolerance"))
        suspects = [t for t in self._stored if settings.update_baselines or _lacks_a_record(t)]
        self._renames = Renames()
        if suspects or pruning:
            self._renames = find_renames(suspects, store, self._collected, pruning)

    def noted_tests(self) -> list[Result]:
        return upkeep.with_renames(self._tests, self._renames, self._tolerance)

    def messages(self, everything: bool) -> tuple[list[str], list[str]]:
        """Those of renamed work that grew, and the rest."""
        updating = self._settings.update_baselines
        grown, others = upkeep.rename_lines(self._renames, self._tolerance, everything)
        cards = [] if updating or self._settings.against else self._other_cards()
        advice = upkeep.rename_advice(self._renames, updating, self._pruning)
        damage = () if updating else self._store.damage.items()
        traces = [f"traces left out: {why}" for path, why in damage if path.endswith(OF_TRACES)]
        return grown, [*cards, *others, *advice, *traces]

    def change_baselines(self, ran_whole: set[str], changes: Changes) -> None:
        """`ran_whole` has the tests and files whose rows go if they no longer leave memory."""
        ran, cards = set(map(self.stored_id, ran_whole)), overview.cards(self._stored)

        def is_unused(key: Key, entry: Entry) -> bool:
            if "kind" in entry and gpu_of(key.file) in cards and subject_of(key.nodeid) in ran:
                return True
            return self._pruning and self._may_be_pruned(key.file, key.nodeid, entry)

        to_record = self._stored if self._settings.update_baselines else []
        if to_record or self._store.paths:
            update(to_record, self._store, changes, is_unused)
        if self._pruning:
            changes.errors += [
                why for why in self._store.damage.values() if why not in changes.errors
            ]

    def unused(self, top: Path) -> list[UnusedData]:
        """What pruning would drop, on any card, as far as this run's paths reach. With them are
        the entries of tests that now have baseline=False, which also fail a complete run."""
        project, scope = self._store.project, self._survey.scope()
        predecessors = cache(partial(find_predecessors, self._store, self._collected))
        opted_out = {
            (file_of(test["nodeid"], test["model"], test["quant"], test["gpu"]), test["nodeid"])
            for test in self._stored
            if test["gpu"] and test["kind"] == "test" and test["recordable"]
            if not any(each["in_baselines"] for each in (test, *test["phases"], *test["fixtures"]))
        }
        # The old name's entry is all that still gates a renamed test which could not be recorded.
        still_needed = {
            old.name
            for test in self._stored
            if test["gpu"] and test["kind"] == "test" and not test["recordable"]
            for old in predecessors(test["gpu"]).get(test["nodeid"], ())
        }
        return [
            {"project": project_name(self._store, top), "file": file, "baseline_id": nodeid}
            for gpu in self._store.cards()
            for (file, nodeid), entries in self._store.tests_on(gpu).items()
            if (file, nodeid) in opted_out
            or (
                self._may_be_pruned(file, nodeid, next(iter(entries.values())))
                and scope.has(project.root / module_of(nodeid), nodeid)
                and nodeid not in still_needed
            )
        ]

    def _may_be_pruned(self, file: str, nodeid: str, entry: Entry) -> bool:
        fate = self._collected.fate(file, nodeid, entry)
        is_renamed = (file.rpartition("/")[0], nodeid) in self._renames.replaced
        return fate == "gone" or (fate != "in use" and (is_renamed or self._settings.prune_cases))

    def stored_id(self, nodeid: str) -> str:
        return self.checkout.portable(self._store.project.id_of(nodeid))

    def recorded(self) -> set[str]:
        """Those of the collected tests that have a baseline on a card of this run's."""
        tests = (test for gpu in overview.cards(self._stored) for test in self._store.tests_on(gpu))
        stored, suite = {nodeid for _, nodeid in tests}, self._survey.suite
        skipped = {self.stored_id(module): module for module in suite.skipped}
        in_skipped = (
            skipped[module] + nodeid.removeprefix(module)
            for nodeid in stored
            if (module := module_of(nodeid)) in skipped and not nodeid.endswith(")")
        )
        return {nodeid for nodeid in suite.nodeids if self.stored_id(nodeid) in stored}.union(
            in_skipped
        )

    def gone(self, prune_options: list[str], everything: bool) -> tuple[list[str], list[str]]:
        """The errors and the messages about recorded tests that this run did not collect."""
        settings, project, scope = self._settings, self._store.project, self._survey.scope()
        by_fate: defaultdict[str, set[str]] = defaultdict(set)
        for gpu in () if self._pruning else overview.cards(self._stored):
            for (file, nodeid), entries in self._store.tests_on(gpu).items():
                fate = self._collected.fate(file, nodeid, next(iter(entries.values())))
                if fate != "in use" and scope.has(project.root / module_of(nodeid), nodeid):
                    by_fate[fate].add(nodeid)
        cases = upkeep.other_cases_lines(sorted(by_fate["not generated"])) * everything
        if not settings.complete or settings.report_only or settings.update_baselines:
            untold = sorted(by_fate["gone"] - self._renames.named)
            return [], upkeep.gone_lines(untold, prune_options, everything) + cases
        lines = upkeep.gone_lines(sorted(by_fate["gone"]), prune_options, everything)
        return [f"--gpumem-complete: {line}" for line in lines], cases

    def missing_libraries(self) -> list[str]:
        """Going by the results, since a worker may have other packages than this process."""
        recorded = [test["environment"] for test in self._tests if test["recordable"]]
        if not (self._settings.update_baselines and recorded):
            return []
        absent = environment.NOT_INSTALLED
        missing = [
            name
            for name in dict.fromkeys(self._settings.libraries)
            if all(facts.get(name, absent) == absent for facts in recorded)
        ]
        return [upkeep.missing_libraries(missing)] if missing else []

    def to_record_again(self) -> list[str]:
        if self._settings.update_baselines:
            return []
        marked = [test["nodeid"] for test in self._stored if self._entry(test).get("record_again")]
        return [upkeep.to_record_again(marked)] if marked else []

    def rename_errors(self) -> list[str]:
        """No one test can be blamed, where it is not known which had which name."""
        if self._settings.update_baselines or all(pair.likely for pair in self._renames.pairs):
            return []
        groups = outgrown(self._stored, self._store, self._collected)
        losses = lost_capacity(self._stored, self._store, self._collected)
        errors = [*starmap(upkeep.outgrown, groups), *starmap(upkeep.lost_capacity, losses)]
        return list(map(one_line, errors))

    def row_errors(self) -> Iterator[str]:
        """No test fails for what an import or an unmarked test left, so the run does."""
        for row, stored in zip(self._tests, self._stored, strict=True):
            if row["kind"] != "test" and row["outcome"] == "failed":
                then, now = self._entry(stored).get("environment", {}), row["environment"]
                then = environment.comparable(then, now, self._settings.libraries)
                lines = [failure["message"] for failure in row["failures"]]
                if changes := environment_changes(then, now):
                    lines.append(f"Hint: since the baseline was recorded, {changes}.")
                yield f"{row['nodeid']}: " + "\n".join(lines)

    def _entries(self, test: Result, gpu: str) -> dict[str, Entry]:
        file = file_of(test["nodeid"], test["model"], test["quant"], gpu)
        return self._store.tests_on(gpu).get((file, test["nodeid"]), {})

    def _entry(self, test: Result) -> Entry:
        entries = self._entries(test, test["gpu"]) if test["gpu"] else {}
        return entries.get(count_key(test["gpus_used"], test["world_size"]), {})

    def _other_cards(self) -> Iterator[str]:
        lacking: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
        for test in self._stored:
            if test["verdict"] == "no baseline" and test["gpu"]:
                cards = [gpu for gpu in self._store.cards() if self._entries(test, gpu)]
                if cards and test["gpu"] not in cards:
                    lacking[test["gpu"]][test["nodeid"]] = cards
        for gpu, tests in lacking.items():
            specs = {gpu_name([catalogue.find_card(n).name], True): n for n in catalogue.names()}
            others = sorted({card for cards in tests.values() for card in cards})
            yield upkeep.other_cards(gpu, list(tests), {card: specs.get(card) for card in others})


def project_name(store: Store, top: Path) -> str:
    return os.path.relpath(store.project.root, top).replace(os.sep, "/")


def _lacks_a_record(test: Result) -> bool:
    sections = (test, *test["phases"], *test["fixtures"])
    return any(section["in_baselines"] and not section["baseline"] for section in sections)
