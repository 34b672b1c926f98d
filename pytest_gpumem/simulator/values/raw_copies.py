"""Copies and fills that no operator makes: a direct `cudaMemcpy`, or a storage that grows.

The stand-in moves the bytes. Just before it does, this brings the unknowns into line with them.
"""

from __future__ import annotations

import atexit
import ctypes

from . import aliases, blocks, dry_run, events, unknowns


def install() -> None:
    dry_run.raw_copy_listener.value = ctypes.cast(_listener, ctypes.c_void_p).value
    # A library's destructor may copy once the interpreter has gone.
    atexit.register(setattr, dry_run.raw_copy_listener, "value", None)


@aliases.hide_from_dynamo
def _before_copy(to: int, origin: int | None, overwritten: int, skipped: int) -> None:
    """`overwritten` counts the unbroken bytes from `to`. A fill has no `origin`."""
    source = _tracked_block(origin) if origin else None
    unknown = source is not None and isinstance(
        unknowns.entries.get(source.start), unknowns.Unknown
    )
    target = blocks.around(to) if unknown or skipped else _tracked_block(to)
    if origin and blocks.of_driver(origin) and not (target or blocks.of_driver(to)):
        events.record_read(unknown=unknown)

    if source and not skipped:
        _carry_out_fill(source)
    if target is None:
        return
    if unknown or skipped:
        events.record(events.VALUES_SKIPPED)
        unknowns.entries[target.start] = unknowns.Unknown(len(target))
    elif entry := unknowns.entries.get(target.start):
        if to == target.start and overwritten >= min(entry.extent, len(target)):
            unknowns.entries.pop(target.start, None)
        else:
            _carry_out_fill(target)


def _tracked_block(pointer: int) -> range | None:
    """The allocation around `pointer`. Finding it is slow, so the unknowns is asked first."""
    entries = unknowns.entries.copy().items()
    if any(start <= pointer < start + entry.extent for start, entry in entries):
        return blocks.around(pointer)
    return None


def _carry_out_fill(block: range) -> None:
    with aliases.plain_torch():
        unknowns.carry_out_fill_at(block.start, lambda size: size <= len(block))


_listener = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    _before_copy
)
