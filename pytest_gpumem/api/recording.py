"""Records one attempt at a measured test. It judges nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from pytest_gpumem.api import in_child
from pytest_gpumem.checks import table
from pytest_gpumem.checks.failure import Findings
from pytest_gpumem.checks.keywords import resolve_estimate
from pytest_gpumem.checks.section import WHOLE_TEST, Section, SectionId
from pytest_gpumem.config.spec import Spec
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.secrets import without_secrets
from pytest_gpumem.judge.attempt import Attempt
from pytest_gpumem.judge.explain import AWAITS_BACKWARD
from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.measurement import Measurement, Needs, numbered

if TYPE_CHECKING:
    from pytest_gpumem.measure.meter import Meter
    from pytest_gpumem.measure.section import OpenSection


class Surroundings(Protocol):
    """What was on the card before the test began."""

    def older_blocks(self, fn: object) -> tuple[list[Block], list[Block]]:
        """Those that imports, the test's fixtures or `fn` hold; and the rest."""

    def growth_of_fixtures(self) -> list[Block]:
        """What earlier tests have added to its wider fixtures."""

    def ask_for_fresh_fixtures(self) -> Note:
        """Have the test run again once it has ended, and say why."""


class Recording:
    surroundings: Surroundings
    """Once started."""

    def __init__(self, spec: Spec, non_torch_allowance: int) -> None:
        self.spec = spec
        self.non_torch_allowance = non_torch_allowance
        test = Section(WHOLE_TEST, Measurement(), spec.keywords)
        self.attempt = Attempt(spec.identity, test, spec.gpus, world_size=spec.world_size)
        self.whole: OpenSection | None = None
        """The test's own section, once started."""
        self._meter: Meter | None = None  # while running
        self._inner: list[OpenSection] = []
        self._names: dict[str, int] = {}
        self._child_phases_taken: dict[SectionId, int] = {}

    def start(self, meter: Meter, surroundings: Surroundings) -> None:
        self.surroundings, keywords = surroundings, self.spec.keywords
        estimate = resolve_estimate(keywords, self.spec.estimate_arguments)
        needs = replace(table.needs_of(keywords, estimate), whole_test=True)
        self.whole, self._meter = meter.open("", needs), meter
        self.attempt.test = Section(WHOLE_TEST, self.whole.measurement, keywords, estimate)

    @property
    def running(self) -> bool:
        return self._meter is not None

    @property
    def meter(self) -> Meter:
        if self._meter is None:
            nodeid = self.spec.identity.nodeid
            raise RuntimeError(f"this gpumem belongs to {nodeid}, which has ended")
        return self._meter

    @property
    def may_hold_memory(self) -> bool:
        return self.whole is not None and self.meter.may_hold_memory(self.whole)

    @contextlib.contextmanager
    def measuring(self, name: str, needs: Needs) -> Iterator[OpenSection]:
        section = self.meter.open(name, needs)
        self._inner.append(section)
        try:
            yield section
        finally:
            if self._meter:
                self.suspect_garbage()
                self._inner.remove(section)
                self._meter.close(section)

    def suspect_garbage(self) -> None:
        """The test may have dropped a cycle that holds memory, if it holds any."""
        if self.whole and self.whole.holds_more:
            self.meter.suspect_garbage()

    def unique_name(self, name: str) -> str:
        return numbered(without_secrets(name), self._names)

    def note(self, note: Note) -> None:
        self.attempt.findings.append(Findings(notes=[note]))

    def set_fixtures(self, measurements: list[Measurement]) -> None:
        # An override has the name of the fixture that it wraps.
        names: dict[str, int] = {}
        keywords = table.of_fixtures(self.spec.keywords)
        self.attempt.fixtures = [
            Section(SectionId("fixture", numbered(each.name, names)), each, keywords)
            for each in measurements
        ]

    def _add_child_phases(self) -> None:
        """Take over the phases that children have ended since the last call."""
        keywords, test = table.inherited(self.spec.keywords), self.attempt.test
        for section in (*self.attempt.fixtures, test):
            taken = self._child_phases_taken.get(section.id, 0)
            self._child_phases_taken[section.id] = len(section.measurement.child_phases)
            prefix = "" if section is test else f"fixture {section.id.name}/"
            new = section.measurement.child_phases[taken:]
            for phase in sorted(new, key=lambda phase: phase.measurement.started):
                name = self.unique_name(prefix + phase.measurement.name)
                self.attempt.phases.append(in_child.section_of(phase, name, keywords))

    def look_for_unused_graphs(self, section: OpenSection | None, *, ran_out: bool = False) -> None:
        """Slow, so asked only once a check has failed, and while the tensors are still alive."""
        trace, hints = section.trace if section else None, self.attempt.hints
        if self.whole and self.whole.trace and self.whole.trace.ran_backward:
            # What looked unused in a forward phase has turned out to be a training step's.
            self.attempt.hints = [hint for hint in hints if hint != AWAITS_BACKWARD]
        elif trace and AWAITS_BACKWARD not in hints and trace.awaits_backward(cut_short=ran_out):
            hints.append(AWAITS_BACKWARD)

    def catch_up(self) -> None:
        """Bring the test's own figures up to date, without ending them."""
        if self._meter and self.whole:
            self._meter.peek(self.whole)
            self.attempt.card_names = self._meter.card_names()
            self._add_child_phases()

    def finish(self) -> None:
        meter, self._meter = self._meter, None
        if meter and self.whole:
            for section in self._inner:
                what = SectionId("phase", section.measurement.name)
                why = Note("section_not_checked", section=what, reason="it outlived the test")
                self.attempt.findings.append(Findings(unchecked=[why]))
                meter.abandon(section)
            meter.close(self.whole)
            self.attempt.card_names = meter.card_names()
            self._add_child_phases()

    def abandon(self) -> None:
        meter, self._meter = self._meter, None
        if meter and self.whole:
            for section in [*self._inner, self.whole]:
                meter.abandon(section)
