"""Puts a test's failures into words, and raises them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_gpumem import simulator
from pytest_gpumem.api.recording import Recording
from pytest_gpumem.checks.failure import Failure, Findings
from pytest_gpumem.checks.section import WHOLE_TEST
from pytest_gpumem.config.options import Settings
from pytest_gpumem.data.errors import CheckFailed
from pytest_gpumem.data.figures import FIGURES
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.results import OUT_OF_MEMORY
from pytest_gpumem.judge.examination import Examination
from pytest_gpumem.judge.explain import (
    explained,
    hints_of,
    is_of_height,
    notable_part,
    with_waiting_garbage,
)
from pytest_gpumem.report.markup import some_of

if TYPE_CHECKING:
    from pytest_gpumem.measure.section import OpenSection


def in_words(failures: Sequence[Failure], hints: Iterable[Note]) -> str:
    """Rises come first. One that shows in several figures or sections is told once."""
    changes: dict[object, list[Failure]] = {}
    for number, failure in enumerate(sorted(failures, key=lambda each: not each.is_a_rise)):
        rise = failure.device, failure.cause.fields.get("excess")
        changes.setdefault(rise if failure.code == "rose" else number, []).append(failure)
    paragraphs = []
    for alike in changes.values():
        first, *echoes = sorted(alike, key=lambda failure: failure.section == WHOLE_TEST)
        also = f"So did {some_of([each.cause.fields['subject'] for each in echoes])}."
        paragraphs.append(replace(first, details=(*[also] * bool(echoes), *first.details)).message)
    lines = ["\n\n".join(paragraphs), *(f"Hint: {hint}." for hint in dict.fromkeys(hints))]
    return "\n".join(lines)


class Announcer:
    def __init__(self, recording: Recording, settings: Settings) -> None:
        self._recording = recording
        self._settings = settings
        self._raised: set[Failure] = set()
        self.examination: Examination | None = None
        """The latest, once the test's body has ended."""

    def require(self, *results: tuple[Findings, OpenSection]) -> None:
        """Record an assertion's findings, each with the section behind it, and stop the test if
        one failed. Catching that changes nothing."""
        __tracebackhide__ = True
        failures: list[Failure] = []
        for findings, section in results:
            findings = explained(findings, section.measurement)
            self._recording.attempt.findings.append(findings)
            failures += findings.failures
            if findings.failures:
                self._recording.look_for_unused_graphs(section)
        if failures and not self._settings.report_only:
            raise CheckFailed(self._words(failures), failures)

    def raise_new(self, failures: Sequence[Failure]) -> None:
        """Fail the present stage of the test with those that no earlier stage failed with."""
        new = [failure for failure in failures if failure not in self._raised]
        if new and not self._settings.report_only:
            self._raised.update(new)
            raise CheckFailed(self.describe(new), new, pytrace=False)

    def describe(self, failures: Sequence[Failure]) -> str:
        """Once the test's body has ended. Its garbage is collected only after teardown."""
        recording = self._recording
        high = [f for f in failures if f.section == WHOLE_TEST and is_of_height(f)]
        is_up_to_date = recording.attempt.completed or any(f.check == OUT_OF_MEMORY for f in high)
        if high and is_up_to_date and recording.running and (whole := recording.whole):
            so_far = whole.measurement
            least = notable_part(so_far) - (so_far.collected or 0)
            waiting = recording.meter.awaiting_collection(whole, least)
            examined = self.examination.sections.get(WHOLE_TEST) if self.examination else None
            record = examined.record if examined else None
            failures = [
                with_waiting_garbage(f, so_far, waiting, record) if f in high else f
                for f in failures
            ]
        return self._words(failures)

    def _words(self, failures: Sequence[Failure]) -> str:
        lines = [in_words(failures, hints_of(failures, self._recording.attempt))]
        has_lines = any(failure.figure and FIGURES[failure.figure].sites for failure in failures)
        if has_lines and not self._settings.trace:
            lines.append(f"To see which lines hold the memory: {self._rerun_with_trace()}")
        return "\n".join(lines)

    def _rerun_with_trace(self) -> str:
        settings = self._settings
        path, separator, name = self._recording.spec.identity.nodeid.partition("::")
        name = name.partition("[")[0] if "://" in name else name  # its URL may have lost a secret
        path = os.path.relpath(settings.root / path, settings.invocation_dir)
        command = ["pytest", path + separator + name, "--gpumem-trace", *settings.to_repeat]
        if simulation := simulator.active():
            command.append(f"--gpumem-simulate={simulation.spec}")
        return shlex.join(command)
