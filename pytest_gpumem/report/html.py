"""The HTML report: one file that holds its data, its scripts and Plotly, and asks for nothing."""

from __future__ import annotations

from importlib.resources import files

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from pytest_gpumem.data.figures import FIGURES
from pytest_gpumem.data.results import Results
from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.report import overview

_PAGE = files(__package__) / "page"


def render(results: Results) -> str:
    tests = overview.worst_first(results["tests"])
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["size"] = format_size
    return environment.from_string(_asset("page.html")).render(
        overview=overview,
        tests=tests,
        data=[{**test, "remark": overview.outcome_remark(test)} for test in tests],
        figures={name: figure.meaning for name, figure in FIGURES.items()},
        grid=overview.model_grid(tests),
        cards=overview.cards(tests),
        simulated=overview.simulation_notice(tests),
        environment=overview.environment(results),
        asset=lambda name: Markup(_asset(name)),
        plotly=Markup(get_plotlyjs()),
    )


def _asset(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")
