"""The judge: one verdict for each attempt, from which every report is worded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_gpumem.baselines.entries import count_key, find_record, has_older_rules, records
from pytest_gpumem.checks.failure import NOTHING, PASSED, Failure, Findings, combined, failed
from pytest_gpumem.checks.limits import check_failed_allocations
from pytest_gpumem.checks.section import WHOLE_TEST, SectionId
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import Verdict
from pytest_gpumem.judge.attempt import Attempt, Baseline, Filing, Policy
from pytest_gpumem.judge.examination import (
    Examination,
    Examined,
    Examiner,
    entry_for,
    examine,
    findings_by_keywords,
)
from pytest_gpumem.judge.explain import environment_changes
from pytest_gpumem.measure.ledger.blocks import Block

_MISSING_SHOWN = 5


@dataclass(frozen=True)
class Preview:
    """The failures that are certain once a test's body has ended, and so fail its call."""

    failures: Sequence[Failure]
    examination: Examination


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    failures: Sequence[Failure] = ()
    notes: Sequence[Note] = ()
    gated: bool = False
    recordable: bool = False
    filing: Filing = Filing()  # noqa: RUF009 - a tuple
    sections: Mapping[SectionId, Examined] | None = None
    lasting_breaches: Sequence[Failure] = ()
    """What a rerun must not hide."""

    @property
    def borrowed(self) -> list[Block]:
        """The shared state that it built, and that is charged to another's baseline."""
        return [block for each in (self.sections or {}).values() for block in each.change.borrowed]


def preview(attempt: Attempt, baseline: Baseline, policy: Policy) -> Preview:
    examination = examine(attempt, baseline, policy, torn_down=False)
    findings = _findings(attempt, baseline, policy, examination)
    return Preview(_failures(attempt, baseline, policy, findings), examination)


def judge(
    attempt: Attempt, baseline: Baseline, policy: Policy, earlier: Preview | None = None
) -> Judgement:
    """Judge an attempt that has been torn down."""
    examination = examine(
        attempt, baseline, policy, torn_down=True, earlier=earlier.examination if earlier else None
    )
    findings = _findings(attempt, baseline, policy, examination)
    findings = combined([findings, *_what_did_not_run(attempt, examination)])
    failures = _failures(attempt, baseline, policy, findings, earlier.failures if earlier else ())
    if policy.complete:  # not in the preview, since shared state can explain a low figure
        failures += _incomplete(findings, examination)
    lacks_baseline = bool(_missing(attempt, examination) or findings.unrecorded)
    verdict = _verdict(attempt, failures, lacks_baseline)
    may_be_recorded = policy.updating or lacks_baseline
    varying = attempt.reasons_to_vary if may_be_recorded and _has_figures_to_record(attempt) else ()
    return Judgement(
        verdict,
        failures,
        notes=[
            *findings.notes,
            *findings.unchecked,
            *findings.unrecorded,
            *findings.incomplete,
            *varying,
        ],
        gated=findings.checked and verdict in ("passed", "failed"),
        recordable=attempt.completed
        and attempt.teardown_outcome == "passed"
        and attempt.test.measurement.residual is not None
        and all(failure.check in ("baseline", "capacity", "complete") for failure in failures),
        filing=baseline.filing,
        sections=examination.sections,
        lasting_breaches=_lasting_breaches(attempt, baseline, policy, failures),
    )


def _findings(
    attempt: Attempt, baseline: Baseline, policy: Policy, examination: Examination
) -> Findings:
    found = [*findings_by_keywords(attempt, examination), *attempt.findings]
    if why := attempt.why_not_measured:
        findings = combined(found)
        if attempt.own_outcome != "passed":
            return findings
        return replace(
            findings, unchecked=[], notes=[*findings.notes, Note("not_measured", reason=why)]
        )
    if attempt.completed:
        found.append(of_test := examination.sections[WHOLE_TEST].by_keywords)
        if "max_total" in attempt.test.keywords and not any(
            failure.figure == "total" for failure in of_test.failures
        ):
            found += [
                examination.sections[f.id].by_keywords for f in attempt.fixtures if not f.idle
            ]
        found += _compared(attempt, baseline, policy, examination)
    elif attempt.own_outcome in ("skipped", "xfailed"):
        found.append(_skipped_for_room(attempt, baseline, policy))
    return combined(found)


def _compared(
    attempt: Attempt, baseline: Baseline, policy: Policy, examination: Examination
) -> Iterator[Findings]:
    if policy.updating:
        yield PASSED if attempt.test.wants_baseline else NOTHING
    if policy.updating or not any(section.wants_baseline for section in attempt.sections):
        return
    if baseline.damage:
        cause = Note("damaged_baseline", problem=baseline.damage)
        yield Findings([Failure("baseline", WHOLE_TEST, cause)])
        return
    entry = examination.entry or {}
    changes = environment_changes(entry.get("environment", {}), policy.environment)
    hints = (Note("recorded_elsewhere", changes=changes),) * bool(changes)
    hints += tuple(attempt.reasons_to_vary)
    card = baseline.filing.against
    if entry and (reason := baseline.not_comparable.get("peak")):
        figures = ", ".join(name for name, why in baseline.not_comparable.items() if why == reason)
        yield Findings(notes=[Note("unmodelled", figures=figures, card=card, reason=reason)])
    for examined in examination.sections.values():
        compared = examined.by_baseline
        failures = [replace(f, hints=f.hints + hints) if f.figure else f for f in compared.failures]
        failures = [_on_card(card, failure) for failure in failures]
        # Its notes are shown beside its own section.
        yield replace(compared, failures=failures, notes=(), incomplete=())
    if changes:
        yield Findings(notes=[Note("environment_changed", changes=changes)])
    if entry and has_older_rules(entry):
        yield Findings(notes=[Note("older_rules")])
    other_count = None
    if baseline.entries and not entry:
        used = count_key(baseline.filing.gpus_used, baseline.filing.world_size)
        other_count = Note("other_count", used=used, recorded=", ".join(baseline.entries))
        yield Findings(notes=[other_count])
    is_required = policy.strict and (baseline.project_has_any or not policy.strict_by_ci)
    missing = _missing(attempt, examination) if is_required else []
    # One that grew under its new name has been told to record already.
    if missing and not any(examination.sections[each].by_baseline.failures for each in missing):
        what = ", ".join(map(str, missing[:_MISSING_SHOWN])) if entry else "this test"
        cause = Note("no_baseline", what=what, file=baseline.file, other_count=other_count)
        failure = Failure("baseline", WHOLE_TEST, cause, verdict="no baseline")
        yield Findings([_on_card(card, failure)])


def _on_card(card: str | None, failure: Failure) -> Failure:
    """Recording here would write baselines that this run never reads."""
    cause = Note("held_to_other_card", cause=failure.cause, card=card)
    return replace(failure, cause=cause) if card else failure


def _missing(attempt: Attempt, examination: Examination) -> list[SectionId]:
    """The sections that should have a baseline, and have none."""
    if examination.entry is None:
        return []
    knows_host = examination.entry.get("migrated_from") != 1
    return [
        section.id
        for section in attempt.sections
        if section.wants_baseline
        and examination.sections[section.id].record is None
        and not examination.sections[section.id].needs_no_record
        and not section.out_of_memory
        and (not section.idle or (knows_host and section.uses_host))
    ]


def _skipped_for_room(attempt: Attempt, baseline: Baseline, policy: Policy) -> Findings:
    """Skipping when out of memory suits a small card, but hides a regression on this one."""
    test = attempt.test
    findings = check_failed_allocations(test)
    record = find_record(entry_for(baseline, policy) or {}, *WHOLE_TEST)
    if not (test.measurement.failed_allocations and test.wants_baseline and record):
        return findings
    if record.get("failed_allocations"):  # it ran out when it was recorded too
        return findings
    return failed(Failure("baseline", WHOLE_TEST, Note("skipped_for_room")))


def _what_did_not_run(attempt: Attempt, examination: Examination) -> Iterator[Findings]:
    if not attempt.is_measured_whole:
        return
    for name in attempt.unentered_phases:
        cause = Note("never_entered", name=name)
        yield Findings([Failure("phase", WHOLE_TEST, cause, subject=name)])
    ran = {section.id for section in attempt.sections if section.wants_baseline}
    for kind, name, _ in records(examination.entry or {}) if ran else ():
        if (kind, name) not in ran and not SectionId(kind, name).is_teardown:  # type: ignore[arg-type]
            unused = Note("did_not_run", section=f"{kind} {name!r}")
            yield Findings(incomplete=[unused if name else Note("unused_baseline")])


def _failures(
    attempt: Attempt,
    baseline: Baseline,
    policy: Policy,
    findings: Findings,
    shown: Sequence[Failure] = (),
) -> list[Failure]:
    failures = [*findings.failures, *attempt.earlier_breaches]
    if policy.strict:
        failures += [_strict(why, "failed", policy) for why in findings.unchecked]
        failures += [_unrecorded(why) for why in findings.unrecorded]
    if attempt.why_not_measured and attempt.own_outcome == "passed":
        why = Note("not_measured", reason=attempt.why_not_measured)
        is_recorded = baseline.entries or any(old.is_likely for old in baseline.predecessors)
        if attempt.has_escaped and is_recorded and attempt.test.wants_baseline:
            cause = Note("escaped", cause=why)
            failures.append(Failure("baseline", WHOLE_TEST, cause, verdict="not measured"))
        elif policy.strict:
            failures.append(_strict(why, "not measured", policy, lacks_gpu=bool(attempt.obstacle)))
    # Two leak checks in one section are equal failures, yet both are to be told.
    fresh = set(findings.failures)
    rest = dict.fromkeys([*failures[len(findings.failures) :], *shown])
    return [*findings.failures, *(failure for failure in rest if failure not in fresh)]


def _incomplete(findings: Findings, examination: Examination) -> list[Failure]:
    reasons = [(WHOLE_TEST, why) for why in findings.incomplete]
    for section, examined in examination.sections.items():
        reasons += [(section, why) for why in examined.by_baseline.incomplete]
    return [
        Failure(
            "complete",
            section,
            Note("incomplete", section=section if section.name else "", cause=why),
            subject=why,
        )
        for section, why in reasons
    ]


def _has_figures_to_record(attempt: Attempt) -> bool:
    return any(each.wants_baseline and each.measurement.peak for each in attempt.sections)


def _unrecorded(why: Note) -> Failure:
    cause = Note("unrecorded", cause=why)
    return Failure("baseline", WHOLE_TEST, cause, subject=why, verdict="no baseline")


def _strict(why: Note, verdict: Verdict, policy: Policy, lacks_gpu: bool = False) -> Failure:
    cause = Note("strict", cause=why, by_ci=policy.strict_by_ci, lacks_gpu=lacks_gpu)
    return Failure("strict", WHOLE_TEST, cause, subject=why, verdict=verdict)


def _verdict(attempt: Attempt, failures: Sequence[Failure], lacks_baseline: bool) -> Verdict:
    outcomes = {attempt.own_outcome, attempt.teardown_outcome}
    if attempt.test.measurement.peak is None:
        return "not measured"
    if outcomes & {"failed", "xfailed"} or any(f.verdict == "failed" for f in failures):
        return "failed"
    if "skipped" in outcomes or not attempt.ran_to_end:
        return "not measured"
    return "no baseline" if lacks_baseline else "passed"


def _lasting_breaches(
    attempt: Attempt, baseline: Baseline, policy: Policy, failures: Sequence[Failure]
) -> list[Failure]:
    """Only rises. A leak into a cache happens once, so a rerun would hide it. Any other failure
    either comes again or was not the test's fault, as when a neighbour had filled the card."""
    found = list(failures)
    if attempt.own_outcome == "failed" and not attempt.why_not_measured:
        entry = entry_for(baseline, policy) or {}
        examined = Examiner(attempt, baseline, policy, entry, torn_down=True).examine(attempt.test)
        found += [*examined.by_keywords.failures, *examined.by_baseline.failures]
    return [failure for failure in found if failure.is_a_rise]
