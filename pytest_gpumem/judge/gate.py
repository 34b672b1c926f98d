"""Holds a test's measured parts against their limits and their baselines."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pytest_gpumem import simulator
from pytest_gpumem.baselines import BaselineError, Store
from pytest_gpumem.baselines.entries import Record, count_key, find_record, records
from pytest_gpumem.baselines.layout import BaselineFile, gpu_name
from pytest_gpumem.checks.baseline import check_baseline, check_some_use
from pytest_gpumem.checks.estimate import check_estimate, check_floor
from pytest_gpumem.checks.failure import Failure, Findings, SectionId
from pytest_gpumem.checks.keywords import Checks
from pytest_gpumem.checks.limits import check_failed_allocations, check_imbalance, check_limits
from pytest_gpumem.config.options import Settings
from pytest_gpumem.config.spec import Spec
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.results import FIGURES
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.measure import environment
from pytest_gpumem.measure.measurement import Measurement

# Real GPUs load kernels lazily, outside torch's allocator. Not yet calibrated on hardware.
_REAL_NON_TORCH_ALLOWANCE = 128 * MiB

NO_BASELINE = "no baseline"

_gpu_name = functools.cache(gpu_name)


@dataclass
class Section:
    """The test itself, or one of its phases, sweep points or wider fixtures."""

    place: SectionId
    measurement: Measurement
    checks: Checks
    estimate: Estimate | None = None
    needed_at_least: int | None = None
    """Set for a sweep point that ran out of memory."""
    record: Record | None = None
    """Its baseline, once compared."""
    notes: list[str] = field(default_factory=list)
    """What the comparison had to say."""

    @property
    def idle(self) -> bool:
        """Most fixtures have nothing to do with the GPU, and need neither a row nor a baseline."""
        return self.place.kind == "fixture" and not self.measurement.peak and self.record is None

    @property
    def out_of_memory(self) -> bool:
        return self.needed_at_least is not None


class Filing(NamedTuple):
    """Where in the baselines a test belongs."""

    gpu: str | None = None
    gpus_used: int = 0


@dataclass
class Comparison(Findings):
    missing: list[SectionId] = field(default_factory=list)
    environment_changes: list[str] = field(default_factory=list)


class Gate:
    def __init__(self, spec: Spec, settings: Settings, store: Store) -> None:
        self._spec = spec
        self._settings = settings
        self._store = store

    def check(self, part: Section, figures: Collection[str] = FIGURES) -> Findings:
        """Everything that needs no baseline."""
        measurement, checks, place = part.measurement, part.checks, part.place
        if part.needed_at_least is not None:
            return check_floor(part.needed_at_least, part.estimate, checks, place)
        findings = check_limits(measurement, checks, place, figures)
        if measurement.failed_allocations:
            findings += check_failed_allocations(checks, part.estimate is not None, place)
        if checks.max_imbalance is not None:
            findings += check_imbalance(measurement, checks.max_imbalance, self._spec.gpus, place)
        if part.estimate or checks.max_overshoot:
            findings += check_estimate(measurement, part.estimate, checks, place, self._allowance())
        return findings

    def compare(self, parts: list[Section], filing: Filing, finished: bool) -> Comparison:
        """Compare with the baselines. The test's own residual waits until it has `finished`."""
        comparison = Comparison()
        parts = [part for part in parts if part.checks.baseline]
        if not parts or not filing.gpu or self._settings.update_baselines:
            return comparison
        spec, key = self._spec, count_key(filing.gpus_used)
        file = BaselineFile.of(spec.nodeid, spec.model, spec.quant, filing.gpu)
        try:
            entries = self._store.entries(file, spec.nodeid)
        except BaselineError as error:
            advice = "Mend the file, or restore it from version control."
            comparison.failures.append(Failure("baseline", SectionId(), f"{error}\n{advice}"))
            return comparison

        entry = entries.get(key, {})
        for part in parts:
            part.record = find_record(entry, *part.place)
            if part.record is not None:
                findings = self._compare_part(part, part.record, finished)
                part.notes, findings.notes = findings.notes, []
                comparison += findings
            elif not (part.out_of_memory or part.idle):
                comparison.missing.append(part.place)

        if entries and not entry:
            comparison.notes.append(f"it used {key}, and its baseline is for {', '.join(entries)}")
        if finished:
            ran = {part.place for part in parts}
            comparison.notes += [
                f"{SectionId(kind, name)} has a baseline and did not run"
                for kind, name, _ in records(entry)
                if name and (kind, name) not in ran
            ]
        comparison.environment_changes = environment.differences(
            entry.get("environment", {}), environment.describe()
        )
        if comparison.missing and self._settings.strict:
            comparison.failures.append(self._no_baseline(comparison, file, bool(entry)))
        return comparison

    def check_skipped_for_room(self, test: Section, filing: Filing) -> Findings:
        """Skipping when out of memory suits a small card, but hides a regression on this one."""
        findings = check_failed_allocations(test.checks, test.estimate is not None, test.place)
        self.compare([copy := replace(test)], filing, finished=False)
        if copy.record is not None:
            findings.unchecked.append(
                "it ran out of memory and skipped, and fitted when its baseline was recorded"
            )
        return findings

    def _compare_part(self, part: Section, record: Record, finished: bool) -> Findings:
        if part.out_of_memory:
            message = (
                f"{part.place} ran out of memory, and fitted when its baseline was recorded.\n"
                "If that is intended, run with --gpumem-update-baselines."
            )
            return Findings([Failure("baseline", part.place, message, "peak")], checked=True)
        figures = FIGURES if finished or part.place.kind != "test" else ("peak",)
        findings = check_baseline(
            part.measurement, record, part.checks.tolerance, part.place, figures
        )
        if self._settings.strict:
            findings.failures += check_some_use(part.measurement, record, part.place)
        return findings

    def _no_baseline(self, comparison: Comparison, file: BaselineFile, has_entry: bool) -> Failure:
        what = ", ".join(map(str, comparison.missing[:5])) if has_entry else "this test"
        detail = "".join(f"; {note}" for note in comparison.notes if not has_entry)
        message = (
            f"no baseline for {what} in {self._store.folder.name}/{file.path}{detail}.\n"
            "Record one with --gpumem-update-baselines and commit it, or pass baseline=False."
        )
        return Failure("baseline", SectionId(), message, subject=NO_BASELINE)

    def _allowance(self) -> int:
        if self._settings.non_torch_allowance is not None:
            return self._settings.non_torch_allowance
        return 0 if simulator.active() else _REAL_NON_TORCH_ALLOWANCE


def file_under(parts: list[Section], card_names: list[str]) -> Filing:
    """By the cards on which the test or its fixtures asked for memory, else by the first one."""
    used = {
        device
        for part in parts
        for device, figures in part.measurement.devices.items()
        if figures.peak
    }
    names = tuple([card_names[device] for device in used] or card_names[:1])
    return Filing(_gpu_name(names, simulator.active() is not None) if names else None, len(used))
