"""From measured parts to the plain data of results.py."""

from __future__ import annotations

import math
from dataclasses import replace

from pytest_gpumem.baselines.entries import recorded_sizes
from pytest_gpumem.data.results import (
    BaselineData,
    EstimateData,
    FigureData,
    ProcessData,
    SectionData,
)
from pytest_gpumem.judge.gate import Section
from pytest_gpumem.measure.measurement import Figures, Measurement, ProcessFigures

_TIMELINE_ROWS = 200


def section_of(part: Section, origin: float) -> SectionData:
    """`origin` is the moment at which the test began."""
    measurement = part.measurement
    if part.out_of_memory:  # nobody knows how far it would have gone
        devices = {d: replace(figures, peak=None) for d, figures in measurement.devices.items()}
        measurement = replace(measurement, devices=devices)
    unknown = [f"{name} not measured: {why}" for name, why in measurement.unknown.items()]
    by_device = {str(d): figure_data(figures) for d, figures in measurement.devices.items()}
    worst = next(iter(by_device.values())) if len(by_device) == 1 else figure_data(measurement)
    return {
        "name": part.place.name,
        **worst,
        "devices": by_device,
        "processes": [_process_data(process) for process in measurement.processes],
        "notes": [*measurement.notes, *part.notes, *(unknown if not part.place.name else [])],
        "start": _seconds(measurement.started, origin),
        "end": _seconds(measurement.ended, origin),
        "in_baselines": part.checks.baseline and not part.out_of_memory,
        "baseline": _baseline_data(part),
        "estimate": _estimate_data(part),
        "trace": measurement.trace,
    }


def figure_data(figures: Figures | Measurement) -> FigureData:
    return {
        "peak": figures.peak,
        "residual": figures.residual,
        "collected": figures.collected,
        "reserved": figures.reserved,
        "non_torch": figures.non_torch,
    }


def timeline_of(measurement: Measurement) -> dict[str, list[list[float]]]:
    """Each device's rows, with neighbours merged until there are few enough to draw."""
    timeline = {}
    for device, rows in measurement.timeline.items():
        size = math.ceil(len(rows) / _TIMELINE_ROWS)
        groups = [rows[index : index + size] for index in range(0, len(rows), size)]
        timeline[str(device)] = [
            [
                _seconds(group[0][0], measurement.started),
                _seconds(group[-1][1], measurement.started),
                max(row[2] for row in group),
                group[-1][3],
            ]
            for group in groups
        ]
    return timeline


def _seconds(moment: float, origin: float) -> float:
    return int(max(moment - origin, 0.0) * 1e6) / 1e6  # round() goes through text


def _process_data(process: ProcessFigures) -> ProcessData:
    return {
        "pid": process.pid,
        "command": process.command,
        "devices": {str(d): figure_data(figures) for d, figures in process.devices.items()},
        "notes": process.notes,
    }


def _baseline_data(part: Section) -> BaselineData | None:
    if part.record is None:
        return None
    peak, residual = (recorded_sizes(part.record, figure)[0] for figure in ("peak", "residual"))
    return {"peak": peak, "residual": residual}


def _estimate_data(part: Section) -> EstimateData | None:
    if part.estimate is None:
        return None
    return {
        "peak": part.estimate.peak,
        "retained": part.estimate.retained,
        "non_torch": part.estimate.non_torch,
        "actual": part.measurement.worst("peak_without_workspaces"),
    }
