"""Notes from code that knows nothing of measuring, for whichever sections are open."""

from __future__ import annotations

from collections import deque

from pytest_gpumem.data.notes import Note

_waiting: deque[Note] = deque()


def add(note: Note) -> None:
    _waiting.append(note)


def take() -> list[Note]:
    return [_waiting.popleft() for _ in range(len(_waiting))]
