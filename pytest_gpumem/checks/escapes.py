"""Recorded work that got out of the gate's sight, and so would be under every limit."""

from __future__ import annotations

from pytest_gpumem.baselines.entries import Record, recorded_sizes
from pytest_gpumem.checks.failure import NOTHING, Failure, Findings, failed
from pytest_gpumem.checks.section import Circumstances, Section
from pytest_gpumem.checks.sharing.change import StateChange
from pytest_gpumem.data.figures import IN_BASELINES
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import MiB

_MORE_BITS_ALLOWED = 1.02


def check_escapes(
    section: Section, record: Record, circumstances: Circumstances, change: StateChange
) -> Findings:
    if section.out_of_memory:
        return NOTHING
    cause = (
        _lost_figures(section, record)
        or _caught_running_out(section, record, circumstances)
        or _used_no_gpu(section, record, change)
        or _lost_quantization(section, record, change)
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
    if measurement.peak is None or recorded == 0:
        return None
    # A model that falls back to the CPU may leave its inputs or a scalar on the card.
    then = recorded_sizes(record, "own_peak")[0] if "own_peak" in record else recorded
    now = measurement.peak if measurement.own_peak is None else measurement.own_peak
    is_a_remnant = now < min(MiB, then // 100) and not change.lowers_figures
    if (measurement.peak or measurement.own_peak) and not is_a_remnant:
        return None
    if any(step["failed_allocations"].rise for step in measurement.totals.values()):
        return None  # it did try
    if change.inherited:  # all that it does may be to build what is already there
        return None
    if section.id.is_teardown:  # which does none of the work that a test is about
        return None
    return Note("used_no_gpu", section=section.id, actual=now, baseline=recorded)


def _lost_quantization(section: Section, record: Record, change: StateChange) -> Note | None:
    """Its peak need not rise: quantizing and unpacking can each take more than plain weights."""
    if "bits" not in record or section.id.kind == "phase" or change.lowers_figures:
        return None  # its test tells of a phase's, and another test may have loaded the model
    notes = section.measurement.coded_notes
    bits = min((note.fields["bits"] for note in notes if note.code == "quantized"), default=None)
    if bits is not None and bits <= record["bits"] * _MORE_BITS_ALLOWED:
        return None
    now = "no quantized model" if bits is None else f"a model with {bits} bits for each weight"
    return Note("lost_quantization", section=section.id, now=now, bits=record["bits"])
