"""Holds each section of an attempt to its keywords and its baseline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_gpumem.baselines.entries import Entry, Record, count_key, find_record, has_older_rules
from pytest_gpumem.checks.baseline import check_baseline
from pytest_gpumem.checks.capacity import check_capacities
from pytest_gpumem.checks.escapes import check_escapes
from pytest_gpumem.checks.failure import NOTHING, Failure, Findings, combined, failed
from pytest_gpumem.checks.giving_back import check_giving_back
from pytest_gpumem.checks.section import (
    WHOLE_TEST,
    Circumstances,
    Section,
    SectionId,
    WorkspaceMove,
)
from pytest_gpumem.checks.sharing.change import (
    UNCHANGED,
    StateChange,
    by_holder,
    check_left,
    check_released,
    may_borrow,
    state_change,
)
from pytest_gpumem.checks.table import check_keywords
from pytest_gpumem.data.environment import takes_workspace_per_operation
from pytest_gpumem.data.figures import FIGURES, KNOWN_BEFORE_TEARDOWN
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.wording import GAINS, RAN_OUT
from pytest_gpumem.judge.attempt import Attempt, Baseline, Policy
from pytest_gpumem.judge.explain import explained
from pytest_gpumem.judge.predecessors import (
    Substitute,
    on_as_many_cards,
    substitute_entry,
    substitute_records,
)


class Examined(NamedTuple):
    by_keywords: Findings = NOTHING
    by_baseline: Findings = NOTHING
    record: Record | None = None
    change: StateChange = UNCHANGED
    needs_no_record: bool = False
    """It is a fixture that did nothing but build what another's baseline has."""
    not_compared: Collection[str] = ()
    """The figures of its record that say nothing about this card."""


@dataclass(frozen=True)
class Examination:
    entry: Entry | None
    """The test's baseline, which may be empty; None if none was to be compared."""
    sections: Mapping[SectionId, Examined]
    final: bool = True
    """False if shared state kept its phases from being compared."""


def examine(
    attempt: Attempt,
    baseline: Baseline,
    policy: Policy,
    *,
    torn_down: bool,
    earlier: Examination | None = None,
) -> Examination:
    """Sections that the `earlier` examination settled are not examined again."""
    entry = entry_for(baseline, policy) if attempt.is_measured_whole else None
    examiner = Examiner(attempt, baseline, policy, {} if entry is None else entry, torn_down)
    settled = earlier and earlier.final and earlier.entry is entry and not examiner.has_state
    known = dict(earlier.sections) if earlier and settled else {}
    known.pop(WHOLE_TEST, None)
    sections = {}
    for section in attempt.sections:
        if section is attempt.test and not attempt.is_measured_whole:
            continue
        sections[section.id] = known.get(section.id) or examiner.examine(section)
    return Examination(entry, sections, final=not examiner.must_wait)


def entry_for(baseline: Baseline, policy: Policy) -> Entry | None:
    if policy.updating or baseline.damage or not baseline.filing.gpu:
        return None
    return baseline.entries.get(
        count_key(baseline.filing.gpus_used, baseline.filing.world_size), _NO_ENTRY
    )


_NO_ENTRY: Entry = {}


class Examiner:
    def __init__(
        self, attempt: Attempt, baseline: Baseline, policy: Policy, entry: Entry, torn_down: bool
    ) -> None:
        self._attempt, self._baseline, self._policy = attempt, baseline, policy
        self._torn_down = torn_down
        self._substitute = substitute_entry(baseline) if entry is _NO_ENTRY else None
        self._entry = entry = self._substitute.record if self._substitute else entry
        self._substitutes = substitute_records(attempt, entry) if entry else {}
        self._workspace_moved = _workspace_move(entry.get("environment", {}), policy.environment)
        measurement, record = attempt.test.measurement, find_record(entry, *WHOLE_TEST) or {}
        self._of_test = state_change(measurement, record, baseline.shared)
        self.has_state = self._of_test is not UNCHANGED
        self.must_wait = not torn_down and may_borrow(measurement, record, baseline.shared)
        """Only teardown will show whether what it has built is another's shared state."""

    def examine(self, section: Section) -> Examined:
        is_unfinished = section is self._attempt.test and not self._torn_down
        circumstances = Circumstances(
            KNOWN_BEFORE_TEARDOWN if is_unfinished else FIGURES,
            self._attempt.gpus,
            self._policy.non_torch_allowance,
            self._workspace_moved,
            self._policy.on_real_card,
            has_older_rules(self._entry),
            gaps_found=self._attempt.test.measurement.found.get("reserved", 0),
        )
        record = find_record(self._entry, *section.id) if section.wants_baseline else None
        substitutes = [s for s in (self._substitute, self._substitutes.get(section.id)) if s]
        own = None if substitutes else record
        by_keywords = explained(check_keywords(section, circumstances), section.measurement, own)
        if section.id in self._substitutes:
            record = self._substitutes[section.id].record
        if record is None:
            return Examined(by_keywords)
        if self._substitute:
            record = on_as_many_cards(record, section, max(self._baseline.filing.gpus_used, 1))
        change = self._change(section, record)
        if self.must_wait and section.id.kind != "fixture":
            return Examined(by_keywords, record=own)
        compared = self._compare(section, record, circumstances, change)
        compared = explained(compared, section.measurement, record, change)
        if not substitutes:
            left_out = tuple(self._baseline.not_comparable)
            return Examined(by_keywords, compared, record, change, not_compared=left_out)
        compared = _against_substitutes(compared, substitutes)
        only_borrows = section.id.kind == "fixture" and change.borrowed and not compared.failures
        return Examined(
            by_keywords, compared, None, change, bool(only_borrows and not self._substitute)
        )

    def _change(self, section: Section, record: Record) -> StateChange:
        measurement, shared = section.measurement, self._baseline.shared
        if section.id.kind == "fixture":
            return state_change(measurement, record, shared)
        change = self._of_test
        if section.id.kind == "phase":
            change = state_change(
                measurement, record, shared, (self._attempt.test.measurement, change)
            )
        # Until teardown nothing counts as left, so all that it built would seem inherited.
        return change if self._torn_down else replace(change, inherited_by_holder={})

    def _compare(
        self, section: Section, record: Record, circumstances: Circumstances, change: StateChange
    ) -> Findings:
        if left_out := self._baseline.not_comparable:
            comparable = [name for name in circumstances.figures if name not in left_out]
            circumstances = circumstances._replace(figures=comparable)
        found = [figures := check_baseline(section, record, circumstances, change)]
        if not any(failure.code in RAN_OUT for failure in figures.failures):
            found.append(check_escapes(section, record, circumstances, change))
            found.append(check_giving_back(section, record, circumstances))
            # First, since a server's other figures only follow from it.
            found.insert(0, check_capacities(section, record, circumstances, change))
        if self._baseline.filing.against:
            found = list(map(_without_gains, found))
        if section.id.is_teardown:
            found.append(check_released(section, record))
        if change is UNCHANGED or section.id.kind == "phase":
            return combined(found)
        residual_failed = any(failure.figure == "residual" for failure in figures.failures)
        knows_blocks = record.get("migrated_from") != 1
        if knows_blocks and "residual" in circumstances.figures and not residual_failed:
            found.append(check_left(section, record, change, self._attempt.borrowers))
        hints = []
        if residual_failed and change.unexplained:
            hints.append(Note("in_no_baseline", blocks=by_holder(change.unexplained)))
        if change.borrowed:
            built = by_holder(change.borrowed)
            found.append(Findings(notes=[Note("built_for_another", blocks=built)]))
            hints.append(Note("built_first", blocks=built))
        if change.inherited_by_holder:
            hints.append(Note("found_built", size=change.inherited))
        findings = combined(found)
        failures = [
            replace(failure, hints=(*failure.hints, *hints)) for failure in findings.failures
        ]
        return replace(findings, failures=failures)


def _without_gains(findings: Findings) -> Findings:
    """Doing better than another card did is no gain that could be recorded."""
    rest = [note for note in findings.incomplete if note.code not in GAINS]
    return replace(findings, incomplete=rest) if findings.incomplete else findings


def _against_substitutes(compared: Findings, substitutes: list[Substitute]) -> Findings:
    """The section still has no baseline of its own, so nothing but a failure counts."""
    is_same_work = all(each.is_same_work for each in substitutes)
    reasons = [each.why for each in substitutes]
    failures = [
        replace(failure, hints=(*reasons, *failure.hints))
        for failure in compared.failures
        if is_same_work or failure.is_a_rise
    ]
    return failed(*failures) if failures else NOTHING


def _workspace_move(then: Mapping[str, str], now: Mapping[str, str]) -> WorkspaceMove | None:
    if then == now or takes_workspace_per_operation(then) == takes_workspace_per_operation(now):
        return None
    return "now per operation" if takes_workspace_per_operation(now) else "now kept"


def findings_by_keywords(attempt: Attempt, examination: Examination) -> Iterator[Findings]:
    """Those of the phases. An estimate that misses at many points of a sweep fails once."""
    points: defaultdict[str, int] = defaultdict(int)
    misses: defaultdict[str, list[Failure]] = defaultdict(list)
    for phase in attempt.phases:
        findings = examination.sections[phase.id].by_keywords
        if phase.sweep:
            points[phase.sweep] += 1
            misses[phase.sweep] += [f for f in findings.failures if f.check == "estimate"]
            others = [f for f in findings.failures if f.check != "estimate"]
            findings = replace(findings, failures=others)
        yield findings
    for sweep, missed in misses.items():
        if missed:
            worst = max(missed, key=lambda failure: failure.excess)
            count = len({failure.section for failure in missed})
            cause = Note("misses_in_sweep", misses=count, points=points[sweep], cause=worst.cause)
            yield Findings([replace(worst, cause=cause)])
