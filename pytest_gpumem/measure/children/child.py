"""What a parent knows of one child, and has not yet charged to a section."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import Any

from pytest_gpumem.data.notes import Note
from pytest_gpumem.measure.children import wire
from pytest_gpumem.measure.children.wire import Channel, Message
from pytest_gpumem.measure.clock import now
from pytest_gpumem.measure.ledger.cut import HOST, Cut, Escape
from pytest_gpumem.measure.ledger.figures import figures_of
from pytest_gpumem.measure.ledger.processes import Contribution, Process
from pytest_gpumem.measure.ledger.span import Step
from pytest_gpumem.measure.measurement import ChildPhase

KILLED_AT_ONCE = Escape("it ended before it could report")
SILENT = "it was stopped, or did not answer in time"
OTHER_CARD = Escape("it used a card that CUDA_VISIBLE_DEVICES hides from pytest")
_WITHOUT_WARNING = Escape("it ended without warning")

Uuids = list[str]
"""Those of a child's cards, in its own order."""


class Child:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.ended = math.inf
        self._cuts: list[tuple[Cut, Uuids]] = []
        self._phases: list[tuple[ChildPhase, Uuids]] = []
        self._notes: list[Note] = []
        self._unknown: dict[str, str] = {}

    def take_contribution(self, devices: dict[str, int]) -> Contribution:
        """`devices` gives the parent's number for each card's UUID."""
        cuts = [_renumbered_cut(cut, uuids, devices) for cut, uuids in self._cuts]
        cuts.append(Cut(notes=self._notes, unknown=self._unknown))
        phases = [_renumbered_phase(phase, uuids, devices) for phase, uuids in self._phases]
        self._cuts, self._phases, self._notes, self._unknown = [], [], [], {}
        self.process.ended = self.ended  # only now, so that its end comes with its last cuts
        return Contribution(self.process, cuts, phases)


class ReportingChild(Child):
    """A Python child with an agent."""

    def __init__(self, channel: Channel, pid: int) -> None:
        super().__init__(Process(pid, "python"))
        self.channel = channel
        self._asked = self._answered = 0
        self._overdue = False
        self._glance: Any = None  # its latest rises, which stand in if it never reports again
        self._last_heard: float | None = None
        self._said_goodbye = False
        self._broken: str | None = None

    def ask(self, request: Message) -> None:
        if self.channel.open and not self._broken and self._asked == self._answered:
            self._asked += 1
            self.channel.send({"question": self._asked, **request})

    def await_answer(self, deadline: float) -> None:
        """A child that is already overdue is not waited for again."""
        was_overdue = self._overdue
        while self._owes_answer and not was_overdue:
            if not wire.wait_for(self.process.pid, self.channel.socket, deadline):
                break
            self.listen()
        self._overdue = self._owes_answer
        if self._broken:
            self._unknown["peak"] = f"its counters could not be read ({self._broken})"
        elif self._overdue and not self._said_goodbye:  # after which it has nothing to add
            self._unknown["peak"] = SILENT

    def listen(self) -> None:
        if self.ended != math.inf:
            return
        for message in self.channel.receive():
            try:
                self._read(message)
            except (KeyError, TypeError, AttributeError, ImportError):
                self._broken = "it runs another version of pytest-gpumem"
                self._unknown["peak"] = self._broken
        if not self.channel.open:
            self._end()

    @property
    def _owes_answer(self) -> bool:
        return self.channel.open and not self._broken and self._answered < self._asked

    def _read(self, message: Message) -> None:
        self._last_heard = message.get("time", self._last_heard)
        if "command" in message:
            self.process.command, self.process.started = message["command"], message["born"]
            if self.process.pid == os.getpid():  # older gVisor names us as our own peer
                self.process.pid = message["pid"]
        elif "answered" in message:
            self._answered = message["answered"]
            if self._overdue:
                # Its report covers time on both sides of the boundary that it missed.
                self._overdue, self._unknown["peak"] = False, SILENT
        elif "glance" in message:
            self._glance, self._said_goodbye = wire.unpack(message["glance"]), False
        elif "last" in message:
            self._glance, self._said_goodbye = None, message["last"]
            self._cuts.append(wire.unpack(message["cut"]))
        elif "phase" in message:
            self._phases.append(wire.unpack(message["phase"]))
        elif "broken" in message:
            self._broken = message["broken"]

    def _end(self) -> None:
        # What is known of it happened before it was last heard, whenever it really ended.
        self.ended = self._last_heard or now()
        if self._last_heard is None:
            self._unknown["peak"] = Escape(SILENT) if self._overdue else KILLED_AT_ONCE
        elif not self._said_goodbye:
            lost = ["non_torch", "pinned", "managed"]  # a glance would not have shown these move
            if self._glance:  # it allocated since its last report, in an order that is not known
                self._cuts.append(self._glance)
                lost += ["own_peak", "peak_without_workspaces"]
            self._notes.append(Note("killed"))
            self._unknown = dict.fromkeys(lost, _WITHOUT_WARNING) | self._unknown


def _renumbered_cut(cut: Cut, uuids: Uuids, devices: dict[str, int]) -> Cut:
    parts, cut.devices = cut.devices, {}
    for device, part in parts.items():
        if (number := HOST if device == HOST else devices.get(uuids[device])) is not None:
            cut.devices[number] = part
        elif part.step["requested"].rise or part.step["non_torch"].rise:
            cut.unknown["peak"] = OTHER_CARD
    return cut


def _renumbered_phase(phase: ChildPhase, uuids: Uuids, devices: dict[str, int]) -> ChildPhase:
    """With zeros on the cards that the child does not see."""
    unused = figures_of(Step(), Step(), unknown=())
    measurement = replace(
        phase.measurement, devices=dict.fromkeys(sorted(devices.values()), unused)
    )
    for device, figures in phase.measurement.devices.items():
        if uuids[device] in devices:
            measurement.devices[devices[uuids[device]]] = figures
        elif figures.peak:
            measurement.devices, measurement.unknown["peak"] = {}, OTHER_CARD
            break
    return phase._replace(measurement=measurement)
