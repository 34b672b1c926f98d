"""A test's figures as properties of its JUnit XML entry."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_gpumem.data.figures import FIGURES, IN_BASELINES
from pytest_gpumem.data.results import Result, SectionData, size_of
from pytest_gpumem.report import capacities


def junit_properties(result: Result) -> list[tuple[str, object]]:
    """Return pairs for `user_properties`. Sizes are bytes, and unknown ones are left out."""
    checks = dict.fromkeys(failure["check"] for failure in result["failures"])
    properties: dict[str, object] = {
        "verdict": result["verdict"],
        "model": result["model"],
        "quant": result["quant"],
        "gpu": result["gpu"],
        **dict(_sizes(result)),
        "failed_checks": ", ".join(checks) or None,
        "notes": "; ".join(result["notes"]) or None,
    }
    for row in capacities.rows_of(result):
        name = f"fixture.{row.fixture}." * bool(row.fixture) + f"capacity.{row.name}"
        properties |= {name: row.data["number"], f"baseline.{name}": row.data["baseline"]}
    for phase in result["phases"]:
        properties |= {f"phase.{phase['name']}.{n}": size_of(phase, n) for n in IN_BASELINES}
    return [(f"gpumem.{name}", value) for name, value in properties.items() if value is not None]


def _sizes(section: SectionData) -> Iterator[tuple[str, object]]:
    for name in FIGURES:
        yield name, size_of(section, name)
    for name in IN_BASELINES:
        yield f"baseline.{name}", size_of(section["baseline"] or {}, name)
    if estimate := section["estimate"]:
        yield "estimate", estimate["peak"]
