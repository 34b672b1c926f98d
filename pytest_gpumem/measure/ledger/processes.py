"""Adding up the steps of several processes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_gpumem.data.figures import Level
from pytest_gpumem.measure.ledger.cut import Cut
from pytest_gpumem.measure.ledger.span import NEVER, Span, Step

# These count what has happened, so a process that ends does not take them back.
_COUNTS = ("collected", "lent", "compilers_reserve", "failed_allocations")


@dataclass(eq=False)
class Process:
    pid: int
    command: str
    started: float = -math.inf
    ended: float = math.inf

    def __str__(self) -> str:
        return f"process {self.pid} ({self.command})"

    def lives_at(self, moment: float) -> bool:
        return self.started <= moment <= self.ended


@dataclass
class Contribution:
    """What one process did between two of the test's boundaries. None stands for this process."""

    process: Process | None
    cuts: list[Cut] = field(default_factory=list)
    phases: list[Any] = field(default_factory=list)
    """Those that a child opened itself."""

    @property
    def has_ended(self) -> bool:
        return self.process is not None and self.process.ended != math.inf


class Life(NamedTuple):
    process: Process
    step: Step


def with_release(last: Step, before: Step) -> Step:
    """The `last` step of a process that has ended. It gives back what the section saw it take, and
    no more: otherwise the end of an older server would hide a leak."""
    released = Step(last)
    for level in (last.keys() | before.keys()).difference(_COUNTS):
        change = -before[level].change
        released[level] = Span(
            last.get(level, _idle(level)).rise, change, min(last[level].low, change)
        )
    return released


def together(lives: Sequence[Life]) -> tuple[Step, bool]:
    """One step for all, and whether its peak adds up highs that need not have coincided."""
    if len(lives) == 1:
        return lives[0].step, False
    moments = [*(process.started for process, _ in lives), math.inf]
    total = Step()
    for level in {level for _, step in lives for level in step}:
        rise = max(_highest_at(moment, lives, level) for moment in moments)
        spans = (step[level] for _, step in lives)
        total[level] = functools.reduce(Span.beside, spans)._replace(rise=rise)
    # The sum is certain unless one process rose and another fell back from its highest.
    _, peak = max((_highest_at(moment, lives, "requested"), moment) for moment in moments)
    alive = [step["requested"] for process, step in lives if process.lives_at(peak)]
    pairs = itertools.permutations(alive, 2)
    return total, any(one.rise and other.rise > other.change for one, other in pairs)


def _highest_at(moment: float, lives: Sequence[Life], level: Level) -> int:
    """The processes that live at `moment` may all be at their highest. Those that have ended are
    where they ended."""
    begun = [(p, step[level]) for p, step in lives if p.started <= moment and level in step]
    alive = [span for process, span in begun if process.lives_at(moment)]
    ended = sum(span.change for process, span in begun if not process.lives_at(moment))
    return ended + functools.reduce(Span.beside, alive, _idle(level)).rise


def _idle(level: Level) -> Span:
    return Span(NEVER if level == "beside_workspace" else 0)
