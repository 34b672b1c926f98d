"""What the judge is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_gpumem.baselines.entries import Entry
from pytest_gpumem.baselines.layout import gpu_name
from pytest_gpumem.baselines.renames import Predecessor
from pytest_gpumem.checks.failure import Failure, Findings
from pytest_gpumem.checks.section import Section
from pytest_gpumem.checks.sharing.known import SharedState
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import Kind, Outcome, SweepData
from pytest_gpumem.measure.ledger.blocks import Key


class Identity(NamedTuple):
    nodeid: str
    path: str
    line: int | None  # counted from 1
    model: str | None
    quant: str | None


@dataclass
class Attempt:
    """All that was recorded of one run of one test. A rerun is another attempt."""

    identity: Identity
    test: Section
    gpus: int | None = None
    """How many cards its marker asks for."""
    phases: list[Section] = field(default_factory=list)
    fixtures: list[Section] = field(default_factory=list)
    sweeps: list[SweepData] = field(default_factory=list)
    findings: list[Findings] = field(default_factory=list)
    """What was settled on the spot, such as a leak check."""
    hints: list[Note] = field(default_factory=list)
    unentered_phases: list[str] = field(default_factory=list)
    earlier_breaches: Sequence[Failure] = ()
    """Those of the attempts before a rerun."""
    card_names: Sequence[str] = ()
    obstacle: str | None = None
    """Why the test cannot be measured, if so."""
    own_outcome: Outcome = "passed"
    """How its setup and body did, our checks aside."""
    teardown_outcome: Outcome = "passed"
    ran_to_end: bool = False
    reasons_to_vary: Sequence[Note] = ()
    """Known reasons why its figures will differ from run to run."""
    borrowers: Mapping[Key, str] = field(default_factory=dict)
    """The earlier tests that have left state on the strength of another's baseline."""
    kind: Kind = "test"
    world_size: int | None = None
    """Of how many ranks it plays one."""

    @property
    def sections(self) -> list[Section]:
        return [self.test, *self.phases, *self.fixtures]

    @property
    def is_measured_whole(self) -> bool:
        return self.completed and not self.why_not_measured

    @property
    def completed(self) -> bool:
        """A test that stopped early has figures, but they fall short of what its work needs."""
        return self.ran_to_end and self.own_outcome == "passed"

    @property
    def why_not_measured(self) -> str | None:
        return self.obstacle or self.test.measurement.unknown.get("peak")

    @property
    def has_escaped(self) -> bool:
        """Whether it is the test's own doing that it was not measured."""
        return not self.obstacle and "peak" in self.test.measurement.escaped


class Filing(NamedTuple):
    """Where in the baselines a test belongs."""

    gpu: str | None = None
    gpus_used: int = 0
    world_size: int | None = None
    against: str | None = None
    """Another card, whose baselines are compared in place of those of `gpu`."""


class Baseline(NamedTuple):
    """What the baselines hold for a test."""

    filing: Filing = Filing()
    file: str = ""
    entries: Mapping[str, Entry] = {}
    """By how many cards the test used."""
    damage: str | None = None
    """Why the file cannot be read, if so."""
    shared: SharedState = SharedState()
    predecessors: Sequence[Predecessor] = ()
    """If there are no `entries`. With several, it is not known which one it replaced."""
    project_has_any: bool = True
    not_comparable: Mapping[str, str] = {}
    """The figures that differ between a real card and a simulated one, each with the reason."""


class Policy(NamedTuple):
    """What the run asks of every test."""

    strict: bool = False
    updating: bool = False
    non_torch_allowance: int = 0
    environment: Mapping[str, str] = {}
    complete: bool = False
    strict_by_ci: bool = False
    """It is strict only because it runs in CI, where a project with no baselines needs none."""
    on_real_card: bool = False


def filing_of(attempt: Attempt, simulated: bool) -> Filing:
    """By the cards on which the test or its fixtures asked for memory, else by the first one."""
    if not attempt.card_names or (attempt.why_not_measured and not attempt.has_escaped):
        return Filing()
    used = {
        device
        for section in attempt.sections
        for device, figures in section.measurement.devices.items()
        if figures.peak
    }
    names = [attempt.card_names[device] for device in used or [0]]
    return Filing(gpu_name(names, simulated), len(used), attempt.world_size)
