"""What a check returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from pytest_gpumem.data.results import FailureData

_F = TypeVar("_F", bound="Findings")


class SectionId(NamedTuple):
    """The stretch that a check looked at."""

    kind: str = "test"  # or "phase", or "fixture"
    name: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}" if self.name else "the whole test"


@dataclass(frozen=True)
class Failure:
    """Two failures are equal when they are the same breach, whatever its size by then."""

    check: str
    place: SectionId
    message: str = field(compare=False)
    figure: str | None = None
    device: int | None = None
    subject: str = ""
    """Tells apart the failures of one check in one place."""
    excess: int = field(default=0, compare=False)
    """By how many bytes an estimate missed."""

    def to_data(self) -> FailureData:
        return {"check": self.check, "phase": self.place.name or None, "message": self.message}


@dataclass
class Findings:
    failures: list[Failure] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """Checks that could not be made, each with its reason. They fail a strict run."""
    notes: list[str] = field(default_factory=list)
    checked: bool = False
    """Whether anything was compared with anything."""

    def __iadd__(self: _F, other: Findings) -> _F:
        self.failures += other.failures
        self.unchecked += other.unchecked
        self.notes += other.notes
        self.checked |= other.checked
        return self
