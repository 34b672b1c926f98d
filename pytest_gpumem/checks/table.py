"""The table of checks that keywords ask for, on the marker, a phase or a sweep.

A row's keywords are accepted, validated and listed in `pytest --markers` from here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pytest_gpumem.checks import estimate, limits
from pytest_gpumem.checks.failure import Findings, combined
from pytest_gpumem.checks.keywords import (
    Parser,
    parse_estimate,
    parse_figures,
    parse_flag,
    parse_number,
)
from pytest_gpumem.checks.section import Circumstances, Keywords, Section
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.figures import FIGURES, MAY_ALSO_GATE
from pytest_gpumem.data.sizes import Allowance, parse_size
from pytest_gpumem.measure.measurement import NO_EXTRAS, Needs


class Check(NamedTuple):
    keywords: Mapping[str, Parser]
    run: Callable[[Section, Circumstances], Findings] | None
    """Called if one of its keywords is given. None for the baseline, which the judge compares."""
    inherited: bool = False
    """Whether phases and fixtures take these keywords from their test."""


CHECKS = (
    *(Check({f"max_{name}": parse_size}, partial(limits.check_limit, name)) for name in FIGURES),
    Check({"max_imbalance": partial(parse_number, least=1)}, limits.check_imbalance),
    Check(
        {
            "estimate": parse_estimate,
            "max_undershoot": Allowance.parse,
            "max_overshoot": Allowance.parse,
        },
        estimate.check_estimate,
    ),
    Check(
        {
            "tolerance": Allowance.parse,
            "baseline": parse_flag,
            "also_gate": partial(parse_figures, among=MAY_ALSO_GATE),
        },
        None,
        inherited=True,
    ),
)

PARSERS = {name: parser for check in CHECKS for name, parser in check.keywords.items()}

_INHERITED = {name for check in CHECKS if check.inherited for name in check.keywords}
_NEEDS = {name: figure.needs for name, figure in FIGURES.items() if figure.needs}


def inherited(keywords: Keywords) -> Keywords:
    return {name: value for name, value in keywords.items() if name in _INHERITED}


def of_fixtures(keywords: Keywords) -> Keywords:
    """A test does not fit a card unless its wider fixtures can be set up there."""
    kept = _INHERITED | {"max_total"}
    return {name: value for name, value in keywords.items() if name in kept}


def needs_of(keywords: Keywords, expected: Estimate | None) -> Needs:
    """The costly extras that measuring must switch on for these checks."""
    also = keywords.get("also_gate", ()) if keywords.get("baseline", True) else ()
    needed: dict[str, Any] = {
        need: True for name, need in _NEEDS.items() if name in also or f"max_{name}" in keywords
    }
    if expected:
        needed["peak_without_workspaces"] = True
    if expected and expected.non_torch is not None:
        needed["non_torch"] = True
    if "max_residual" in keywords:
        needed["residual_limit"] = keywords["max_residual"]
    return Needs(**needed) if needed else NO_EXTRAS


def check_keywords(section: Section, circumstances: Circumstances) -> Findings:
    """Everything that needs no baseline."""
    if section.needed_at_least is not None:
        return estimate.check_floor(section, section.needed_at_least)
    given = section.keywords.keys()
    asked = [check.run for check in CHECKS if check.run and not given.isdisjoint(check.keywords)]
    findings = [run(section, circumstances) for run in asked]
    return combined([*findings, limits.check_failed_allocations(section)])
