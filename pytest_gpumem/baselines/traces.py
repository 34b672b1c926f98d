"""What a baseline keeps of a trace, and what has grown since."""

from __future__ import annotations

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from pytest_gpumem.data import kinds
from pytest_gpumem.data.kinds import Parts
from pytest_gpumem.data.results import Route, Site, TraceData

_DIRECT = ""  # the key of a route through no library


def record_of_trace(trace: TraceData, further: Sequence[str]) -> dict[str, Any]:
    """The lines behind `reserved` and `collected` are kept only if `further` names them."""
    sites = {"peak": trace["peak"], "residual": trace["residual"]}
    if trace["own_peak"]:
        sites["own_peak"] = trace["own_peak"]
    for figure, found in (("reserved", trace["reserved"]), ("collected", trace["collected"])):
        if figure in further:
            sites[figure] = found
    routes = {figure: routes_by_site(found) for figure, found in sites.items()}
    record = {
        "sites": {figure: dict(sizes_by_site(found)) for figure, found in sites.items()},
        "routes": {figure: by_site for figure, by_site in routes.items() if by_site},
        "kinds": {figure: busiest_first(cards) for figure, cards in trace["parts"].items()},
    }
    return {key: value for key, value in record.items() if value}


def record_less_residual(record: Mapping[str, Any]) -> dict[str, Any]:
    """A baseline's trace without what its section left behind."""
    less = dict(record)
    if left := record.get("sites", {}).get("residual"):
        less["sites"] = {f: Counter(sizes) - Counter(left) for f, sizes in record["sites"].items()}
    if left := record.get("routes", {}).get("residual"):
        less["routes"] = {f: _less(routes, left) for f, routes in record["routes"].items()}
    if left := record.get("kinds", {}).get("residual"):
        less["kinds"] = {
            figure: list(map(_less, cards, chain(left, repeat({}))))
            for figure, cards in record["kinds"].items()
        }
    return less


def trace_less_residual(trace: TraceData) -> TraceData:
    """The peaks of a trace without what its section left behind."""
    left = {(site["device"], _site_key(site)): site for site in trace["residual"]}

    def site_less(site: Site) -> Site:
        if not (kept := left.get((site["device"], _site_key(site)))):
            return site
        sizes = {(_route_key(route), route["kind"]): route["size"] for route in kept["routes"]}
        routes = [
            route
            | {"size": max(route["size"] - sizes.get((_route_key(route), route["kind"]), 0), 0)}
            for route in site["routes"]
        ]
        return site | {"size": max(site["size"] - kept["size"], 0), "routes": routes}

    parts_left = trace["parts"].get("residual", {})
    return trace | {
        "peak": list(map(site_less, trace["peak"])),
        "own_peak": list(map(site_less, trace["own_peak"])),
        "parts": {
            figure: {card: _less(parts, parts_left.get(card, {})) for card, parts in cards.items()}
            for figure, cards in trace["parts"].items()
        },
    }


def _less(sizes: Parts, left: Parts) -> Parts:
    return {key: dict(Counter(each) - +Counter(left.get(key, {}))) for key, each in sizes.items()}


def busiest_first(cards: Mapping[str, Parts]) -> list[Parts]:
    return sorted(cards.values(), key=kinds.total, reverse=True)


def sizes_by_site(sites: Iterable[Site]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for site in sites:
        sizes[_site_key(site)] += site["size"]
    return sizes


def routes_by_site(sites: Iterable[Site]) -> dict[str, dict[str, int]]:
    """Only for the lines that call into a library."""
    sizes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for site in sites:
        for route in site["routes"]:
            sizes[_site_key(site)][_route_key(route)] += route["size"]
    return {key: dict(routes) for key, routes in sizes.items() if routes.keys() != {_DIRECT}}


def grown_sites(
    sites: Sequence[Site], before: Mapping[str, int], routes_before: Mapping[str, Mapping[str, int]]
) -> list[tuple[int, Site, int]]:
    """The lines that hold more than `before` has for them, largest rise first, each with that rise
    and the number of cards that it is summed over.

    Each comes with only its routes that grew, and their rises as their sizes.
    """
    sizes = sizes_by_site(sites)
    earlier = _earlier_keys(sizes, before)
    rises = Counter({key: size - before.get(earlier[key], 0) for key, size in sizes.items()})
    grown = []
    for key, rise in rises.most_common():
        if rise > 0:
            same = [site for site in sites if _site_key(site) == key]
            direct = {_DIRECT: before.get(earlier[key], 0)}
            routes = _grown_routes(same, routes_before.get(earlier[key], direct))
            site = same[0] | {"count": sum(each["count"] for each in same)}
            if routes:
                site["routes"], site["library"] = routes, routes[0]["library"]
            grown.append((rise, site, len({each["device"] for each in same})))
    return grown


def grown_lines(now: Mapping[str, int], before: Mapping[str, int]) -> list[tuple[str, int]]:
    """The same for two recorded traces: each line's key and its rise."""
    earlier = _earlier_keys(Counter(now), before)
    return (+Counter({key: now[key] - before.get(earlier[key], 0) for key in now})).most_common()


def _grown_routes(sites: list[Site], before: Mapping[str, int]) -> list[Route]:
    sizes: Counter[str] = Counter()
    first: dict[str, Route] = {}
    for route in (route for site in sites for route in site["routes"]):
        sizes[_route_key(route)] += route["size"]
        first.setdefault(_route_key(route), route)
    earlier = _earlier_keys(sizes, before)
    rises = Counter({key: size - before.get(earlier[key], 0) for key, size in sizes.items()})
    return [first[key] | {"size": rise} for key, rise in (+rises).most_common()]


def _earlier_keys(now: Counter[str], before: Mapping[str, int]) -> dict[str, str]:
    """Each line's key in the baseline. An edited line has that of a like one that its function has
    lost, or all that it holds would count as growth."""
    earlier = {key: key for key in now}
    lost: defaultdict[str, list[str]] = defaultdict(list)
    for key in sorted(before.keys() - now.keys()):
        function, _, code = key.partition(": ")
        lost[function].append(code)
    for key, _ in now.most_common():
        function, _, code = key.partition(": ")
        if key not in before and (like := difflib.get_close_matches(code, lost[function], n=1)):
            lost[function].remove(like[0])
            earlier[key] = f"{function}: {like[0]}"
    return earlier


def _site_key(site: Site) -> str:
    """Names a line by its text, so that it is still found after lines above it are added."""
    if not site["line"]:  # a cuBLAS workspace, say
        return site["file"]
    backward = " (backward)" if site["backward"] else ""
    return f"{site['file']} in {site['function']}: {site['code']}{backward}"


def _route_key(route: Route) -> str:
    if not route["library"]:
        return _DIRECT
    return f"{re.sub(r':[0-9]+ in ', ' in ', route['library'])}: {route['code']}"
