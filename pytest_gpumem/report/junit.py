"""A test's figures as properties of its JUnit XML entry."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pytest_gpumem.data.results import FIGURES, Result, SectionData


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
    for phase in result["phases"]:
        properties[f"phase.{phase['name']}.peak"] = phase["peak"]
        properties[f"phase.{phase['name']}.residual"] = phase["residual"]
    return [(f"gpumem.{name}", value) for name, value in properties.items() if value is not None]


def _sizes(section: SectionData) -> Iterator[tuple[str, object]]:
    figures: Mapping[str, object] = section
    for name in FIGURES:
        yield name, figures[name]
    if baseline := section["baseline"]:
        yield "baseline.peak", baseline["peak"]
        yield "baseline.residual", baseline["residual"]
    if estimate := section["estimate"]:
        yield "estimate", estimate["peak"]
