"""What was measured."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_gpumem.data.capacities import Capacity
from pytest_gpumem.data.figures import FIGURES, Figures
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import Site, TraceData
from pytest_gpumem.measure.ledger.blocks import Block, Key
from pytest_gpumem.measure.ledger.cut import Escape
from pytest_gpumem.measure.ledger.own_blocks import OwnBlocks
from pytest_gpumem.measure.ledger.span import Step


@dataclass(frozen=True)
class Needs:
    """The costly extras that a section's checks call for."""

    empty_cache: bool = False
    peak_without_workspaces: bool = False
    non_torch: bool = False
    trace: bool = False
    whole_test: bool = False
    """It ends with a full collection, if its level has moved."""
    residual_limit: int | None = None
    """A residual above this is about to be read or breached, so it gets a full collection."""

    @classmethod
    def of_all(cls, several: Iterable[Needs]) -> Needs:
        """What must stay switched on for them. Emptying the cache is done once, so it is not."""
        several = [needs for needs in several if needs is not NO_EXTRAS]
        if not several:
            return NO_EXTRAS
        return cls(
            peak_without_workspaces=any(needs.peak_without_workspaces for needs in several),
            non_torch=any(needs.non_torch for needs in several),
            trace=any(needs.trace for needs in several),
        )


NO_EXTRAS = Needs()


@dataclass(frozen=True)
class ProcessFigures:
    """One process's figures, on each device that it touched."""

    pid: int
    command: str
    devices: dict[int, Figures]
    coded_notes: list[Note]

    @property
    def notes(self) -> list[str]:
        return list(map(str, self.coded_notes))


class ChildPhase(NamedTuple):
    """A phase that a child opened itself."""

    measurement: Measurement
    keywords: dict[str, Any]
    """Parsed, with any estimate worked out."""


@dataclass
class Measurement:
    """A test's or phase's figures. Each attribute is the worst device's; `devices` has them all.

    A phase's measurement is filled in when the phase ends.
    """

    name: str = ""
    devices: dict[int, Figures] = field(default_factory=dict)
    processes: list[ProcessFigures] = field(default_factory=list)
    """What `devices` is made of, oldest process first. Empty unless a child used a GPU."""
    coded_notes: list[Note] = field(default_factory=list)
    unknown: dict[str, str] = field(default_factory=dict, repr=False)
    """Why a figure is not measured, by its name."""
    trace: TraceData | None = field(default=None, repr=False)
    timeline: dict[int, list[list[float]]] = field(default_factory=dict, repr=False)
    """Per device, rows of start, end, highest level and level at the end."""
    timeline_from_zero: dict[int, list[list[int]]] = field(default_factory=dict, repr=False)
    """For each of those rows, the most that was requested and that was reserved."""
    stages: dict[int, list[tuple[str, float, float]]] = field(default_factory=dict, repr=False)
    """Per device, if traced: the name, start and end of each part of a training step."""
    totals: dict[int, Step] = field(default_factory=dict, repr=False)
    """The levels that each device's figures were read from."""
    card_memory: dict[int, int] = field(default_factory=dict, repr=False)
    capacities: dict[str, Capacity] = field(default_factory=dict, repr=False)
    on_cards: tuple[int, int] | None = field(default=None, repr=False, compare=False)
    """What all processes had on all cards as it began and as it ended, unless NVML cannot tell."""
    allocator_settings: str = field(default="", repr=False)
    """Those of the process that reserved the most."""
    failed_allocations: int = field(default=0, repr=False)
    """Allocations that ran out of memory, in any process, and that `peak` therefore lacks."""
    pending: bool = field(default=False, repr=False)
    """Its block has not ended yet."""
    started: float = field(default=0.0, repr=False)
    ended: float = field(default=0.0, repr=False)
    own_blocks: dict[int, list[OwnBlocks]] = field(default_factory=dict, repr=False, compare=False)
    """Per device, those of each process that allocated or freed there."""
    held_before: Mapping[Key, int] = field(default_factory=dict, repr=False, compare=False)
    """For a test or a fixture: the blocks that earlier ones had left, as it began."""
    pinned_before: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)
    pinned_left: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)
    """By holder, the pinned bytes that it found, and those that it added."""
    released: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)
    still_held: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)
    """For a teardown: by holder, the bytes of its setup that it took from there, and the rest."""
    found: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)
    """What earlier work had left for it to reuse, by figure: gaps in the allocator's cache under
    "reserved", and the level of "non_torch" and "managed" memory."""
    garbage_in_children: Mapping[int, int] = field(default_factory=dict, repr=False)
    """By device, what the plugin's collections freed in child processes that are still running."""
    child_phases: list[ChildPhase] = field(default_factory=list, repr=False)
    rise_while_building: int = field(default=0, repr=False)
    """For an import or an unmarked test, whose `peak` is not measured: a bound on it."""
    older_by_holder: Mapping[tuple[int, str], int] = field(default_factory=dict, repr=False)
    """The bytes that each fixture or global held on each device, as it began."""
    pinned_sites: Mapping[str, list[Site]] = field(default_factory=dict, repr=False)
    """With a trace, as are the next two: the lines behind each pinned figure."""
    built_graph: bool = field(default=False, repr=False)
    ran_backward: bool = field(default=False, repr=False)

    if TYPE_CHECKING:  # each figure is a property, added below

        def __getattr__(self, figure: str) -> int | None: ...

    @property
    def notes(self) -> list[str]:
        return list(map(str, self.coded_notes))

    @property
    def escaped(self) -> dict[str, str]:
        """The part of `unknown` that is the test's own doing."""
        return {name: why for name, why in self.unknown.items() if isinstance(why, Escape)}

    def blocks_left(self) -> list[Block]:
        """Its own blocks that it had not freed by its end."""
        return [b for owns in self.own_blocks.values() for own in owns for b in own.live]

    def older_blocks_freed(self) -> list[Block]:
        """Those that an earlier test, fixture or import had left."""
        owns = (own for owns in self.own_blocks.values() for own in owns)
        return [block for own in owns for block in own.older_freed if block.holder is not None]

    def required(self) -> Measurement:
        """Itself, for a caller that cannot go on without figures."""
        if self.peak is None:
            raise RuntimeError(f"gpumem: not measured: {self.unknown.get('peak')}")
        return self

    def worst(self, figure: str) -> int | None:
        """The highest `figure` of the devices that took part, or None if one's is unknown."""
        values = self.by_device(figure)
        if not values:
            return None
        if figure == "total":  # a card that only holds weights must fit too
            return max(values.values())
        return max([values[d] for d in values if self.devices[d].moved] or values.values())

    def by_device(self, figure: str) -> dict[int, int] | None:
        """Each device's `figure`, or None unless all are known."""
        if self.pending:
            raise RuntimeError(f"read the figures of phase {self.name!r} after its block has ended")
        values = {device: getattr(figures, figure) for device, figures in self.devices.items()}
        return values if values and None not in values.values() else None


def numbered(name: str, taken: dict[str, int]) -> str:
    """`name` the first time, then `name#2` and so on."""
    taken[name] = taken.get(name, 0) + 1
    return name if taken[name] == 1 else numbered(f"{name}#{taken[name]}", taken)


def _worst_of(name: str) -> property:
    return property(lambda measurement: measurement.worst(name), doc=f"{FIGURES[name].meaning}.")


for _name in FIGURES:
    setattr(Measurement, _name, _worst_of(_name))
