"""The allocator's events, and what else is known about them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Event = dict[str, Any]
"""An entry of torch's history, with its "action", "addr" and "size". The ledger may add:

    workspace  it is cuBLAS's, and torch's counters have it at this size
    scratch    a compiler took it for tuning, and gave it back
    garbage    the garbage collector freed it
"""

MOVES_LEVEL = ("alloc", "free_requested")
"""A free counts when it is asked for, however far behind the GPU is."""


def level_change(event: Event) -> int:
    action = event["action"]
    size: int = event["size"]
    return size if action == "alloc" else -size if action == "free_requested" else 0


class Counts(NamedTuple):
    """A moment on one device. Clocks are too coarse, so time is counted in events."""

    allocations: int = 0
    frees: int = 0

    @property
    def events(self) -> int:
        return self.allocations + self.frees


@dataclass
class Marks:
    """Who made which of one device's events. Each is known by its number since the process began:
    `range(7, 9)` under `collections` means the eighth and ninth free."""

    collections: list[range] = field(default_factory=list)
    """The frees of each automatic garbage collection."""
    full_collections: list[int] = field(default_factory=list)
    """How many events there had been each time that the program's `gc.collect()` returned."""
    backward: int | None = None
    """How many events there had been as the latest backward pass ended."""
    compiling: list[range] = field(default_factory=list)
    """The allocations that a compiler made."""
    compilers_reserve: int = 0
    """The bytes that the allocator reserved meanwhile."""
    boundary_collection: range = range(0)
    """The frees of the plugin's own collection."""
    workspace_frees: list[range] = field(default_factory=list)
    """The frees with which the plugin or torch cleared cuBLAS's workspaces."""
