"""The table of figures.

Each row of `Figures` gives a figure its `max_` keyword, its attribute on `Measurement`, its key in
the results, its pandas column, its place in the reports and, if it says so, in the baselines.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from pytest_gpumem.data.sizes import DEFAULT_TOLERANCE, Allowance, KiB


@dataclass(frozen=True)
class Figure:
    meaning: str
    advice: str
    """What to do about a breach of its limit."""
    tolerance: Allowance | None = None
    """If given, the figure is kept in baselines, and this is its default tolerance."""
    known_before_teardown: bool = True
    sites: Literal["peak", "residual", "collected", "reserved"] | None = None
    """Which of a trace's lists of lines explains it."""
    needs: str | None = None
    """The field of `Needs` that a limit on it switches on."""
    per_device: bool = True
    """Otherwise it belongs to no one card, and every device has the same figure."""
    from_zero: bool = False
    """It includes what earlier tests left, so it follows their order and suits no baseline."""


def _row(meaning: str, **facts: Any) -> Any:
    return field(default=None, metadata={"figure": Figure(meaning, **facts)})


@dataclass(frozen=True)
class Figures:
    """One device's figures, in bytes. None is "not measured".

    All but `total` count from the level at the start.
    """

    peak: int | None = _row(
        "Most memory requested from torch at one moment",
        advice="Hold less at once",
        tolerance=DEFAULT_TOLERANCE,
        sites="peak",
    )
    residual: int | None = _row(
        "Still held at the end, after garbage collection",
        advice="Find what still refers to that memory (a cache, a global, an autograd graph)",
        tolerance=DEFAULT_TOLERANCE,
        known_before_teardown=False,
        sites="residual",
    )
    collected: int | None = _row(
        "Freed only by garbage collection: reference cycles",
        advice="Break the reference cycle that holds it",
        known_before_teardown=False,
        sites="collected",
    )
    reserved: int | None = _row(
        "Highest rise of what torch's allocator holds from the driver",
        advice="Hold less at once, or ask for sizes that freed blocks can serve",
        sites="reserved",
        needs="empty_cache",
    )
    non_torch: int | None = _row(
        "Rise of the process's NVML figure that torch does not explain",
        advice="Find the library that allocates outside torch",
        needs="non_torch",
    )
    peak_without_workspaces: int | None = None
    """Known wherever an estimate needs it."""
    in_use: bool = False
    """The device held some memory of this process or a child, from whatever time."""
    # New rows go last, since programs may give the fields above by position.
    own_peak: int | None = _row(
        "Most memory held at one moment in blocks of its own, cuBLAS's workspaces aside",
        advice="Hold less at once",
        tolerance=Allowance(size=64 * KiB, percent=2),
        sites="peak",
    )
    steady: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)
    """What baselines compare in place of a figure that chance can move."""
    pinned: int | None = _row(
        "Most page-locked host memory at one moment, as rounded by torch",
        advice="Pin less at once (torch rounds each block up to a power of two)",
        tolerance=DEFAULT_TOLERANCE,
        per_device=False,
    )
    pinned_residual: int | None = _row(
        "Page-locked host memory still held at the end, after garbage collection",
        advice="Find what still refers to those pinned tensors",
        tolerance=DEFAULT_TOLERANCE,
        known_before_teardown=False,
        per_device=False,
    )
    managed: int | None = _row(
        "Most unified memory at one moment, such as a paged optimizer's state",
        advice="Allocate less unified memory",
        per_device=False,
    )
    total: int | None = _row(
        "Most memory requested from torch at one moment, counted from zero",
        advice="Hold less at once",
        sites="peak",
        from_zero=True,
    )

    @property
    def moved(self) -> bool:
        return bool(self.peak or self.residual or self.reserved or self.non_torch)


FIGURES: dict[str, Figure] = {
    row.name: row.metadata["figure"] for row in fields(Figures) if "figure" in row.metadata
}
IN_BASELINES = tuple(name for name, figure in FIGURES.items() if figure.tolerance)
MAY_ALSO_GATE = tuple(name for name, row in FIGURES.items() if not (row.tolerance or row.from_zero))
PEAKS = tuple(name for name, figure in FIGURES.items() if figure.sites == "peak")
"""Those that fall short when an allocation runs out of memory."""
OF_HOST = tuple(name for name, figure in FIGURES.items() if not figure.per_device)
KNOWN_BEFORE_TEARDOWN = tuple(name for name, row in FIGURES.items() if row.known_before_teardown)
BESIDE_WORKSPACE = "peak_beside_workspace"
"""The steady peak over the time that cuBLAS had a workspace. Baselines keep it too."""
