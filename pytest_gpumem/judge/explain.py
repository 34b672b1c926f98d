"""What turns a figure into a lead: the lines behind it, and hints that the evidence supports."""

from __future__ import annotations

import dataclasses
import os
import shlex

from pytest_gpumem import simulator
from pytest_gpumem.baselines.entries import Record, grown_sites
from pytest_gpumem.checks.failure import Failure
from pytest_gpumem.config.options import Settings
from pytest_gpumem.data.results import Site
from pytest_gpumem.data.sizes import MiB, format_size
from pytest_gpumem.measure.measurement import Measurement
from pytest_gpumem.report.overview import location

AWAITS_BACKWARD = (
    "tensors are saved for a backward pass that never came; detach what is kept, or run under "
    "torch.inference_mode(), which each thread must enter for itself"
)

_SITES_SHOWN = 3
_PROCESSES_SHOWN = 8


def with_sites(failure: Failure, measurement: Measurement, record: Record | None = None) -> Failure:
    """Add the lines that hold the memory; against a traced baseline, those that grew."""
    if measurement.trace is None or failure.figure not in ("peak", "residual"):
        return failure
    at_peak = failure.figure == "peak"
    everywhere = measurement.trace["peak"] if at_peak else measurement.trace["residual"]
    sites = [site for site in everywhere if failure.device in (None, site["device"])]
    heading = "Held at the peak:" if at_peak else "Still held:"
    rows = [(format_size(site["size"]), site) for site in sites]

    recorded = (record or {}).get("sites", {}).get(failure.figure)
    if failure.check == "baseline" and recorded is not None:
        # A baseline's sites are of all devices together. Those of the failing one go first.
        ordered = sorted(everywhere, key=lambda site: site not in sites)
        if grown := [(rise, s) for rise, s in grown_sites(ordered, recorded) if s in sites]:
            heading = "Grew since the baseline:"
            rows = [(f"+{format_size(rise)}", site) for rise, site in grown]
    if not rows:
        return failure
    summary, _, advice = failure.message.partition("\n")
    lines = [describe_site(site, size) for size, site in rows[:_SITES_SHOWN]]
    return dataclasses.replace(failure, message="\n".join([summary, heading, *lines, advice]))


def with_processes(failure: Failure, measurement: Measurement) -> Failure:
    """Add each process's share, where a child has one."""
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


def describe_site(site: Site, size: str) -> str:
    blocks = f", {site['count']:,} blocks" if site["count"] > 1 else ""
    details = [site["code"], f"through {site['library']}" if site["library"] else ""]
    indented = (f"{'':15}{detail}" for detail in details if detail)
    return "\n".join([f"{size:>13}  {location(site)}{blocks}", *indented])


def hints(measurement: Measurement, check: str) -> list[str]:
    """What a failed part's own figures suggest."""
    found = []
    peak, collected, reserved = measurement.peak or 0, measurement.collected, measurement.reserved
    if collected and (check == "max_collected" or collected >= max(peak // 10, MiB)):
        found.append(
            f"{format_size(collected)} was freed only by the garbage collector: "
            "a reference cycle holds it"
        )
    idle = (reserved or 0) - peak
    if check in ("max_reserved", "out of memory") and idle >= max(peak // 4, 32 * MiB):
        found.append(
            f"the allocator reserved {format_size(idle)} more than was ever requested at once: "
            "fragmentation, which PYTORCH_ALLOC_CONF=expandable_segments:True may cure"
        )
    return found


def rerun_with_trace(nodeid: str, settings: Settings) -> str:
    path, separator, name = nodeid.partition("::")
    path = os.path.relpath(settings.root / path, settings.invocation_dir)
    command = ["pytest", path + separator + name, "--gpumem-trace", *settings.to_repeat]
    if simulation := simulator.active():
        command.append(f"--gpumem-simulate={simulation.spec}")
    return f"To see which lines hold the memory: {shlex.join(command)}"
