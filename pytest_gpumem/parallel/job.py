"""What passes between a run and the process of one isolated test, through a temporary folder."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

JOB, EVENTS, LOG = "job", "events", "log"
FINISHED = "finished"
"""Exists once pytest has returned in that process, which may yet fail to exit."""
STREAMS = ("stdout", "stderr")


@dataclass(frozen=True)
class Job:
    nodeid: str
    path: str | None
    """The one file to collect, unless that would change the node id."""
    args: list[str]
    options: dict[str, Any]
    """Those that were drawn at random, and must not be drawn again."""
    plugins: list[str]
    argv: list[str]
    sys_path: list[str]
    basetemp: str | None
    worker: bool
    from_controller: dict[str, Any]
    """What an xdist controller told the starting process, by key."""


job_key = pytest.StashKey[Job]()
"""Set only in an isolated test's process."""


class _PlainPickler(pickle.Pickler):
    """Writes all but built-in data as text: the reader may lack its class, or a GPU for it."""

    def reducer_override(self, obj: object) -> Any:
        if obj is str:
            return NotImplemented
        try:
            return str, (str(obj),)
        except Exception:
            return str, (object.__repr__(obj),)


def pack_event(kind: str, content: object) -> bytes:
    _PlainPickler(packed := io.BytesIO()).dump((kind, content))
    return packed.getvalue()


def read_events(folder: Path) -> Iterator[tuple[str, Any]]:
    # The last may have been cut short.
    ended = (FileNotFoundError, EOFError, pickle.UnpicklingError)
    with contextlib.suppress(*ended), (folder / EVENTS).open("rb") as file:
        while True:
            yield pickle.load(file)
