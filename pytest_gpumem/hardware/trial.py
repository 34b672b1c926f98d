"""Run steps one by one, printing and recording each as it ends."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from pytest_gpumem import simulator
from pytest_gpumem.hardware.findings import Finding, Status, Stopped
from pytest_gpumem.hardware.lab import Lab, OutOfTime, open_lab
from pytest_gpumem.hardware.paths import PATHS
from pytest_gpumem.hardware.probes import CUDA, PROBES
from pytest_gpumem.hardware.recording import Recording
from pytest_gpumem.hardware.steps import Step
from pytest_gpumem.hardware.workloads import WORKLOADS
from pytest_gpumem.report.markup import one_line

STEPS = [*PROBES, *PATHS, *(workload.as_step() for workload in WORKLOADS)]

_SECONDS_TO_FINISH = 5  # for Python's start, and for clearing up


def examine(steps: Sequence[Step], path: Path | None, seconds: float | None = None) -> bool:
    """Run `steps` on this machine's first GPU, within `seconds`. True if none failed."""
    recording = Recording.begin((s.name for s in steps), simulated=bool(simulator.active()))
    if path:
        recording.save(path)
    if recording.simulated:
        print("A REHEARSAL on the simulator: none of these figures is from a real GPU.")
    width = max(len(step.name) for step in steps)
    with open_lab() as lab:
        if seconds is not None:
            lab.deadline = time.monotonic() + seconds - _SECONDS_TO_FINISH
        for step, finding in run_steps(lab, steps, recording):
            if path:
                recording.save(path)
            print(*_lines(step, finding, width), sep="\n", flush=True)
    print(*_summary(recording), sep="\n")
    if path:
        print(f"Recorded in {path}")
    return all(finding.status != "failed" for finding in recording.steps.values())


def run_steps(
    lab: Lab, steps: Sequence[Step], recording: Recording
) -> Iterator[tuple[Step, Finding]]:
    """Give each step's finding, once it is in `recording`."""
    for step in steps:
        start = time.monotonic()
        if step is CUDA or recording.card:
            finding = run_step(lab, step)
        else:
            finding = Finding("skipped", "needs CUDA")
        recording.pending.remove(step.name)
        recording.steps[step.name] = finding
        recording.seconds[step.name] = round(time.monotonic() - start, 1)
        yield step, finding


def run_step(lab: Lab, step: Step) -> Finding:
    if missing := [module for module in step.needs if not find_spec(module)]:
        return Finding("skipped", f"needs {' and '.join(missing)}")
    try:
        return step.run(lab)
    except Stopped as stopped:
        return stopped.finding
    except OutOfTime:
        return Finding("failed" if step.essential else "skipped", "no time was left")


def _lines(step: Step, finding: Finding, width: int) -> Iterator[str]:
    failed = finding.status == "failed"
    status = "FAILED" if failed else finding.status
    yield one_line(f"{status:<8} {step.name:<{width}}  {finding.seen}")
    if failed:
        for text in (*finding.notes, step.meaning):
            yield f"{'':<8} {one_line(text)}"


def _summary(recording: Recording) -> Iterator[str]:
    counts = Counter(finding.status for finding in recording.steps.values())
    totals = ", ".join(f"{counts[status]} {status}" for status in get_args(Status))
    yield ""
    yield f"{totals}, in {sum(recording.seconds.values()):.0f} s on {recording.origin}."
    if counts["failed"]:
        yield "pytest-gpumem cannot be fully trusted here: see the lines marked FAILED."
