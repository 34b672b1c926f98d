"""A traced figure, split by kind of memory and by module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Final

KINDS: Final = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "kv_cache": "KV cache",
    "other": "other",
}
"""Each kind's key in the results, and its name in reports."""

NO_MODULE: Final = "(no module)"
WORKSPACES: Final = "(cuBLAS workspaces)"

Parts = dict[str, dict[str, int]]
"""One card's bytes, by kind and then by module. Freeing older memory makes a part negative."""

_MOST_OF = 0.75


def by_kind(parts: Parts) -> dict[str, int]:
    return {kind: sum(parts.get(kind, {}).values()) for kind in KINDS}


def by_module(parts: Parts) -> dict[str, int]:
    """Largest first."""
    sizes: Counter[str] = Counter()
    for modules in parts.values():
        sizes.update(modules)
    return {module: size for module, size in sizes.most_common() if size}


def total(parts: Parts) -> int:
    return sum(by_kind(parts).values())


def grown(now: Mapping[str, int], before: Mapping[str, int]) -> list[tuple[str, int]]:
    """The kinds or modules that hold more than `before`, with how much, largest rise first.

    Workspaces never count: how many there are depends on which threads ran.
    """
    rises = Counter(now)
    rises.subtract(before)
    return [(key, rise) for key, rise in rises.most_common() if rise > 0 and key != WORKSPACES]


def module_with_most(sizes: Mapping[str, int]) -> str | None:
    """The innermost module that, with those inside it, has three quarters of `sizes`."""
    within: Counter[tuple[str, ...]] = Counter()
    for module, size in sizes.items():
        path = tuple(module.split("."))
        within.update({path[:depth]: size for depth in range(1, len(path) + 1)})
    enough = [path for path, size in within.items() if size >= _MOST_OF * sum(sizes.values())]
    innermost = max(enough, key=len, default=None)
    module = ".".join(innermost or ())
    return None if module in ("", NO_MODULE) else module
