"""One thing to try on a machine: a probe, a main path or a workload."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pytest_gpumem.hardware.findings import Finding
from pytest_gpumem.hardware.lab import Lab


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[[Lab], Finding]
    meaning: str
    """What a failure means for the user's figures."""
    needs: tuple[str, ...] = ()
    """The modules without which it is skipped."""
    essential: bool = True
    """Whether running out of time before its end is a failure."""
