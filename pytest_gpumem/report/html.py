"""The HTML report: one file that holds its data, its scripts and Plotly, and asks for nothing."""

from __future__ import annotations

from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from pytest_gpumem.data.figures import FIGURES, NOTABLE_ON_HOST
from pytest_gpumem.data.kinds import KINDS
from pytest_gpumem.data.results import Result, Results, SectionData
from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.report import capacities, overview

_PAGE = files(__package__) / "page"


def render(results: Results) -> str:
    tests = overview.worst_first(results["tests"])
    return render_page(
        "page.html",
        overview=overview,
        tests=tests,
        headline=overview.headline(results),
        has_failed=overview.has_failed(results),
        errors=results.get("errors", []),
        against=overview.against_notice(tests),
        data=list(map(_test_data, tests)),
        figures={
            name: {"meaning": figure.meaning, "least": 0 if figure.per_device else NOTABLE_ON_HOST}
            for name, figure in FIGURES.items()
        },
        kinds=KINDS,
        grid=overview.model_grid(tests),
        cards=overview.cards(tests),
        simulated=overview.simulation_notice(tests),
        environment=overview.environment(results),
    )


def render_page(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["size"] = format_size
    return environment.get_template(template).render(
        asset=lambda name: Markup(_asset(name)), plotly=Markup(get_plotlyjs()), **values
    )


def _test_data(test: Result) -> dict[str, Any]:
    """With the words that the other reports use, so that the page cannot disagree with them."""
    fullest = [
        {"device": room.device, "text": f"{room.left} left at the tightest moment: {room.taken}"}
        for room in overview.least_room([test])
    ]
    return {
        **_section_data(test),
        "phases": list(map(_section_data, test["phases"])),
        "fixtures": list(map(_section_data, test["fixtures"])),
        "capacities": [
            [row.name, row.fixture, row.costs, row.against_baseline, row.has_fallen]
            for row in capacities.rows_of(test)
        ],
        "remark": overview.outcome_remark(test),
        "fullest": fullest[0] if fullest else None,
    }


def _section_data(section: SectionData) -> dict[str, Any]:
    grown = [module for module, _ in overview.grown_modules(section)]
    return {**section, "change": overview.against_baseline(section), "grown": grown}


def _asset(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")
