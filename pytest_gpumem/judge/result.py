"""From a judged attempt to the plain data that travels on its report."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from operator import attrgetter
from typing import Any, TypedDict, TypeVar

from pytest_gpumem.baselines.entries import Record, recorded_sizes
from pytest_gpumem.checks.failure import Failure
from pytest_gpumem.checks.section import WHOLE_TEST, Section
from pytest_gpumem.checks.sharing.recording import state_data
from pytest_gpumem.data import kinds
from pytest_gpumem.data.figures import (
    BESIDE_WORKSPACE,
    FIGURES,
    IN_BASELINES,
    OF_HOST,
    PEAKS,
    Figures,
    is_notable,
)
from pytest_gpumem.data.kinds import Parts
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import (
    RULES,
    BaselineData,
    CapacityData,
    CardData,
    EstimateData,
    FigureData,
    Outcome,
    ProcessData,
    Result,
    SectionData,
    StageData,
    with_notes,
)
from pytest_gpumem.judge.attempt import Attempt, Identity
from pytest_gpumem.judge.examination import Examined
from pytest_gpumem.judge.explain import hints_of
from pytest_gpumem.judge.verdict import Judgement
from pytest_gpumem.measure.ledger.span import Step
from pytest_gpumem.measure.measurement import Measurement, ProcessFigures
from pytest_gpumem.measure.tracing.stages import MOST_STAGES

_Row = TypeVar("_Row")

_TIMELINE_ROWS = 200
_each_figure = attrgetter(*FIGURES)
_UNEXAMINED = Examined()
_NOT_RECORDED = dict.fromkeys(IN_BASELINES)


class _Split(TypedDict):
    kinds: dict[str, int] | None
    modules: dict[str, int] | None


class _GivingBack(TypedDict):
    gave_back: int | None
    stayed: int | None


def result_of(
    attempt: Attempt, judgement: Judgement, outcome: Outcome, environment: Mapping[str, str]
) -> Result:
    """`outcome` is what pytest showed."""
    measurement, examined = attempt.test.measurement, judgement.sections or {}

    def data_of(section: Section) -> SectionData:
        return section_data(section, examined.get(section.id, _UNEXAMINED), measurement)

    unknown = _why_unknown(measurement.unknown)
    test = with_notes(data_of(attempt.test), last=[*judgement.notes, *unknown])
    phases = sorted(attempt.phases, key=lambda phase: phase.measurement.started)
    fixtures = [
        f for f in attempt.fixtures if f.deserves_a_row or examined.get(f.id, _UNEXAMINED).record
    ]
    nodeid, path, line, model, quant = attempt.identity
    return {
        **test,
        "kind": attempt.kind,
        "nodeid": nodeid,
        "baseline_id": nodeid,  # the controller knows these two better
        "project": ".",
        "migrated_from": None,
        "rules": RULES,
        "path": path,
        "line": line,
        "model": model,
        "quant": quant,
        "gpu": judgement.filing.gpu,
        "against": judgement.filing.against,
        "gpus_used": judgement.filing.gpus_used,
        "world_size": attempt.world_size,
        "environment": dict(environment),
        "verdict": judgement.verdict,
        "outcome": outcome,
        "gated": judgement.gated,
        "recordable": judgement.recordable,
        "phases": list(map(data_of, phases)),
        "fixtures": list(map(data_of, fixtures)),
        "sweeps": attempt.sweeps,
        "timeline": _timeline_of(measurement),
        "stages": _stages_of(measurement),
        "cards": _cards_of(attempt),
        "failures": [failure.to_data() for failure in judgement.failures],
        "hints": list(map(str, hints_of(judgement.failures, attempt))),
    }


def not_run(identity: Identity, reason: str, outcome: Outcome = "skipped") -> Result:
    """The result of a test that could not give its own."""
    attempt = Attempt(identity, Section(WHOLE_TEST, Measurement(), {}))
    judgement = Judgement("not measured", notes=[Note("not_measured", reason=reason)])
    return result_of(attempt, judgement, outcome, {})


def crashed(identity: Identity, message: str) -> Result:
    return with_fault(not_run(identity, "its process crashed"), "crash", message)


def with_fault(result: Result, check: str, message: str) -> Result:
    """`result`, for a test whose process or card turned out to have broken."""
    fault = Failure(check, WHOLE_TEST, Note("fault", text=message))
    return {
        **result,
        "failures": [*result["failures"], fault.to_data()],
        "verdict": "failed",
        "recordable": False,
        "outcome": "xfailed" if result["outcome"] == "xfailed" else "failed",
    }


def _why_unknown(unknown: Mapping[str, str]) -> Iterator[Note]:
    """Figures that are missing for one reason share a note."""
    for reason in dict.fromkeys(unknown.values()):
        if names := [name for name in FIGURES if unknown.get(name) == reason]:
            yield Note("figures_not_measured", figures=", ".join(names), reason=reason)


def section_data(section: Section, examined: Examined, of_test: Measurement) -> SectionData:
    measurement, origin = section.measurement, of_test.started
    held_before = (of_test if section.id.kind == "phase" else measurement).held_before
    if section.out_of_memory:  # nobody knows how far it would have gone
        peaks: Any = dict.fromkeys(PEAKS)
        devices = {d: replace(figures, **peaks) for d, figures in measurement.devices.items()}
        measurement = replace(measurement, devices=devices)
    record = examined.record
    compared, tolerance = examined.by_baseline, section.keywords.get("tolerance")
    notes = [*measurement.coded_notes, *compared.notes, *compared.incomplete]
    by_device = {str(d): _figure_data(figures) for d, figures in measurement.devices.items()}
    worst = next(iter(by_device.values())) if len(by_device) == 1 else _figure_data(measurement)
    return {
        "name": section.id.name,
        **worst,
        "devices": by_device,
        "processes": [_process_data(process) for process in measurement.processes],
        "notes": list(map(str, notes)),
        "coded_notes": [note.to_data() for note in notes],
        "start": _seconds(measurement.started, origin),
        "end": _seconds(measurement.ended, origin),
        "in_baselines": section.wants_baseline and not section.out_of_memory,
        "also_gate": list(section.also_gate),
        "tolerance": tolerance and {"size": tolerance.size, "percent": float(tolerance.percent)},
        "steady": _repeatable_data(measurement),
        "state": state_data(measurement, held_before),
        "found": dict(measurement.found),
        "failed_allocations": max(measurement.failed_allocations, 0),
        "escaped": [name for name in measurement.escaped if name in IN_BASELINES],
        "capacities": _capacity_data(section, record or {}),
        **_giving_back(section),
        "baseline": _baseline_data(record, examined.not_compared) if record else None,
        "estimate": _estimate_data(section),
        "trace": measurement.trace,
        **_split(None if section.out_of_memory else _parts_of_peak(measurement)),
    }


def _capacity_data(section: Section, record: Record) -> dict[str, CapacityData]:
    recorded, now = record.get("capacities", {}), section.capacities
    return {
        name: {
            "number": now[name].number if name in now else None,
            "baseline": recorded.get(name),
            "costs": dict(now[name].costs) if name in now else {},
        }
        for name in (*now, *recorded)
    }


def _giving_back(section: Section) -> _GivingBack:
    start, end = section.measurement.on_cards or (0, 0)
    if section.id.kind == "phase" and is_notable("non_torch", start - end):
        return {"gave_back": start - end, "stayed": end}
    return {"gave_back": None, "stayed": None}


def _parts_of_peak(measurement: Measurement) -> Parts | None:
    if not (measurement.trace and measurement.trace["complete"]) or measurement.peak is None:
        return None
    return max(measurement.trace["parts"]["peak"].values(), key=kinds.total, default={})


def _split(parts: Parts | None) -> _Split:
    if parts is None:
        return {"kinds": None, "modules": None}
    return {"kinds": kinds.by_kind(parts), "modules": kinds.by_module(parts)}


def _repeatable_data(measurement: Measurement) -> dict[str, list[int]]:
    found = {}
    for name in PEAKS:
        if name in IN_BASELINES and (plain := measurement.by_device(name)):
            sizes = {
                d: measurement.devices[d].repeatable.get(name, size) for d, size in plain.items()
            }
            if sizes != plain:
                found[name] = sorted(sizes.values(), reverse=True)
    for figures in measurement.devices.values():
        for name in OF_HOST:
            if name in figures.repeatable:
                found[name] = [figures.repeatable[name]] * len(measurement.devices)
    beside = (
        figures.repeatable.get(BESIDE_WORKSPACE, 0) for figures in measurement.devices.values()
    )
    if highest := max(beside, default=0):
        found[BESIDE_WORKSPACE] = [highest]
    return found


def _figure_data(figures: Figures | Measurement) -> FigureData:
    return dict(zip(FIGURES, _each_figure(figures), strict=True))  # type: ignore[return-value]


def _timeline_of(measurement: Measurement) -> dict[str, list[list[float]]]:
    """Each device's rows, with neighbours merged until there are few enough to draw."""
    timeline = {}
    for device, rows in measurement.timeline.items():
        timeline[str(device)] = [
            [
                _seconds(group[0][0], measurement.started),
                _seconds(group[-1][1], measurement.started),
                max(row[2] for row in group),
                group[-1][3],
            ]
            for group in _few_groups(rows)
        ]
    return timeline


def _stages_of(measurement: Measurement) -> list[StageData]:
    """The first few, on the card that has most."""
    stages, origin = max(measurement.stages.values(), key=len, default=[]), measurement.started
    return [
        {"name": name, "start": _seconds(start, origin), "end": _seconds(end, origin)}  # type: ignore[typeddict-item]
        for name, start, end in stages[:MOST_STAGES]
    ]


def _few_groups(rows: list[_Row]) -> list[list[_Row]]:
    size = math.ceil(len(rows) / _TIMELINE_ROWS) or 1
    return [rows[index : index + size] for index in range(0, len(rows), size)]


def _cards_of(attempt: Attempt) -> dict[str, CardData]:
    measurement, cards = attempt.test.measurement, {}
    for device, capacity in measurement.card_memory.items() if measurement.peak is not None else ():
        sections = (attempt.test, *attempt.fixtures)
        most = reduce(Step.then, (s.measurement.totals.get(device, Step()) for s in sections))
        if used := most["total_used"].rise:
            groups = _few_groups(measurement.timeline_from_zero.get(device, []))
            cards[str(device)] = CardData(
                capacity=capacity,
                reserved=most["total_reserved"].rise,
                room=max(capacity - used, 0),  # several processes' peaks need not coincide
                lacks_context=most["lacks_context"].rise > 0,
                levels=[[max(column) for column in zip(*group, strict=True)] for group in groups],
            )
    return cards


def _seconds(moment: float, origin: float) -> float:
    return int(max(moment - origin, 0.0) * 1e6) / 1e6  # round() goes through text


def _process_data(process: ProcessFigures) -> ProcessData:
    return {
        "pid": process.pid,
        "command": process.command,
        "devices": {str(d): _figure_data(figures) for d, figures in process.devices.items()},
        "notes": process.notes,
    }


def _baseline_data(record: Record, not_compared: Collection[str]) -> BaselineData:
    compared = (name for name in FIGURES if name in record and name not in not_compared)
    sizes = {name: recorded_sizes(record, name)[0] for name in compared}
    split = _split(next(iter(record["kinds"].get("peak", ())), {}) if "kinds" in record else None)
    return {**_NOT_RECORDED, **sizes, **split}  # type: ignore[typeddict-item]


def _estimate_data(section: Section) -> EstimateData | None:
    if section.estimate is None:
        return None
    return {
        "peak": section.estimate.peak,
        "retained": section.estimate.retained,
        "non_torch": section.estimate.non_torch,
        "actual": section.measurement.worst("peak_without_workspaces"),
    }
