"""What the value layer did, for whoever reports on part of the program. Imports no torch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NewType, Protocol

from . import places, warning

VALUES_SKIPPED = "values skipped"
READ_SKIPPED_VALUE = "read a skipped value"
NOT_COMPUTED = "values not computed: "
_STRAY_WORK = "a kernel outside torch's operators"
STRAY_KERNEL = NOT_COMPUTED + _STRAY_WORK
CONVOLUTION_MODELLED = "workspace modelled: convolution (cuDNN)"
_LAYERS = ("attention", "batch_norm", "convolution", "ctc_loss", "rnn")

Checkpoint = NewType("Checkpoint", int)

_clock = itertools.count()
# Each note with the time it last applied: the log stays bounded however long the run is.
_last_seen: dict[str, int] = {}
_first_places: dict[str, tuple[int, str]] = {}  # where it first applied after some checkpoint
_uncomputed_work: dict[str, str] = {}  # by its note


@dataclass(frozen=True)
class Activity:
    """What happened in this process, in any thread, since a checkpoint."""

    values_skipped: bool = False
    """An operator's result was left uncomputed."""
    read_skipped_value: bool = False
    """The program pulled such a result to the host, and saw a stand-in for it."""
    notes: tuple[str, ...] = ()
    """Short sentences for the result, sorted."""
    places: dict[str, str] = field(default_factory=dict)
    """For each note whose cause is known, a line of the program that caused it."""
    not_computable: list[str] = field(default_factory=list)
    """The work that was left out for want of a CPU version, which no value limit changes."""

    def notes_with_places(self) -> list[str]:
        places = self.places
        return [f"{note}, at {places[note]}" if note in places else note for note in self.notes]


class _Counter(Protocol):
    value: int


_strays: _Counter | None = None
_strays_seen = 0
_last_checkpoint = -1
_stray_before_read = -1  # when the last such kernel that the program may have read from ran


def checkpoint() -> Checkpoint:
    global _last_checkpoint
    _poll_stray_kernels()
    _last_checkpoint = next(_clock)
    return Checkpoint(_last_checkpoint)


def since(start: Checkpoint) -> Activity:
    _poll_stray_kernels()
    seen = {note for note, time in _last_seen.copy().items() if time > start}
    if _stray_before_read > start:
        seen.add(READ_SKIPPED_VALUE)
    return Activity(
        values_skipped=VALUES_SKIPPED in seen,
        read_skipped_value=READ_SKIPPED_VALUE in seen,
        notes=tuple(sorted(seen)),
        places={note: at for note, (time, at) in _first_places.copy().items() if time > start},
        not_computable=sorted(_uncomputed_work[note] for note in seen & _uncomputed_work.keys()),
    )


def follow() -> Callable[[bool], Sequence[str]]:
    """A function that gives the notes since it was last called, with their places if asked."""
    last = checkpoint()

    def new_notes(with_places: bool) -> Sequence[str]:
        nonlocal last
        start, last = last, checkpoint()
        activity = since(start)
        return activity.notes_with_places() if with_places else activity.notes

    return new_notes


def record(note: str) -> None:
    _last_seen[note] = time = next(_clock)
    # Such a kernel is noticed only afterwards.
    if note != STRAY_KERNEL and _first_places.get(note, (-2,))[0] < _last_checkpoint:
        _first_places[note] = time, places.users_line()
    if note == READ_SKIPPED_VALUE:
        warning.warn_of_read()


def record_not_computed(work: str) -> None:
    _uncomputed_work[NOT_COMPUTED + work] = work
    record(NOT_COMPUTED + work)


def record_read(*, unknown: bool) -> None:
    """The program reads the device. After a stray kernel, any value may be one that it wrote."""
    global _stray_before_read
    _poll_stray_kernels()
    stray = _last_seen.get(STRAY_KERNEL, -1)
    if stray > max(_stray_before_read, _last_checkpoint):
        warning.warn_of_read()
    _stray_before_read = stray
    if unknown:
        record(VALUES_SKIPPED)
        record(READ_SKIPPED_VALUE)


def record_unmodelled(operator: str, cause: str) -> None:
    """One note covers a layer's forward and backward operators."""
    subject = next((layer for layer in _LAYERS if layer in operator), operator.strip("_"))
    record(f"workspace not modelled: {subject} ({cause})")


def record_stray_kernel() -> None:
    _last_seen[VALUES_SKIPPED] = next(_clock)
    record_not_computed(_STRAY_WORK)


def watch_stray_kernels(counter: _Counter) -> None:
    """Follow the stand-in's count of kernels that the value layer knows nothing about."""
    global _strays
    _strays = counter


def _poll_stray_kernels() -> None:
    global _strays_seen
    if _strays is not None and _strays.value != _strays_seen:
        _strays_seen = _strays.value
        record_stray_kernel()
