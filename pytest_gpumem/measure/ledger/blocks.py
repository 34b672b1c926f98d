"""A block of memory that has outlived a boundary."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from pytest_gpumem.data.results import HolderKind
from pytest_gpumem.measure.ledger.events import Event

Key = tuple[str, int]
"""A holder and a size. Blocks that share both are taken for the same state, in whatever run."""


@dataclass(eq=False, slots=True)
class Block:
    address: int
    size: int
    device: int = 0
    born: int = 0
    """The number of the event that allocated it. The next is that of the one that freed it."""
    freed: float = math.inf
    event: Event = field(default_factory=dict)
    """While tracing: the event that has its stack and labels."""
    in_child: bool = False
    alive: bool = True
    holder: str | None = None
    """What kept it past the end of its test, fixture or import; empty if that was not found."""
    name: str = ""
    """What to record as its holder. `holder` may be another name for that, which is on record."""
    kind: HolderKind | None = None
    aliases: tuple[str, ...] = ()
    """Whatever else held it."""
    left_by: str | None = None
    """The id of the test, or the path of the import, that left it. A fixture's block has none."""
    private: bool = False
    """It is a fixture's own, which no test could have built in its place."""
    rank: int = 0
    """How many blocks of its key were alive when it got its holder."""
    borrower: str | None = None
    """The test that built it, where it is another test's baseline that has it."""
    has_unseen_holder: bool = False
    """No global or fixture leads to it, and yet it has survived a full collection."""

    @classmethod
    def of(cls, event: Event, number: int) -> Block:
        if event["action"] == "alloc":
            return cls(event["addr"], event["size"], born=number, event=event)
        return cls(event["addr"], event["size"], freed=number, event=event, alive=False)

    @property
    def key(self) -> Key:
        return self.holder or "", self.size
