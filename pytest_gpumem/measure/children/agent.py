"""The thread in a Python child that reports torch's counters to the ancestors that measure it."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_gpumem import startup
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import KiB
from pytest_gpumem.measure.children import addresses, naming, wire
from pytest_gpumem.measure.children.quiet import wait_until_quiet
from pytest_gpumem.measure.children.threads import start_unseen
from pytest_gpumem.measure.children.wire import Channel, Message
from pytest_gpumem.measure.clock import now
from pytest_gpumem.measure.cuda import cards, devices
from pytest_gpumem.measure.cuda.non_torch import CONTEXT_UNKNOWN
from pytest_gpumem.measure.ledger.cut import HOST, Cut
from pytest_gpumem.measure.ledger.inventory import Inventory
from pytest_gpumem.measure.ledger.processes import Contribution
from pytest_gpumem.measure.ledger.span import Span
from pytest_gpumem.measure.measurement import ChildPhase, Measurement, Needs
from pytest_gpumem.measure.probe import Probe
from pytest_gpumem.measure.section import OpenSection

_SECONDS_BETWEEN_GLANCES = 0.02
_A_FEW_SCALARS = KiB


lock = threading.RLock()
"""Held by whichever thread is measuring: the agent's, or the program's at one of its phases."""
own_sections: list[OpenSection] = []
"""The phases that the program has open."""

_agents: dict[int, _Agent] = {}  # by process id, since a fork inherits its parent's


def running() -> _Agent | None:
    return _agents.get(os.getpid())


def start(listening: list[str], born: float) -> bool:
    """Called while torch initialises CUDA. False if no ancestor is listening any more."""
    parents = [_Parent(Channel(found)) for found in map(wire.connect, listening) if found]
    if not parents:
        return False
    try:
        _agents[os.getpid()] = agent = _Agent(parents, born)
        start_unseen(agent.run)
    except BaseException:
        for parent in parents:
            parent.channel.close()
        raise
    return True


@dataclass
class _Parent:
    channel: Channel
    needs: Needs = field(default_factory=Needs)
    context_bytes: int | None = None
    requests: list[Message] = field(default_factory=list)

    def listen(self) -> bool:
        messages = self.channel.receive()
        for message in messages:
            self.needs, self.context_bytes = Needs(**message["needs"]), message["context_bytes"]
        self.requests += [message for message in messages if "question" in message]
        return bool(messages)


class _Agent:
    def __init__(self, parents: list[_Parent], born: float) -> None:
        self._parents = parents
        for parent in parents:
            parent.channel.send({"command": _command(), "born": born, "pid": os.getpid()})
            if wire.wait([parent.channel.socket], wire.PATIENCE):
                parent.listen()
        self._probe = Probe(parents[-1].context_bytes, guest=True)
        self._prepare()
        self._glanced: dict[int, int] = {}
        self._most: dict[int, int] = {}  # the highest level ever on each device with a context
        self._strays: set[int] = set()
        self._inventory = Inventory()
        self._last_time = now()
        self._listener = wire.listen(wire.last_report_address(os.getpid()))
        os.register_at_fork(after_in_child=self._close)

    def run(self) -> None:
        try:
            while self._serve():
                pass
        except Exception as error:
            self._broadcast({"broken": f"{type(error).__name__}: {error}"})
            self._probe.stop()
        self._listener.close()
        for parent in self._parents:
            if parent.channel.open:
                parent.channel.socket.detach()  # it closes as the process ends, which is the news
                parent.channel.open = False

    def cut_for_program(self, empty_cache: bool) -> None:
        """The program's own thread is at a boundary, so there is no quiet moment to wait for."""
        cut = self._probe.cut(self._probe.clean, empty_cache=empty_cache)
        self._report(cut, at_rest=False, last=False)

    def standing(self) -> dict[str, int]:
        return self._inventory.standing()

    def send_phase(self, measurement: Measurement, keywords: dict[str, Any]) -> None:
        figures_alone = replace(measurement, own_blocks={}, totals={}, timeline={})
        self._broadcast({"phase": _with_uuids(ChildPhase(figures_alone, keywords))})

    def _serve(self) -> bool:
        sockets = [self._listener, *(parent.channel.socket for parent in self._parents)]
        if not any(parent.requests for parent in self._parents):
            wire.wait(sockets, _SECONDS_BETWEEN_GLANCES)
        with lock:
            return self._answer_all()

    def _answer_all(self) -> bool:
        for parent in self._parents:
            parent.listen()
            while parent.requests:
                self._answer(parent, parent.requests.pop(0))
        for asker, _ in wire.accept(self._listener):
            with contextlib.closing(asker):
                asker.settimeout(wire.PATIENCE)
                reason = asker.recv(1)
                if reason and _is_fatal(reason[0]):
                    self._report_last()
                if reason == bytes([wire.EXITING]):
                    self._probe.stop()
                    return False  # torch must not be called while the interpreter shuts down
        self._glance()
        if any(parent.channel.open for parent in self._parents):
            return True
        self._prepare()
        return False

    def _answer(self, asker: _Parent, request: Message) -> None:
        collect = request["collect"]
        empty_cache = request["empty_cache"] and not self._probe.is_cache_empty()
        unsettled = empty_cache or not self._probe.at_rest()
        quiet = unsettled and wait_until_quiet(
            self._probe.activity, self._probe.may_be_inside_cublas
        )
        cut = self._probe.cut(
            self._probe.clean, collect=collect, empty_cache=empty_cache, settle=quiet
        )
        if unsettled and not quiet:
            cut.notes.append(Note("busy"))
        for after_wider_fixture in request["history_orders"]:
            self._probe.settle_who_records(after_wider_fixture)
        self._prepare()
        self._report(cut, at_rest=quiet or not unsettled, last=False)
        asker.channel.send({"answered": request["question"]})

    def _report_last(self) -> None:
        # Workspaces are freed only to learn which allocations they were.
        wanted = not self._probe.at_rest() and bool(self._probe.levels_now())
        settle = wanted and wait_until_quiet(self._probe.activity, self._probe.may_be_inside_cublas)
        cut = self._probe.cut(collect=False, settle=settle)
        if wanted and not settle and (self._needs().peak_without_workspaces or self._needs().trace):
            cut.notes.append(Note("busy"))
        cut.unknown.pop("pinned_residual", None)  # whatever it holds is about to be given back
        self._report(cut, at_rest=True, last=True)

    def _report(self, cut: Cut, at_rest: bool, last: bool) -> None:
        self._add_to_own_sections(cut)
        levels = self._probe.peaks()
        for device, peak in levels.items():
            self._most[device] = max(self._most.get(device, 0), peak)
        self._charge_stray_contexts(cut, at_rest)
        self._glanced = dict.fromkeys(levels, 0)
        from_simulator = startup.take_notes(with_places=self._needs().trace)
        cut.notes += [*cut.workspace_notes, *(Note("simulator", text=t) for t in from_simulator)]
        cut.devices = {d: part for d, part in cut.devices.items() if d in levels or d == HOST}
        _trim_for_sending(cut)
        self._broadcast({"cut": _with_uuids(cut), "last": last})

    def _add_to_own_sections(self, cut: Cut) -> None:
        began, self._last_time = self._last_time, now()
        self._inventory.follow(None, cut)
        for section in own_sections:
            section.add([Contribution(None, [cut])], began, self._last_time)

    def _charge_stray_contexts(self, cut: Cut, at_rest: bool) -> None:
        """A context is a fair price for using a card, and waste on one that goes unused."""
        works_elsewhere = max(self._most.values(), default=0) > _A_FEW_SCALARS
        for device, most in self._most.items():
            stray = most <= _A_FEW_SCALARS if works_elsewhere else at_rest and most == 0
            if not stray or device in self._strays or not (part := cut.devices.get(device)):
                continue
            self._strays.add(device)
            if (cost := self._probe.non_torch.context_cost(cards.visible()[device])) is None:
                cut.unknown.setdefault("non_torch", CONTEXT_UNKNOWN)
            else:
                part.step["non_torch"] = Span.of(part.step["non_torch"].change + cost)
            note = Note("barely_used_context", size=most) if most else Note("unused_context")
            part.notes.append(note)

    def _glance(self) -> None:
        """Keep the parents informed, in case this process is killed without warning."""
        if not self._probe.can_glance:
            return
        cut = self._probe.glance()
        rises = {device: part.step["requested"].rise for device, part in cut.devices.items()}
        if rises != self._glanced:
            self._glanced = rises
            self._broadcast({"glance": _with_uuids(cut)})

    def _needs(self) -> Needs:
        return Needs.of_all(parent.needs for parent in self._parents if parent.channel.open)

    def _prepare(self) -> None:
        measuring = any(parent.channel.open for parent in self._parents)
        self._probe.prepare(self._needs(), measuring)

    def _broadcast(self, message: Message) -> None:
        for parent in self._parents:
            parent.channel.send({"time": now(), **message})

    def _close(self) -> None:
        """In a fork, whose copies of the sockets would keep the news of our end from the parent."""
        global lock
        lock = threading.RLock()
        self._listener.close()
        for parent in self._parents:
            parent.channel.close()


def _is_fatal(reason: int) -> bool:
    if reason in (wire.LEAVING, wire.EXITING, signal.SIGKILL):
        return True
    return signal.getsignal(reason) == signal.SIG_DFL


def _with_uuids(value: object) -> str:
    """A parent may know the cards by other numbers."""
    return wire.pack((value, [card.uuid for card in cards.visible() if devices.has_started()]))


def _trim_for_sending(cut: Cut) -> None:
    for part in cut.devices.values():
        part.recent = ()  # the viewer shows one process
        for event in part.digest.events() if part.digest and addresses.stack_at_fork else ():
            event.update({k: _since_fork(event[k]) for k in ("frames", "caller") if k in event})


def _since_fork(frames: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A fork runs on top of its parent's stack, whose lines started it and did nothing more."""
    for inherited in addresses.stack_at_fork:
        if (
            not frames
            or tuple(frames[-1][key] for key in ("filename", "line", "name")) != inherited
        ):
            break
        frames = frames[:-1]
    return frames


def _command() -> str:
    module = sys.modules.get("multiprocessing.process")
    if module and module.parent_process():
        return f"multiprocessing {module.current_process().name}"
    return naming.describe(sys.orig_argv, os.environ)
