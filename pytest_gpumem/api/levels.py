"""What the leak checks watch, and how they word its growth."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from pytest_gpumem.checks.failure import Failure, Findings
from pytest_gpumem.checks.section import SectionId
from pytest_gpumem.data.figures import FIGURES, Level
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import MiB, format_exact, format_size
from pytest_gpumem.judge.explain import first_line_behind
from pytest_gpumem.measure.ledger.cut import HOST
from pytest_gpumem.measure.measurement import Measurement, Needs

if TYPE_CHECKING:
    from pytest_gpumem.measure.section import OpenSection


class Watched(NamedTuple):
    what: str
    figure: str
    level: Callable[[OpenSection, int], int | None]
    """Of a section, on a device. None while it is unknown."""
    advice: str = (
        "Find what each {unit} leaves behind. If it is a cache that fills slowly, raise warmup."
    )


def _level(level: Level, figure: str | None = None) -> Callable[[OpenSection, int], int | None]:
    """Reads where `level` stands, unless `figure` is unknown."""
    return lambda section, d: None if figure in section.unknown else section.totals[d][level].change


def _in_cycles(section: OpenSection, device: int) -> int:
    """What was lent to another process does not pile up: torch frees it as it lends the next."""
    step = section.totals[device]
    return step["collected"].change - step["lent"].change


def _fft_plans(section: OpenSection, device: int) -> int | None:
    from pytest_gpumem.measure.cuda import fft_plans  # imports torch

    return fft_plans.count(device)


MEMORY = Watched("memory", "residual", _level("requested"))
# Batches of changing size hide a few kept bytes, but not one more block.
BLOCKS = Watched("the number of blocks", "residual", lambda section, d: section.blocks_gained(d))
NON_TORCH = Watched("memory outside torch", "non_torch", _level("non_torch", "non_torch"))
PINNED = Watched("pinned memory", "pinned_residual", _level("pinned", "pinned_residual"))
_MANAGED = Watched("managed memory", "managed", _level("managed"))
# The plugin frees them at each reading, so the level would never show it.
_WORKSPACES = Watched(
    "memory in cuBLAS workspaces",
    "peak",
    lambda section, device: sum(section.workspaces[device].values()),
    "Each new stream keeps a workspace of its own. Make the stream once, and use it again.",
)
# Each holds memory outside torch, which is too little to see at first, or is not simulated.
_FFT_PLANS = Watched(
    "the number of cuFFT plans",
    "non_torch",
    _fft_plans,
    "torch keeps a plan for each new shape. Pad the inputs to a few lengths, or lower "
    "torch.backends.cuda.cufft_plan_cache.max_size and warm up until the cache is full.",
)
COUNTS = (BLOCKS, _FFT_PLANS)
_RESERVED = Watched(
    "reserved memory",
    "reserved",
    _level("reserved"),
    "The allocator keeps a block of every size. Allocate the largest once, and take views.",
)
_CYCLES = Watched(
    "memory in reference cycles",
    "collected",
    _in_cycles,
    "Only the garbage collector frees it, at no set time. Break the cycle.",
)
ALWAYS = (MEMORY, BLOCKS, NON_TORCH, PINNED, _MANAGED, _WORKSPACES, _FFT_PLANS)
_ON_REQUEST = (_RESERVED, _CYCLES)
# For each call. The collector comes long before less than this could add up to much.
_NOTABLE_IN_CYCLES = MiB
MAY_ALSO_GATE = tuple(each.figure for each in _ON_REQUEST)

# The two can make the very same allocations.
_RESIZED = (
    "No more blocks are held, but one keeps being replaced by a larger one. If it accumulates, as "
    "with torch.cat, that is the leak. If it only follows inputs that are sorted by length, there "
    "is none: shuffle them, put the longest first, or use one size."
)


class Gauge(NamedTuple):
    watched: Watched
    device: int | None

    def __str__(self) -> str:
        return self.watched.what + ("" if self.device is None else f" on cuda:{self.device}")

    def is_timed(self, section: OpenSection) -> bool:
        """Whether it depends on how many batches a DataLoader's thread has got ready."""
        return self.watched is PINNED and section.totals[HOST]["pinned_by_timing"].rise > 0

    def rate(self, amount: float) -> str:
        if self.watched in COUNTS:
            return f"{amount:,.{0 if amount >= 10 else 2}f}".removesuffix(".00")
        return format_size(int(amount)) if amount >= 1 else "under 1 B"

    def exact(self, amount: int) -> str:
        return f"{amount:,}" if self.watched in COUNTS else format_exact(amount)


class Growth(NamedTuple):
    per_reading: float
    in_words: str


Series = dict[Gauge, list[int]]


def needs_of(also_gate: Collection[str]) -> Needs:
    # What the test has cached so far would hide growth in reserved memory.
    return Needs(non_torch=True, empty_cache="reserved" in also_gate, residual_limit=0)


def add_reading(series: Series, section: OpenSection) -> None:
    """Append each level as of the last boundary. One that is unknown is taken to stand still."""
    for watched in (*ALWAYS, *_ON_REQUEST):
        per_device = FIGURES[watched.figure].per_device
        for device in section.devices if per_device else [HOST]:
            levels = series.setdefault(Gauge(watched, device if per_device else None), [])
            level = watched.level(section, device)
            levels.append(level if level is not None else levels[-1] if levels else 0)


def findings_of(
    growth: Mapping[Gauge, Growth],
    within: SectionId,
    also_gate: Collection[str],
    measurement: Measurement,
    unit: str,
    resized: Collection[Gauge],
) -> Findings:
    """`growth` says by how much each gauge grows for each `unit`, a call or a step. Those that are
    `resized` do so in no more blocks."""
    leaking = {device for watched, device in growth if watched in ALWAYS}
    failures, notes = [], []
    for gauge, (rate, amount) in growth.items():
        watched, device = gauge
        if watched is _RESERVED and device in leaking:
            continue  # it follows the leak
        if watched is BLOCKS and Gauge(MEMORY, device) in growth:
            continue
        growing = {"what": gauge, "section": within, "amount": amount}
        piles_up = watched is _CYCLES and rate >= _NOTABLE_IN_CYCLES
        if watched in ALWAYS or watched.figure in also_gate or piles_up:
            remedy = _RESIZED if gauge in resized else watched.advice.format(unit=unit)
            cause = Note("leak", **growing, remedy=remedy)
            failures.append(Failure("leak", within, cause, watched.figure, device))
        else:
            line = first_line_behind(measurement, watched.figure)
            notes.append(Note("growth_not_gated", **growing, line=line, figure=watched.figure))
    return Findings(failures, notes=notes, checked=True)
