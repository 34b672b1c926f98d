"""What a check returns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pytest_gpumem.checks.section import SectionId
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import FailureData, Verdict
from pytest_gpumem.data.secrets import without_secrets

_RISES = (
    "above_limit",
    "undershoot",
    "rose",
    "leaves_more",
    "left_twice",
    "no_longer_releases",
    "leak",
    "capacity_fell",
    "gives_back_less",
)


@dataclass(frozen=True)
class Failure:
    """Two failures are equal when they are the same breach, whatever its size by then."""

    check: str
    section: SectionId
    cause: Note = field(compare=False)
    figure: str | None = None
    device: int | None = None
    subject: Note | str = ""
    """Tells apart the failures of one check in one section."""
    excess: int = field(default=0, compare=False)
    """By how many bytes an estimate or a baseline was missed."""
    verdict: Verdict = "failed"
    """A strict run also fails "no baseline" and "not measured", which keep their names."""
    hints: tuple[Note, ...] = field(default=(), compare=False)
    details: tuple[str, ...] = field(default=(), compare=False)
    """The processes and source lines behind it."""

    @property
    def code(self) -> str:
        return self.cause.root.code

    @property
    def is_a_rise(self) -> bool:
        return self.code in _RISES

    @property
    def message(self) -> str:
        details = map(without_secrets, self.details)
        return "\n".join(filter(None, [self.cause.summary, *details, self.cause.advice]))

    def to_data(self) -> FailureData:
        kind, name = self.section
        return {
            "check": self.check,
            "phase": name if kind == "phase" else None,
            "fixture": name if kind == "fixture" else None,
            "figure": self.figure,
            "device": self.device,
            "message": self.message,
            **self.cause.to_data(),
        }


@dataclass(frozen=True)
class Findings:
    failures: Sequence[Failure] = ()
    unchecked: Sequence[Note] = ()
    """Checks that could not be made, each with its reason. They fail a strict run."""
    notes: Sequence[Note] = ()
    checked: bool = False
    """Whether anything was compared with anything."""
    unrecorded: Sequence[Note] = ()
    """Figures that should have a baseline. They fail a strict run, and may then be recorded."""
    incomplete: Sequence[Note] = ()
    """Baselines that could be lowered, or were not compared. They fail only `--gpumem-complete`."""


NOTHING = Findings()
PASSED = Findings(checked=True)


def failed(*failures: Failure) -> Findings:
    return Findings(failures, checked=True)


def combined(several: Iterable[Findings]) -> Findings:
    found = [each for each in several if each is not NOTHING]
    if len(found) < 2 or all(each is PASSED for each in found):
        return found[0] if found else NOTHING
    return Findings(
        [failure for each in found for failure in each.failures],
        [reason for each in found for reason in each.unchecked],
        [note for each in found for note in each.notes],
        any(each.checked for each in found),
        [reason for each in found for reason in each.unrecorded],
        [reason for each in found for reason in each.incomplete],
    )
