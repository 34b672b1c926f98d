"""Which blocks were alive when: one process's, on one device, since a section began."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from pytest_gpumem.measure.tracing.labels import LABELS

Event = dict[str, Any]

_MOST_KEPT = 100_000


class High(NamedTuple):
    level: int
    after: int
    """The number of the event that reached it."""


class Ledger:
    def __init__(self) -> None:
        self.highest = self.own_highest = High(0, 0)
        """Within the events that were last added. The own level counts no older block."""
        self.collected: list[Event] = []
        self.reserving: list[Event] = []
        self._level = self._own_level = self._count = 0
        self._live: dict[int, tuple[int, Event]] = {}  # by address, each with its number
        self._older_freed: list[tuple[int, Event]] = []
        self._just_freed: list[tuple[int, int, Event]] = []

    def start_stretch(self) -> None:
        self.highest = High(self._level, self._count)
        self.own_highest = High(self._own_level, self._count)
        self._just_freed = []

    def relabel(self, blocks: Iterable[Event]) -> None:
        for block in blocks:
            if found := self._live.get(block["addr"]):
                found[1].update((key, block[key]) for key in LABELS if key in block)

    def add(self, events: Iterable[Event]) -> None:
        live, level, own_level, number = self._live, self._level, self._own_level, self._count
        for event in events:
            if "scratch" in event:  # a compiler's, which no figure counts
                continue
            number += 1
            if (action := event["action"]) == "alloc":
                live[event["addr"]] = number, event
                level += event["size"]
                own_level += 0 if "workspace" in event else event["size"]
                if level > self.highest.level:
                    self.highest = High(level, number)
                if own_level > self.own_highest.level:
                    self.own_highest = High(own_level, number)
                if "reserved" in event and len(self.reserving) < _MOST_KEPT:
                    self.reserving.append(event)
            elif action != "free_requested":
                continue
            elif found := live.pop(event["addr"], None):
                born, block = found
                self._just_freed.append((born, number, block))
                level -= block["size"]
                own_level -= 0 if "workspace" in block else block["size"]
                if "garbage" in event and len(self.collected) < _MOST_KEPT:
                    self.collected.append(block)
            elif "workspace" not in event:
                level -= event["size"]
                self._older_freed.append((number, event))
        self._level, self._own_level, self._count = level, own_level, number

    def blocks(self, moment: High | None = None) -> list[Event]:
        """Those alive at a moment of the last stretch, or now."""
        at = moment.after if moment else self._count
        since_freed = [block for born, freed, block in self._just_freed if born <= at < freed]
        return since_freed + [block for born, block in self._live.values() if born <= at]

    def older_freed(self, moment: High | None = None) -> list[Event]:
        """The frees, until then, of blocks that the section did not allocate."""
        at = moment.after if moment else self._count
        return [event for number, event in self._older_freed if number <= at]


def condensed(events: list[Event]) -> list[Event]:
    """Without the blocks that came and went and were part of no peak, so that a run of any length
    takes bounded memory. A ledger makes the same of both."""
    ledger = Ledger()
    ledger.add(events)
    moments = ledger.highest, ledger.own_highest, None
    needed = {id(block) for moment in moments for block in ledger.blocks(moment)}
    needed.update(map(id, ledger.reserving[:1000]))
    kept, dropped, ran_out = [], set(), []
    for event in events:
        if (action := event["action"]) == "oom":
            ran_out = [event]
        elif action == "alloc" and id(event) not in needed:
            dropped.add(event["addr"])
        elif action == "free_requested" and event["addr"] in dropped:
            dropped.remove(event["addr"])
        elif action in ("alloc", "free_requested"):
            kept.append(event)
    return kept + ran_out
