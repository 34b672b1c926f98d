"""Known reasons why a test's figures will differ from run to run, each with its cure."""

from __future__ import annotations

import sys

import pytest

DRAWN = (
    "Hypothesis draws other examples in each run, so the figures cannot be steady; add "
    "@settings(derandomize=True), or use baseline=False with max_peak"
)
BENCHMARKED = (
    "torch.backends.cudnn.benchmark is on, so a convolution's peak depends on what ran before and "
    "on the card's free memory; turn it off in this test"
)


def causes(item: pytest.Item) -> list[str]:
    found = []
    test = getattr(item, "obj", None)
    settings = getattr(test, "_hypothesis_internal_use_settings", None)
    if settings and not settings.derandomize and _seed_of(item, test) is None:
        found.append(DRAWN)
    cudnn = sys.modules.get("torch.backends.cudnn")
    if getattr(cudnn, "benchmark", False) is True:
        found.append(BENCHMARKED)
    return found


def _seed_of(item: pytest.Item, test: object) -> object:
    own = getattr(test, "_hypothesis_internal_use_seed", None)
    return getattr(item.config.option, "hypothesis_seed", None) if own is None else own
