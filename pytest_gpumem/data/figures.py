"""The table of figures.

Each row of `Figures` gives a figure its `max_` keyword, its attribute on `Measurement`, its key in
the results, its pandas column and, if it says so, its place in the baselines.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from pytest_gpumem.data.sizes import DEFAULT_TOLERANCE, Allowance, GiB, KiB, MiB

Level = Literal[
    "requested",  # the bytes that the program has asked torch for
    "tensors",  # the same without cuBLAS's workspaces
    "repeatable",  # the same without what chance adds, which is what baselines compare
    # The repeatable level, but only while cuBLAS has a workspace. A rise there lifts the real peak,
    # even if the repeatable peak lies elsewhere.
    "beside_workspace",
    "own",  # the bytes in the blocks that the section allocated itself
    "own_repeatable",  # the same with garbage counted as held
    "reserved",
    "non_torch",
    "collected",  # these five only ever rise
    "swept",  # the part of "collected" that was garbage until the plugin's own collection
    "lent",  # the part that had been sent to another process, and waited for ipc_collect()
    "compilers_reserve",  # what the allocator reserved while a compiler was at work
    "failed_allocations",
    "total",  # these three count from zero, and not from the section's start
    "total_reserved",
    "total_used",  # with the context, and whatever else NVML charges to the process
    "lacks_context",  # 1 where NVML could not tell, so that "total_used" is too low
    "pinned",  # the rest belong to the host
    "managed",
    "pinned_by_timing",  # 1 where pinned depended on how far another thread or the GPU had got
    "loaders",  # how many DataLoader threads are pinning batches
    "total_loaders",  # the same, counted from zero
]
"""What the meter follows over time. A figure is the highest point of one of them, or its end."""


@dataclass(frozen=True)
class Figure:
    meaning: str
    level: Level
    advice: str
    """What to do about a breach of its limit."""
    tolerance: Allowance | None = None
    """If given, the figure is kept in baselines, and this is its default tolerance."""
    wide_tolerance: Allowance | None = None
    """For a figure that chance moves too: its tolerance unless `also_gate` asks for the usual."""
    also_gated_as: str | None = None
    """The name by which `also_gate` asks for that, if it is not the figure's own."""
    at_end: bool = False
    """It is where its level ends, after teardown. Otherwise it is the level's highest point."""
    sites: Literal["peak", "residual", "collected", "reserved"] | None = None
    """Which of a trace's lists of lines explains it."""
    needs: str | None = None
    """The field of `Needs` that a limit on it switches on."""
    per_device: bool = True
    """Otherwise it belongs to no one card, and every device has the same figure."""
    from_zero: bool = False
    """It includes what earlier tests left, so it follows their order and suits no baseline."""


_FINE = Allowance(size=64 * KiB, percent=2)
_UNLIMITED = Allowance(size=1 << 62)
# docs/evidence.md gives the reason for each of these.
_WIDE = Allowance(size=64 * MiB, percent=10)
_WIDE_FOR_RESERVED = Allowance(size=128 * MiB, percent=25)
_NON_TORCH_ON_A_REAL_CARD = GiB


def _row(meaning: str, level: Level, **facts: Any) -> Any:
    return field(default=None, metadata={"figure": Figure(meaning, level, **facts)})


@dataclass(frozen=True)
class Figures:
    """One device's figures, in bytes. None is "not measured".

    All but `total` count from the level at the start.
    """

    peak: int | None = _row(
        "Most memory requested from torch at one moment",
        level="requested",
        advice="Hold less at once",
        tolerance=DEFAULT_TOLERANCE,
        sites="peak",
    )
    residual: int | None = _row(
        "Still held at the end, after garbage collection",
        level="requested",
        advice="Find what still refers to that memory (a cache, a global, an autograd graph)",
        tolerance=_FINE,
        at_end=True,
        sites="residual",
    )
    collected: int | None = _row(
        "Freed only by garbage collection or the plugin's clean-up: mostly reference cycles",
        level="collected",
        advice="Break the reference cycle that holds it",
        tolerance=DEFAULT_TOLERANCE,
        wide_tolerance=_WIDE,
        at_end=True,
        sites="collected",
    )
    reserved: int | None = _row(
        "Highest rise of what torch's allocator holds from the driver",
        level="reserved",
        advice="Hold less at once, or ask for sizes that freed blocks can serve",
        tolerance=DEFAULT_TOLERANCE,
        wide_tolerance=_WIDE_FOR_RESERVED,
        sites="reserved",
        needs="empty_cache",
    )
    non_torch: int | None = _row(
        "Rise of the process's NVML figure that torch does not explain",
        level="non_torch",
        advice="Find the library that allocates outside torch",
        tolerance=DEFAULT_TOLERANCE,
        wide_tolerance=_WIDE,
        needs="non_torch",
    )
    own_peak: int | None = _row(
        "Most memory held at one moment in blocks of its own, cuBLAS's workspaces aside",
        level="own",
        advice="Hold less at once",
        tolerance=_FINE,
        sites="peak",
    )
    pinned: int | None = _row(
        "Most page-locked host memory at one moment, as rounded by torch",
        level="pinned",
        advice="Pin less at once (torch rounds each block up to a power of two)",
        tolerance=DEFAULT_TOLERANCE,
        per_device=False,
    )
    pinned_residual: int | None = _row(
        "Page-locked host memory still held at the end, after garbage collection",
        level="pinned",
        advice="Find what still refers to those pinned tensors",
        tolerance=DEFAULT_TOLERANCE,
        at_end=True,
        per_device=False,
    )
    managed: int | None = _row(
        "Most unified memory at one moment, such as a paged optimizer's state",
        level="managed",
        advice="Allocate less unified memory",
        tolerance=DEFAULT_TOLERANCE,
        wide_tolerance=_WIDE,
        per_device=False,
    )
    total: int | None = _row(
        "Most memory requested from torch at one moment, counted from zero",
        level="total",
        advice="Hold less at once",
        sites="peak",
        from_zero=True,
    )
    reserved_residual: int | None = _row(
        "What torch's allocator still holds from the driver at the end",
        level="reserved",
        advice="Call torch.cuda.empty_cache() once that memory has been freed",
        tolerance=DEFAULT_TOLERANCE,
        wide_tolerance=_UNLIMITED,  # a cache that stays is torch's normal behaviour
        also_gated_as="reserved",
        at_end=True,
        needs="empty_cache",
    )
    peak_without_workspaces: int | None = None
    """What an estimate is compared with. It is no figure of its own."""
    in_use: bool = False
    """The device held some memory of this process or a child, from whatever time."""
    repeatable: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)
    """What baselines compare in place of a figure that chance can move."""

    @property
    def moved(self) -> bool:
        return bool(self.peak or self.residual or self.reserved or self.non_torch)


FIGURES: dict[str, Figure] = {
    row.name: row.metadata["figure"] for row in fields(Figures) if "figure" in row.metadata
}
IN_BASELINES = tuple(name for name, figure in FIGURES.items() if figure.tolerance)
WIDE = tuple(name for name, figure in FIGURES.items() if figure.wide_tolerance)
"""Those with a wide tolerance. The other figures in baselines are *close*."""
CLOSE = tuple(name for name in IN_BASELINES if name not in WIDE)
MAY_ALSO_GATE = tuple(name for name in WIDE if not FIGURES[name].also_gated_as)
PEAKS = tuple(name for name, figure in FIGURES.items() if figure.sites == "peak")
"""Those that fall short when an allocation runs out of memory."""
OF_HOST = tuple(name for name, figure in FIGURES.items() if not figure.per_device)
NOTABLE_ON_HOST = 64 * KiB
"""Less gets no row or column of its own: even `.item()` pins a few bytes."""
KNOWN_BEFORE_TEARDOWN = tuple(name for name, row in FIGURES.items() if not row.at_end)
BESIDE_WORKSPACE = "peak_beside_workspace"
"""The repeatable peak over the time that cuBLAS had a workspace. Baselines keep it too."""


def is_held_closely(figure: str, also_gate: Collection[str]) -> bool:
    return figure in CLOSE or (FIGURES[figure].also_gated_as or figure) in also_gate


def allowed_change(
    figure: str,
    recorded: int,
    tolerance: Allowance | None = None,
    also_gate: Collection[str] = (),
    *,
    on_real_card: bool = False,
) -> int:
    """How far `figure` may be from `recorded`. A `tolerance` narrows no wide one."""
    row = FIGURES[figure]
    usual = (tolerance or row.tolerance or DEFAULT_TOLERANCE).of(recorded)
    if row.wide_tolerance is None or is_held_closely(figure, also_gate):
        return usual
    for_lazy_kernels = _NON_TORCH_ON_A_REAL_CARD * (on_real_card and figure == "non_torch")
    return max(usual, row.wide_tolerance.of(recorded), for_lazy_kernels)


def is_notable(figure: str, size: int | None, also_gate: Collection[str] = ()) -> bool:
    """Whether that much would fail a section whose baseline has none."""
    return (size or 0) > allowed_change(figure, 0, also_gate=also_gate)
