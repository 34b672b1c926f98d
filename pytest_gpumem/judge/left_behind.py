"""Judges what an import or an unmarked test left on the card, which no measured test would show."""

from __future__ import annotations

from dataclasses import replace

from pytest_gpumem.baselines.entries import SMALLEST_STATE
from pytest_gpumem.checks.failure import Failure
from pytest_gpumem.checks.section import WHOLE_TEST
from pytest_gpumem.checks.sharing.change import by_holder, check_left, state_change
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.judge.attempt import Attempt, Baseline, Policy
from pytest_gpumem.judge.examination import Examined, entry_for
from pytest_gpumem.judge.verdict import Judgement


def judge_left_behind(
    attempt: Attempt, baseline: Baseline, policy: Policy, left_nothing: bool
) -> Judgement:
    """`left_nothing` says that it was watched in a recording, so that no row means no memory."""
    section, record = attempt.test, entry_for(baseline, policy) or {}
    measurement = section.measurement
    change = state_change(measurement, record, baseline.shared)
    who = "this import" if attempt.kind == "import" else "this unmarked test"
    judgement = Judgement(
        "passed",
        notes=[Note("left_behind", who=who, blocks=by_holder(measurement.blocks_left()))],
        gated=True,
        recordable=True,
        filing=baseline.filing,
        sections={WHOLE_TEST: Examined(record=record or None, change=change)},
    )
    if baseline.damage:
        damaged = Failure("baseline", WHOLE_TEST, Note("damaged_baseline", problem=baseline.damage))
        return replace(judgement, verdict="failed", failures=[damaged])
    if record:
        failures = check_left(section, record, change, attempt.borrowers, who).failures
        return replace(judgement, verdict="failed" if failures else "passed", failures=failures)
    size = sum(block.size for block in change.unexplained)
    # Several imports may each have left too little for a row, and now fall to this one.
    if left_nothing and not policy.updating and size > MiB:
        failures = check_left(section, {}, change, attempt.borrowers, who).failures
        return replace(judgement, verdict="failed" if failures else "passed", failures=failures)
    if policy.updating or size < SMALLEST_STATE:
        return judgement
    cause = Note("no_baseline_for_leftovers", who=who, file=baseline.file)
    missing = Failure("complete", WHOLE_TEST, cause, verdict="no baseline")
    return replace(
        judgement, verdict="no baseline", gated=False, failures=[missing] * policy.complete
    )
