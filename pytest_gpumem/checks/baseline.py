"""The comparison with a recorded baseline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_gpumem.baselines.entries import Record, recorded_sizes, repeatable_sizes
from pytest_gpumem.checks.capacity import growth_of_caches
from pytest_gpumem.checks.failure import NOTHING, PASSED, Failure, Findings, combined, failed
from pytest_gpumem.checks.limits import unchecked
from pytest_gpumem.checks.section import Circumstances, Section
from pytest_gpumem.checks.sharing import allowances
from pytest_gpumem.checks.sharing.change import StateChange
from pytest_gpumem.data.figures import (
    BESIDE_WORKSPACE,
    FIGURES,
    IN_BASELINES,
    OF_HOST,
    PEAKS,
    WIDE,
    Figures,
    allowed_change,
    is_held_closely,
)
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import DEFAULT_TOLERANCE, MiB, format_size, percentage

_NOTABLE_GAIN_PERCENT = 10
_WORKSPACES_OF_TWO_THREADS = 2 * 32 * MiB  # the main one and autograd's, on the largest cards
_FROM_HISTORY = ("own_peak", "pinned", "pinned_residual")
_FOLLOWS = {
    "own_peak": ("peak",),
    "reserved": ("peak", "own_peak"),
    "reserved_residual": ("peak", "residual", "reserved"),
}
"""Each of these mostly moves with the figures beside it, and is news only where they have none."""
_WITHOUT_STATE = "the state that tests share"
_WITHOUT_CHANCE = "cuBLAS's workspaces and reference cycles"


def check_baseline(
    section: Section, record: Record, circumstances: Circumstances, change: StateChange
) -> Findings:
    if section.out_of_memory:
        cause = Note("no_longer_fits", section=section.id)
        return failed(Failure("baseline", section.id, cause, "peak"))
    found = combined(
        each
        for figure in IN_BASELINES
        if figure in circumstances.figures
        for each in _check_figure(section, record, figure, circumstances, change)
    )
    if not (found.failures or found.incomplete):
        return found
    gains = {note.fields["figure"]: note for note in found.incomplete if note.code == "improved"}
    echoes = [gains[name] for name in gains if gains.keys() & _FOLLOWS.get(name, ())]
    return replace(
        found,
        failures=_each_change_once(found.failures, section, record),
        incomplete=[note for note in found.incomplete if note not in echoes],
    )


def _each_change_once(
    failures: Sequence[Failure], section: Section, record: Record
) -> list[Failure]:
    """A card that overtakes others moves every rank below it, so one card stands for all."""
    worst = {failure.figure or "": failure for failure in sorted(failures, key=lambda f: f.excess)}
    told = []
    for figure in (f for f in FIGURES if f in worst and not worst.keys() & _FOLLOWS.get(f, ())):
        failure, recorded = worst[figure], recorded_sizes(record, figure)
        if len(recorded) > 1 and figure not in OF_HOST:
            sizes = sorted((section.sizes(figure) or {}).items(), key=lambda each: -each[1])
            now = ", ".join(f"{format_size(n)} on cuda:{d}" for d, n in sizes[: len(recorded)])
            ranks = Note("by_rank", now=now, then=", ".join(map(format_size, recorded)))
            failure = replace(failure, details=(str(ranks),))
        told.append(failure)
    return told


def _check_figure(
    section: Section, record: Record, figure: str, circumstances: Circumstances, change: StateChange
) -> Iterator[Findings]:
    is_close = is_held_closely(figure, section.also_gate)
    if figure not in record:
        if figure in section.also_gate:
            yield _not_recorded(section, record, figure, circumstances)
    elif (sizes := section.sizes(figure)) is not None:
        yield PASSED
        if record[figure] or any(sizes.values()) or not (figure in OF_HOST or figure in WIDE):
            yield from _compare(section, record, figure, circumstances, change)
    elif not is_close or figure in section.measurement.escaped:
        return  # a note says so, and checks/escapes.py decides whether that fails
    elif figure in _FROM_HISTORY and section.measurement.peak is not None:
        # A fixture that records torch's history itself must not fail every test of a strict run.
        yield Findings(incomplete=unchecked("the baseline", section, figure).unchecked)
    else:
        yield unchecked("the baseline", section, figure)


def _not_recorded(
    section: Section, record: Record, figure: str, circumstances: Circumstances
) -> Findings:
    if section.id.kind == "fixture" and circumstances.has_older_rules:
        return NOTHING  # under which also_gate did not reach fixtures
    if section.measurement.by_device(figure) is None:
        return unchecked("also_gate", section, figure)
    why = Note("not_yet_recorded", figure=figure, section=section.id)
    return (
        Findings(incomplete=[why])
        if record.get("migrated_from") == 1
        else Findings(unrecorded=[why])
    )


def _compare(
    section: Section, record: Record, figure: str, circumstances: Circumstances, change: StateChange
) -> Iterator[Findings]:
    """Devices are compared by rank, the busiest with the busiest: which did what may change."""
    measurement = section.measurement
    plain = {d: max(size, 0) for d, size in (section.sizes(figure) or {}).items()}
    own_limit = repeatable_sizes(record, "own_peak" if "own_peak" in record else "peak")[0]
    if (inheriting := allowances.own_peak_when_inheriting(record, change)) is not None:
        own_limit = min(own_limit, inheriting)
    values = {
        device: _comparable(section, record, figure, device, circumstances, change, own_limit)
        for device in plain
    }
    ranked = sorted(values, key=lambda device: -values[device])
    baselines = zip(recorded_sizes(record, figure), repeatable_sizes(record, figure), strict=True)
    for device, (shown, recorded) in zip(ranked, baselines, strict=False):
        value, allowed = values[device], _allowed(section, record, figure, shown, circumstances)
        slack = _slack_for_workspaces(figure, record, circumstances, measurement.devices[device])
        if figure in WIDE:
            allowed += slack + allowances.for_another_order(figure, measurement, record, change)
        elif figure == "own_peak":
            recorded = recorded if inheriting is None else min(recorded, inheriting)
            recorded += change.built_and_freed
        elif figure not in OF_HOST:
            if figure == "peak" and change.borrowed:  # perhaps before it freed older memory
                recorded = max(recorded, own_limit)
            recorded += change.less_to_free
        else:
            recorded -= min(change.pinned_inherited, _pinned_left_by(record))
        subject = section.subject(figure, device)
        if value > recorded + allowed and figure in OF_HOST and change.borrowed:
            yield Findings(incomplete=[Note("not_compared", subject=subject)])
            continue
        if value > recorded + allowed:
            if plain[device] - value == shown - recorded:  # the same was left out of both
                cause = _rise(subject, figure, plain[device], shown, allowed)
            else:
                aside = _WITHOUT_STATE if change.lowers_figures else _WITHOUT_CHANCE
                cause = _rise(subject, figure, value, recorded, allowed, corrected_for=aside)
        elif (
            figure == "peak"
            and circumstances.workspace_moved != "now kept"  # for longer, so beside more tensors
            and _rose_on_workspaces(section, record, device, change, allowed)
        ):
            cause = _rise(
                subject, figure, plain[device], recorded_sizes(record, figure)[0], allowed
            )
        elif recorded - value <= max(allowed, MiB, shown * _NOTABLE_GAIN_PERCENT // 100) + slack:
            continue
        elif measurement.failed_allocations and figure in PEAKS:
            cause = Note(
                "fell_by_running_out", subject=subject, actual=plain[device], baseline=shown
            )
        else:
            if not change.lowers_figures and _is_news(figure, section, record):
                gain = Note("improved", figure=figure, actual=plain[device], baseline=shown)
                yield Findings(incomplete=[gain])
            continue
        excess = abs(value - recorded)
        yield failed(Failure("baseline", section.id, cause, figure, device, excess=excess))


def _comparable(
    section: Section,
    record: Record,
    figure: str,
    device: int,
    circumstances: Circumstances,
    change: StateChange,
    own_limit: int,
) -> int:
    """One device's figure, without what chance and the order of tests have added to it."""
    measurement = section.measurement
    figures = measurement.devices[device]
    value = plain = max(int(getattr(figures, figure)), 0)
    if record.get("migrated_from") != 1:  # which has the plain figures
        value = figures.repeatable.get(figure, plain)
    if circumstances.has_older_rules and measurement.processes:
        value = min(value, plain)  # under which a child's garbage did not count as held
    if figure == "peak" and circumstances.workspace_moved == "now kept":
        value = min(value, _without_any_workspace(figures))
    if change.borrowed or change.pinned_borrowed:
        value -= allowances.rise_from_borrowing(figure, measurement, device, change, own_limit)
    if figure == "own_peak" and change.inherited_by_holder and not change.borrowed:
        least = allowances.own_peak_with_gradients(measurement, device, record, change)
        if least > repeatable_sizes(record, figure)[0]:
            value = max(value, least)
    return value


def _allowed(
    section: Section, record: Record, figure: str, recorded: int, circumstances: Circumstances
) -> int:
    tolerance, also_gate = section.keywords.get("tolerance"), section.also_gate
    if figure == "residual" and record.get("migrated_from") == 1:
        tolerance = tolerance or DEFAULT_TOLERANCE  # it has no record of small shared state
    allowed = allowed_change(
        figure, recorded, tolerance, also_gate, on_real_card=circumstances.on_real_card
    )
    is_close = figure == "non_torch" and figure in also_gate
    allowed += growth_of_caches(section, record) if figure == "non_torch" else 0
    return allowed + circumstances.non_torch_allowance * is_close


def _pinned_left_by(record: Record) -> int:
    return recorded_sizes(record, "pinned_residual")[0] if "pinned_residual" in record else 0


def _without_any_workspace(figures: Figures) -> int:
    """The repeatable peak, without even the workspaces that further streams keep."""
    if figures.peak_without_workspaces is None or figures.own_peak is None:
        return figures.repeatable["peak"]
    return figures.peak_without_workspaces + figures.repeatable["own_peak"] - figures.own_peak


def _slack_for_workspaces(
    figure: str, record: Record, circumstances: Circumstances, figures: Figures
) -> int:
    """How far `figure` may be from its baseline merely because torch has moved the workspace."""
    if not (circumstances.workspace_moved and BESIDE_WORKSPACE in figures.repeatable):
        return 0
    if figure == "peak" and "own_peak" in record:  # which has no workspace, and shows a real fall
        return max(repeatable_sizes(record, "peak")[0] - repeatable_sizes(record, "own_peak")[0], 0)
    return _WORKSPACES_OF_TWO_THREADS if figure in ("peak", "reserved", "reserved_residual") else 0


def _rose_on_workspaces(
    section: Section, record: Record, device: int, change: StateChange, allowed: int
) -> bool:
    """The repeatable peak leaves workspaces out, so it may lie in a load while the real one lies in
    the work that follows. That work's rise counts once the real peak shows it too."""
    figures, allowed = section.measurement.devices[device], allowed + change.less_to_free
    return (
        BESIDE_WORKSPACE in record
        and not change.borrowed
        and figures.repeatable.get(BESIDE_WORKSPACE, 0) > record[BESIDE_WORKSPACE] + allowed
        and (figures.peak or 0) > recorded_sizes(record, "peak")[0] + allowed
    )


def _is_news(figure: str, section: Section, record: Record) -> bool:
    """Whether a fall in `figure` says more than that of peak, or than what ran before."""
    if figure == "peak" and Note("graph_alive") in section.measurement.coded_notes:
        return False  # it may have found its workspaces in place
    if figure == "own_peak":
        return (section.measurement.peak or 0) > recorded_sizes(record, "peak")[0] - MiB
    if figure in WIDE:  # another order can spare it work that its baseline did
        return bool(section.measurement.found == record.get("found", {}))
    return True


def _rise(
    subject: str, figure: str, actual: int, baseline: int, allowed: int, corrected_for: str = ""
) -> Note:
    return Note(
        "rose",
        subject=subject,
        corrected_for=corrected_for,
        excess=actual - baseline,
        percentage=percentage(actual, baseline),
        actual=actual,
        baseline=baseline,
        allowed=allowed,
        remedy=FIGURES[figure].advice if figure in ("reserved", "reserved_residual") else "",
    )
