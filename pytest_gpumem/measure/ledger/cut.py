"""What one process did between two boundaries. A child sends its own just as they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_gpumem.data.notes import Note
from pytest_gpumem.measure.ledger.digest import Digest
from pytest_gpumem.measure.ledger.events import Event
from pytest_gpumem.measure.ledger.span import Step

HOST = -1
"""In place of a device's number, for pinned and managed memory, which belong to no one card."""


class Escape(str):
    """A reason why a figure is unknown, where the cause is the test's own code. Such a loss fails a
    recorded test. Any other reason may lie in timing, the order of tests or the machine."""

    __slots__ = ()


@dataclass
class DeviceCut:
    step: Step
    digest: Digest | None = None
    live: Mapping[int, int] | None = None
    """Only where the history has a gap: the size of the block at each address."""
    notes: list[Note] = field(default_factory=list)
    """They lack the device's number, since a parent may know the card by another."""
    standing: Mapping[str, int] = field(default_factory=dict)
    """What the next section will find in place, as in `Measurement.found`."""
    on_card: int | None = 0
    """What the process takes of the card, torch's cache included, but not its context."""
    outline: Sequence[tuple[int, int]] = ()
    """While tracing, as are the rest: the highest and last level in equal slices of the time."""
    stages: Sequence[tuple[str, float, float]] = ()
    """The parts of training steps, each with its start and end as fractions of that time."""
    relabelled: Sequence[Event] = ()
    """Earlier allocations whose kind or module has since been learnt."""
    recent: Sequence[Event] = ()
    """The latest events, for PyTorch's memory viewer."""


@dataclass
class ModelActivity:
    """What a trace saw the program's models do."""

    ran_backward: bool = False
    built_graph: bool = False
    """A model returned a tensor that awaits a backward pass."""
    modes: frozenset[bool] = frozenset()
    """For each model that was called, whether it was in training mode."""


@dataclass
class Cut:
    devices: dict[int, DeviceCut] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    workspace_notes: list[Note] = field(default_factory=list)
    """Of interest only to a section that leaves the workspaces out."""
    unknown: dict[str, str] = field(default_factory=dict)
    """Why each figure that could not be had is missing."""
    gap: str | None = None
    """Why events are missing from the history, if any are."""
    models: ModelActivity | None = None
    """None unless it was traced."""
    allocator_settings: str = ""
