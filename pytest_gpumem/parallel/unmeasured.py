"""Results for tests that could not give their own: they crashed, or were never run."""

from __future__ import annotations

import pytest

from pytest_gpumem.checks.failure import Failure, SectionId
from pytest_gpumem.checks.keywords import Checks
from pytest_gpumem.config.spec import spec_of
from pytest_gpumem.data.results import Outcome, Result
from pytest_gpumem.judge import sections
from pytest_gpumem.judge.gate import Section
from pytest_gpumem.measure.measurement import Measurement

CRASH = "crash"

Identity = tuple[str, str, int | None, str | None, str | None]
"""A test's node id, path, line, model and quant."""


def identity_of(item: pytest.Item) -> Identity:
    spec = spec_of(item)
    return spec.nodeid, spec.path, spec.line, spec.model, spec.quant


def not_run(identity: Identity, reason: str, outcome: Outcome = "skipped") -> Result:
    nodeid, path, line, model, quant = identity
    section = sections.section_of(Section(SectionId(), Measurement(), Checks()), 0.0)
    section["notes"] = [f"not measured: {reason}"]
    return {
        **section,
        "nodeid": nodeid,
        "path": path,
        "line": line,
        "model": model,
        "quant": quant,
        "gpu": None,
        "gpus_used": 0,
        "environment": {},
        "verdict": "not measured",
        "outcome": outcome,
        "gated": False,
        "recordable": False,
        "phases": [],
        "fixtures": [],
        "sweeps": [],
        "timeline": {},
        "failures": [],
        "hints": [],
    }


def crashed(identity: Identity, message: str) -> Result:
    result = not_run(identity, "its process crashed")
    fail(result, CRASH, message)
    return result


def fail(result: Result, check: str, message: str) -> None:
    result["failures"].append(Failure(check, SectionId(), message).to_data())
    result["verdict"], result["recordable"] = "failed", False
    if result["outcome"] != "xfailed":
        result["outcome"] = "failed"
