"""Holds each section of an attempt to its keywords and its baseline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_gpumem.baselines.entries import Entry, Record, count_key, find_record
from pytest_gpumem.checks.baseline import check_baseline, check_some_use
from pytest_gpumem.checks.failure import NOTHING, Failure, Findings, combined
from pytest_gpumem.checks.section import WHOLE_TEST, Circumstances, Section, SectionId
from pytest_gpumem.checks.table import check_keywords
from pytest_gpumem.data.figures import FIGURES, KNOWN_BEFORE_TEARDOWN
from pytest_gpumem.judge.attempt import Attempt, Baseline, Policy
from pytest_gpumem.judge.explain import explained


class Examined(NamedTuple):
    by_keywords: Findings = NOTHING
    by_baseline: Findings = NOTHING
    record: Record | None = None


@dataclass(frozen=True)
class Examination:
    entry: Entry | None
    """The test's baseline, which may be empty; None if none was to be compared."""
    sections: Mapping[SectionId, Examined]


def examine(
    attempt: Attempt,
    baseline: Baseline,
    policy: Policy,
    *,
    torn_down: bool,
    earlier: Examination | None = None,
) -> Examination:
    """Sections that had ended by the `earlier` examination are not examined again."""
    entry = entry_for(baseline, policy) if attempt.completed else None
    known = dict(earlier.sections) if earlier and earlier.entry == entry else {}
    known.pop(WHOLE_TEST, None)
    sections = {}
    for section in attempt.sections:
        is_test = section is attempt.test
        if is_test and (attempt.why_not_measured or not attempt.completed):
            continue
        figures = KNOWN_BEFORE_TEARDOWN if is_test and not torn_down else FIGURES
        sections[section.id] = known.get(section.id) or examine_section(
            section, entry or {}, policy, figures, attempt.gpus
        )
    return Examination(entry, sections)


def entry_for(baseline: Baseline, policy: Policy) -> Entry | None:
    if policy.updating or baseline.damage or not baseline.filing.gpu:
        return None
    return baseline.entries.get(count_key(baseline.filing.gpus_used), {})


def examine_section(
    section: Section, entry: Entry, policy: Policy, figures: Collection[str], gpus: int | None
) -> Examined:
    circumstances = Circumstances(figures, gpus, policy.non_torch_allowance)
    by_keywords = explained(check_keywords(section, circumstances), section.measurement)
    record = find_record(entry, *section.id) if section.wants_baseline else None
    if record is None:
        return Examined(by_keywords)
    compared = [check_baseline(section, record, figures)]
    if policy.strict:
        compared.append(check_some_use(section, record))
    return Examined(by_keywords, explained(combined(compared), section.measurement, record), record)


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
            lead = f"the estimate misses at {count} of {points[sweep]} points; at the worst, "
            yield Findings([replace(worst, message=lead + worst.message)])
