"""What turns a figure into a lead: the lines behind it, and hints that the evidence supports."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from pytest_gpumem.baselines.entries import Record, grown_sites
from pytest_gpumem.checks.failure import Failure, Findings
from pytest_gpumem.checks.section import WHOLE_TEST
from pytest_gpumem.data.figures import FIGURES
from pytest_gpumem.data.results import OUT_OF_MEMORY, Site
from pytest_gpumem.data.sizes import MiB, format_size
from pytest_gpumem.judge.attempt import Attempt
from pytest_gpumem.measure.measurement import Measurement
from pytest_gpumem.report.overview import location

AWAITS_BACKWARD = (
    "tensors are saved for a backward pass that never came; detach what is kept, or run under "
    "torch.inference_mode(), which each thread must enter for itself"
)

_HEADINGS = {
    "peak": "Held at the peak:",
    "residual": "Still held:",
    "collected": "Freed only by the garbage collector:",
    "reserved": "The allocator reserved more for:",
}
_SITES_SHOWN = 3
_PROCESSES_SHOWN = 8


def explained(
    findings: Findings, measurement: Measurement, record: Record | None = None
) -> Findings:
    """`findings`, with the lines, processes and hints behind each failure."""
    if not findings.failures:
        return findings
    failures = [_explained(f, measurement, record) if f.figure else f for f in findings.failures]
    return dataclasses.replace(findings, failures=failures)


def out_of_memory(measurement: Measurement, asked_for: int | None) -> Failure:
    """The failure of a test that ran out."""
    lead = (
        f"out of memory: {format_size(asked_for)} was asked for, after a peak of "
        f"{format_size(measurement.peak)} in {WHOLE_TEST}."
    )
    if measurement.trace and (site := measurement.trace["out_of_memory"]):
        lead += f"\nAsked for at:\n{_describe_site(site, format_size(site['size']))}"
    advice = "\nHold less at once, or use a larger card."
    failure = _explained(Failure(OUT_OF_MEMORY, WHOLE_TEST, advice, "peak"), measurement, None)
    return dataclasses.replace(failure, message=lead + failure.message)


def first_line_behind(measurement: Measurement, figure: str) -> str:
    """Where the most of `figure` was allocated; empty with no trace."""
    moment = FIGURES[figure].sites
    sites = measurement.trace[moment] if measurement.trace and moment else []
    return location(sites[0]) if sites else ""


def hints_of(failures: Iterable[Failure], attempt: Attempt) -> list[str]:
    return list(dict.fromkeys([*(hint for f in failures for hint in f.hints), *attempt.hints]))


def environment_changes(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    if then == now or not then:
        return ""
    return "; ".join(
        f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in sorted(then.keys() | now.keys())
        if then.get(name) != now.get(name)
    )


def _explained(failure: Failure, measurement: Measurement, record: Record | None) -> Failure:
    failure = _with_processes(_with_sites(failure, measurement, record), measurement)
    return dataclasses.replace(failure, hints=(*failure.hints, *_hints(measurement, failure.check)))


def _with_sites(failure: Failure, measurement: Measurement, record: Record | None) -> Failure:
    """Add the lines that hold the memory; against a traced baseline, those that grew."""
    if measurement.trace is None or not (moment := FIGURES[failure.figure or ""].sites):
        return failure
    everywhere = measurement.trace[moment]
    sites = [site for site in everywhere if failure.device in (None, site["device"])]
    heading = _HEADINGS[moment]
    rows = [(format_size(site["size"]), site) for site in sites]

    recorded = (record or {}).get("sites", {}).get(moment)
    if failure.check == "baseline" and recorded is not None:
        # A baseline's sites are of all devices together. Those of the failing one go first.
        ordered = sorted(everywhere, key=lambda site: site not in sites)
        if grown := [(rise, s) for rise, s in grown_sites(ordered, recorded) if s in sites]:
            heading = "Grew since the baseline:"
            rows = [(f"+{format_size(rise)}", site) for rise, site in grown]
    if not rows:
        return failure
    summary, _, advice = failure.message.partition("\n")
    lines = [_describe_site(site, size) for size, site in rows[:_SITES_SHOWN]]
    return dataclasses.replace(failure, message="\n".join([summary, heading, *lines, advice]))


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
    summary, _, advice = failure.message.partition("\n")
    lines = [
        "\n".join([f"{format_size(size):>13}  {name}", *(f"{'':15}{note}" for note in notes)])
        for size, name, notes in sorted(rows, reverse=True)[:_PROCESSES_SHOWN]
    ]
    return dataclasses.replace(failure, message="\n".join([summary, "By process:", *lines, advice]))


def _describe_site(site: Site, size: str) -> str:
    blocks = f", {site['count']:,} blocks" if site["count"] > 1 else ""
    details = [site["code"], f"through {site['library']}" if site["library"] else ""]
    indented = (f"{'':15}{detail}" for detail in details if detail)
    return "\n".join([f"{size:>13}  {location(site)}{blocks}", *indented])


def _hints(measurement: Measurement, check: str) -> list[str]:
    """What a failed section's own figures suggest."""
    found = []
    peak, collected, reserved = measurement.peak or 0, measurement.collected, measurement.reserved
    if collected and (check == "max_collected" or collected >= max(peak // 10, MiB)):
        found.append(
            f"{format_size(collected)} was freed only by the garbage collector: "
            "a reference cycle holds it"
        )
    idle = (reserved or 0) - peak
    if check in ("max_reserved", OUT_OF_MEMORY) and idle >= max(peak // 4, 32 * MiB):
        found.append(
            f"the allocator reserved {format_size(idle)} more than was ever requested at once: "
            "fragmentation, which PYTORCH_ALLOC_CONF=expandable_segments:True may cure"
        )
    return found
