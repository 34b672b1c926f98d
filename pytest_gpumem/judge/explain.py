"""What turns a figure into a lead: the lines behind it, and hints that the evidence supports."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence

from pytest_gpumem.baselines.entries import Record, recorded_sizes
from pytest_gpumem.baselines.traces import record_less_residual, trace_less_residual
from pytest_gpumem.checks.failure import Failure, Findings
from pytest_gpumem.checks.section import WHOLE_TEST
from pytest_gpumem.checks.sharing.change import UNCHANGED, StateChange
from pytest_gpumem.data import kinds
from pytest_gpumem.data.figures import FIGURES, PEAKS
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import OUT_OF_MEMORY, location
from pytest_gpumem.data.sizes import MiB, format_size
from pytest_gpumem.judge import leads
from pytest_gpumem.judge.attempt import Attempt
from pytest_gpumem.measure.measurement import Measurement

AWAITS_BACKWARD = Note("awaits_backward")

_PINNED_HEADINGS = {"pinned": "Pinned at the peak:", "pinned_residual": "Still pinned:"}
_PROCESSES_SHOWN = 8
_PINNED_LINES_SHOWN = 3


def explained(
    findings: Findings,
    measurement: Measurement,
    record: Record | None = None,
    change: StateChange = UNCHANGED,
) -> Findings:
    """`findings`, with the lines, processes and hints behind each failure."""
    if not findings.failures:
        return findings
    failures = [
        _explained(f, measurement, record, change) if f.figure else f for f in findings.failures
    ]
    return dataclasses.replace(findings, failures=failures)


def out_of_memory(measurement: Measurement, asked_for: int | None) -> Failure:
    """The failure of a test that ran out."""
    cause = Note("ran_out", asked_for=asked_for, peak=measurement.peak)
    failure = _explained(Failure(OUT_OF_MEMORY, WHOLE_TEST, cause, "peak"), measurement, None)
    if measurement.trace and (site := measurement.trace["out_of_memory"]):
        return _led_by(["Asked for at:", leads.describe_site(site)], failure)
    return failure


def first_line_behind(measurement: Measurement, figure: str) -> str:
    """Where the most of `figure` was allocated; empty with no trace."""
    moment = FIGURES[figure].sites
    sites = measurement.trace[moment] if measurement.trace and moment else []
    return location(sites[0]) if sites else ""


def hints_of(failures: Sequence[Failure], attempt: Attempt) -> list[Note]:
    unused = [AWAITS_BACKWARD for failure in failures if _built_unused_graph(failure, attempt)]
    own = (hint for failure in failures for hint in failure.hints)
    return list(dict.fromkeys([*own, *attempt.hints, *unused]))


def is_of_height(failure: Failure) -> bool:
    """Whether it is about how much was held at once."""
    return failure.check != "leak" and failure.figure in (*PEAKS, "reserved")


def notable_part(measurement: Measurement) -> int:
    """The least that is worth a hint."""
    return max((measurement.peak or 0) // 10, MiB)


def with_waiting_garbage(
    failure: Failure, measurement: Measurement, waiting: int, record: Record | None
) -> Failure:
    """For a test that fails before its last collection, which will free `waiting` bytes more."""
    size = _in_cycles(measurement) + waiting
    if not (waiting and _cycles_may_explain(failure, measurement, size, record)):
        return failure
    others = (hint for hint in failure.hints if hint.code != "was_in_cycles")
    return dataclasses.replace(failure, hints=(*others, Note("is_in_cycles", size=size)))


def environment_changes(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    if then == now or not then:
        return ""
    return "; ".join(
        f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in sorted(then.keys() | now.keys())
        if then.get(name) != now.get(name)
    )


def _explained(
    failure: Failure,
    measurement: Measurement,
    record: Record | None,
    change: StateChange = UNCHANGED,
) -> Failure:
    failure = _with_processes(_with_trace(failure, measurement, record, change), measurement)
    return dataclasses.replace(
        failure, hints=(*failure.hints, *_hints(failure, measurement, record))
    )


def _with_trace(
    failure: Failure, measurement: Measurement, record: Record | None, change: StateChange
) -> Failure:
    figure, lines = failure.figure or "", []
    if (trace := measurement.trace) and FIGURES[figure].sites:
        figure = "peak" if figure == "total" else figure
        baseline = record if record and failure.check == "baseline" else {}
        # Shared state that only one of the two built would pass for the growth, or hide it.
        if (change.borrowed or change.inherited_by_holder) and not change.unexplained:
            trace, baseline = trace_less_residual(trace), record_less_residual(baseline)
        elif change.inherited_by_holder:
            baseline = record_less_residual(baseline)
        lines = leads.behind(trace, figure, failure.device, baseline)
    elif sites := measurement.pinned_sites.get(figure):
        lines = [_PINNED_HEADINGS[figure], *map(leads.describe_site, sites[:_PINNED_LINES_SHOWN])]
    return _led_by(lines, failure)


def _led_by(lines: list[str], failure: Failure) -> Failure:
    return dataclasses.replace(failure, details=(*lines, *failure.details))


def _with_processes(failure: Failure, measurement: Measurement) -> Failure:
    """Add each process's figure, where a child has one."""
    rows = [
        (size, f"process {process.pid} ({process.command})", process.notes)
        for process in measurement.processes
        for device, figures in process.devices.items()
        if failure.device in (None, device) and (size := getattr(figures, failure.figure or ""))
    ]
    if not rows:
        return failure
    lines = [
        "\n".join([f"{format_size(size):>13}  {name}", *(f"{'':15}{note}" for note in notes)])
        for size, name, notes in sorted(rows, reverse=True)[:_PROCESSES_SHOWN]
    ]
    return _led_by(["By process:", *lines], failure)


def _hints(failure: Failure, measurement: Measurement, record: Record | None) -> list[Note]:
    """What a failed section's own figures suggest."""
    found, peak, in_cycles = [], measurement.peak or 0, _in_cycles(measurement)
    lent = (measurement.collected or 0) - in_cycles
    if failure.figure == "collected" and failure.check != "leak":
        is_lent = lent > in_cycles
        found.append(
            Note("was_lent", size=lent) if is_lent else Note("was_in_cycles", size=in_cycles)
        )
    elif is_of_height(failure) and _cycles_may_explain(failure, measurement, in_cycles, record):
        found.append(Note("was_in_cycles", size=in_cycles))
    idle = (measurement.reserved or 0) - peak
    is_of_room = failure.figure == "reserved" or failure.check == OUT_OF_MEMORY
    if is_of_room and failure.check != "leak" and idle >= max(peak // 4, 32 * MiB):
        found.append(Note("fragmentation", size=idle, cure=_cure(measurement.allocator_settings)))
    return found


def _in_cycles(measurement: Measurement) -> int:
    lent = max((step["lent"].change for step in measurement.totals.values()), default=0)
    return max((measurement.collected or 0) - lent, 0)


def _cycles_may_explain(
    failure: Failure, measurement: Measurement, size: int, record: Record | None
) -> bool:
    """Many models end up in a cycle in every run, which says nothing about why a figure rose."""
    if record is not None and "collected" in record:
        size -= recorded_sizes(record, "collected")[0]
    elif failure.check == "baseline":
        return False  # nobody knows whether they grew
    return size >= max(notable_part(measurement), failure.cause.root.fields.get("excess", 0) // 2)


def _built_unused_graph(failure: Failure, attempt: Attempt) -> bool:
    """Only a test that ran to its end shows that no backward pass was to come."""
    test = attempt.test.measurement
    if not (attempt.completed and is_of_height(failure)) or test.ran_backward:
        return False
    sections = (each for each in (attempt.test, *attempt.phases) if each.id == failure.section)
    measurement = next((each.measurement for each in sections), None)
    if not (measurement and measurement.built_graph and measurement.trace):
        return False
    parts = measurement.trace["parts"]["peak"].get(str(failure.device), {})
    return kinds.by_kind(parts).get("activations", 0) >= notable_part(measurement)


def _cure(settings: str) -> str:
    given = dict(re.findall(r"(\w+)\s*:\s*(\w+)", settings))
    if given.get("expandable_segments") != "True":
        return ", which PYTORCH_ALLOC_CONF=expandable_segments:True may cure"
    if size := given.get("max_split_size_mb"):
        return f", to which max_split_size_mb:{size} may add by keeping larger blocks from reuse"
    return ""
