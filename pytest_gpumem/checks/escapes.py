"""Recorded work that got out of the gate's sight, and so would be under every limit."""

from __future__ import annotations

from pytest_gpumem.baselines.entries import Record, recorded_sizes
from pytest_gpumem.checks.failure import NOTHING, Failure, Findings, failed
from pytest_gpumem.checks.section import Circumstances, Section
from pytest_gpumem.checks.sharing.change import StateChange
from pytest_gpumem.data.figures import IN_BASELINES
from pytest_gpumem.data.notes import Note


def check_escapes(
    section: Section, record: Record, circumstances: Circumstances, change: StateChange
) -> Findings:
    if section.out_of_memory:
        return NOTHING
    cause = (
        _lost_figures(section, record)
        or _caught_running_out(section, record, circumstances)
        or _used_no_gpu(section, record, change)
    )
    return failed(Failure("baseline", section.id, cause, subject=cause.code)) if cause else NOTHING


def _lost_figures(section: Section, record: Record) -> Note | None:
    escaped, accepted = section.measurement.escaped, record.get("escaped", ())
    lost = [
        name
        for name in IN_BASELINES
        if name in record and name not in accepted and escaped.keys() & {name, "peak"}
    ]
    if not lost:
        return None
    reason = escaped.get("peak") or escaped[lost[0]]
    return Note("lost_figures", section=section.id, figures=", ".join(lost), reason=reason)


def _caught_running_out(
    section: Section, record: Record, circumstances: Circumstances
) -> Note | None:
    always_fitted = not (circumstances.has_older_rules or record.get("failed_allocations"))
    if always_fitted and section.measurement.failed_allocations > 0:
        return Note("caught_running_out", section=section.id)
    return None


def _used_no_gpu(section: Section, record: Record, change: StateChange) -> Note | None:
    recorded, measurement = recorded_sizes(record, "peak")[0], section.measurement
    if measurement.peak != 0 or measurement.own_peak or recorded == 0:
        return None
    if any(step["failed_allocations"].rise for step in measurement.totals.values()):
        return None  # it did try
    if change.inherited:  # all that it does may be to build what is already there
        return None
    if section.id.is_teardown:  # which does none of the work that a test is about
        return None
    return Note("used_no_gpu", section=section.id, baseline=recorded)
