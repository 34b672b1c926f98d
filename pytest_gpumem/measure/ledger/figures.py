"""From the levels of a section to its figures."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from pytest_gpumem.data.figures import BESIDE_WORKSPACE, FIGURES, Figures
from pytest_gpumem.measure.ledger.span import NEVER, Step


def figures_of(device: Step, host: Step, unknown: Container[str]) -> Figures:
    if "peak" in unknown:
        return Figures()
    sizes: dict[str, Any] = {"peak_without_workspaces": device["tensors"].rise}
    for name, figure in FIGURES.items():
        span = (device if figure.per_device else host)[figure.level]
        sizes[name] = span.change if figure.at_end else span.rise
    # A request that a gap in older segments served needed room all the same.
    sizes["reserved"] = max(sizes["reserved"] - device["compilers_reserve"].rise, sizes["peak"])
    repeatable = {"peak": device["repeatable"].rise, "own_peak": device["own_repeatable"].rise}
    if (beside := device.get("beside_workspace")) and beside.rise > NEVER // 2:
        repeatable[BESIDE_WORKSPACE] = max(beside.rise, 0)
    if host["pinned_by_timing"].rise:
        # A baseline then holds zero in place of a figure that the next run would not repeat.
        repeatable["pinned"] = 0
        if _is_loading_at_a_boundary(host):
            repeatable["pinned_residual"] = 0
    known = {name: size for name, size in sizes.items() if name not in unknown}
    return Figures(**known, in_use=device["total"].rise > 0, repeatable=repeatable)


def _is_loading_at_a_boundary(host: Step) -> bool:
    at_start = host["total_loaders"].rise - host["loaders"].rise
    return at_start > 0 or at_start + host["loaders"].change > 0
