"""The meter cuts time at every boundary. These are the pieces, and their running totals."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_gpumem.data.figures import Figures


@dataclass
class Step:
    """What happened on one device between two boundaries, counted from the first."""

    rise: int = 0
    rise_without_workspaces: int | None = 0
    change: int = 0
    dip: int = 0
    """The lowest level on the way, where the allocator's history shows it."""
    collected: int = 0
    reserved_rise: int = 0
    reserved_change: int = 0
    non_torch_rise: int = 0
    """Counts only where it is above the change."""
    non_torch_change: int | None = 0
    in_use: bool = False
    failed_allocations: int = 0
    """Allocations that ran out of memory."""
    outline: tuple[tuple[int, int], ...] = ()
    """With a trace: the highest and last level in each of some equal outline of time."""


@dataclass
class Tally:
    """One device's running totals."""

    level: int = 0
    lowest: int = 0
    peak: int = 0
    peak_without_workspaces: int | None = 0
    collected: int = 0
    reserved_level: int = 0
    reserved: int = 0
    non_torch_level: int = 0
    non_torch: int | None = 0
    in_use: bool = False
    failed_allocations: int = 0

    def add(self, step: Step) -> None:
        self.peak = max(self.peak, self.level + step.rise)
        if self.peak_without_workspaces is None or step.rise_without_workspaces is None:
            self.peak_without_workspaces = None
        else:
            highest = self.level + step.rise_without_workspaces
            self.peak_without_workspaces = max(self.peak_without_workspaces, highest)
        self.lowest = min(self.lowest, self.level + min(step.dip, step.change))
        self.level += step.change
        self.collected += step.collected
        self.reserved = max(self.reserved, self.reserved_level + step.reserved_rise)
        self.reserved_level += step.reserved_change
        if self.non_torch is None or step.non_torch_change is None:
            self.non_torch = None
        else:
            highest = self.non_torch_level + max(step.non_torch_rise, step.non_torch_change)
            self.non_torch = max(self.non_torch, highest)
            self.non_torch_level += step.non_torch_change
        self.in_use |= step.in_use
        self.failed_allocations += step.failed_allocations

    def as_step(self) -> Step:
        """The one step that has the effect of all those added."""
        return Step(
            rise=self.peak,
            rise_without_workspaces=self.peak_without_workspaces,
            change=self.level,
            collected=self.collected,
            reserved_rise=self.reserved,
            reserved_change=self.reserved_level,
            non_torch_rise=self.non_torch or 0,
            non_torch_change=None if self.non_torch is None else self.non_torch_level,
            in_use=self.in_use,
            failed_allocations=self.failed_allocations,
        )

    def figures(self, unknown: dict[str, str]) -> Figures:
        if "peak" in unknown:
            return Figures()
        return Figures(
            peak=self.peak,
            residual=None if "residual" in unknown else self.level,
            collected=self.collected,
            reserved=self.reserved,
            non_torch=self.non_torch,
            peak_without_workspaces=self.peak_without_workspaces,
            in_use=self.in_use,
        )
