"""The plugin's main paths. Each check must pass a sound program and fail a faulty one."""

from __future__ import annotations

import shutil
from dataclasses import replace
from functools import partial

from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.hardware.findings import Finding, Stopped, describe, expect, gated_figures, ok_if
from pytest_gpumem.hardware.lab import Lab, Run
from pytest_gpumem.hardware.steps import Step

_GATED = "case_paths.py::test_gated"


def _require_failure(run: Run, check: str) -> None:
    if set(run.checks_failed) != {check}:
        instead = run.error or "it passed"
        raise Stopped("failed", f"a faulty program should fail {check!r}: {instead}", run.output)


def baselines(lab: Lab) -> Finding:
    shutil.rmtree(lab.folder / "baselines", ignore_errors=True)
    recorded = gated_figures(lab.passing(_GATED, "--gpumem-update-baselines").test)
    again = gated_figures(lab.passing(_GATED, "--gpumem-strict").test)
    if again != recorded:
        return Finding("failed", f"recorded {describe(recorded)}, then saw {describe(again)}")
    (switch := lab.folder / "grow").touch()
    try:
        grown = lab.pytest(_GATED, "--gpumem-strict", "--gpumem-trace")
    finally:
        switch.unlink()
    _require_failure(grown, "baseline")
    trace = grown.test["trace"]
    named = trace and any("64 * MiB" in site["code"] for site in trace["peak"])
    traced = "the trace names its line" if named else "the trace lacks its line"
    return Finding(ok_if(named), f"recorded and held; 64 MiB more fails, and {traced}", recorded)


def both_sides(check: str, sound: str, faulty: str, lab: Lab) -> Finding:
    figures = gated_figures(lab.passing(f"case_paths.py::{sound}").test)
    _require_failure(lab.pytest(f"case_paths.py::{faulty}"), check)
    return Finding("ok", f"a sound program passes, and a faulty one fails {check!r}", figures)


def out_of_memory(lab: Lab) -> Finding:
    run = lab.pytest("case_paths.py::TestOutOfMemory")
    _require_failure(replace(run, tests=run.tests[:1]), "out of memory")
    finding = expect(run.test, peak=16 * MiB)
    return replace(finding, seen=f"it fails its test, and the next has {finding.seen}")


def isolation(lab: Lab) -> Finding:
    return expect(lab.passing("case_paths.py::test_isolated").test, peak=16 * MiB)


def shared_card(lab: Lab) -> Finding:
    options = "-p", "xdist.plugin", "-n", "2", "--gpumem-share-gpus"
    run = lab.passing("case_paths.py::test_shared_card", *options)
    findings = [expect(test, peak=16 * MiB) for test in (run.test, *run.tests)]
    return next((finding for finding in findings if finding.status != "ok"), findings[0])


def report(kind: str, lab: Lab) -> Finding:
    path = lab.folder / f"report.{kind}"
    lab.passing(_GATED, f"--gpumem-{kind}={path}")
    listed = path.exists() and "test_gated" in path.read_text(encoding="utf-8")
    return Finding(ok_if(listed), f"it {'lists' if listed else 'lacks'} the test")


PATHS = [
    Step("baselines", baselines, "The gate fails sound tests or passes growth."),
    Step(
        "estimates",
        partial(both_sides, "estimate", "test_estimate[512]", "test_estimate[1024]"),
        "Profiles and estimates cannot be trusted here.",
    ),
    Step(
        "leaks",
        partial(both_sides, "leak", "test_leak[steady]", "test_leak[leaky]"),
        "assert_no_leak cannot be trusted here.",
    ),
    Step(
        "sweeps",
        partial(both_sides, "assert_growth", "test_sweep[1]", "test_sweep[2]"),
        "Sweeps cannot be trusted here.",
    ),
    Step("out of memory", out_of_memory, "A test that runs out of memory spoils later ones."),
    Step("isolation", isolation, "Tests with isolate=True have wrong figures, or none."),
    Step("shared card", shared_card, "--gpumem-share-gpus does not work here.", ("xdist",)),
    Step("markdown report", partial(report, "markdown"), "--gpumem-markdown does not work here."),
    Step(
        "html report",
        partial(report, "html"),
        "--gpumem-html does not work here.",
        ("jinja2", "plotly"),
    ),
]
