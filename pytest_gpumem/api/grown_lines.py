"""Which lines grow in a loop. Most of what a training step holds is large and does not grow."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from pytest_gpumem.data.results import Route, Site, TraceData


def growth_in(traces: Sequence[TraceData]) -> TraceData:
    """From the traces after some steps, one that lists only what each line has gained."""
    return {
        **traces[-1],
        "residual": _grown([trace["residual"] for trace in traces]),
        "collected": _grown([trace["collected"] for trace in traces]),
        "reserved": _grown([trace["reserved"] for trace in traces]),
        "parts": {figure: {} for figure in traces[-1]["parts"]},
    }


def _grown(moments: Sequence[Sequence[Site]]) -> list[Site]:
    """The line that grew most often comes first: a batch of changing size also shrinks."""
    grown = []
    for last in moments[-1]:
        course = [next((s for s in sites if _line(s) == _line(last)), None) for sites in moments]
        counts = [site["count"] if site else 0 for site in course]
        sizes = [site["size"] if site else 0 for site in course]
        steadiness = max(_rises_less_falls(counts), _rises_less_falls(sizes))
        if steadiness > 0 and sizes[-1] > sizes[0]:
            routes = _grown_routes(course)
            gained: Site = {
                **last,
                "size": sizes[-1] - sizes[0],
                "count": counts[-1] - counts[0],
                "routes": routes,
                "library": routes[0]["library"] if routes else last["library"],
            }
            grown.append((steadiness, gained))
    grown.sort(key=lambda each: (-each[0], -each[1]["size"]))
    return [site for steadiness, site in grown if 2 * steadiness >= grown[0][0]]


def _grown_routes(course: Sequence[Site | None]) -> list[Route]:
    """All of `trainer.train()` is one line of the user's, so the library's line must be right."""
    moments = [
        {(route["library"], route["kind"]): route for route in site["routes"]} if site else {}
        for site in course
    ]
    grown: list[tuple[int, Route]] = []
    for key, last in moments[-1].items():
        sizes = [routes[key]["size"] if key in routes else 0 for routes in moments]
        if sizes[-1] > sizes[0]:
            grown.append((_rises_less_falls(sizes), {**last, "size": sizes[-1] - sizes[0]}))
    return [route for _, route in sorted(grown, key=lambda each: (-each[0], -each[1]["size"]))]


def _line(site: Site) -> tuple[int, str, int, bool]:
    return site["device"], site["file"], site["line"], site["backward"]


def _rises_less_falls(levels: Sequence[int]) -> int:
    return sum((b > a) - (b < a) for a, b in itertools.pairwise(levels))
