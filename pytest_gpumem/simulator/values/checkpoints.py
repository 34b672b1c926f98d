"""Recognize weights that come from a memory-mapped checkpoint, without reading them."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

_SHARD_COUNT = re.compile(r"-\d+-of-(\d+)\.\w+$")

_last_mapping = range(0)


@dataclass(frozen=True)
class Checkpoint:
    size: int
    """The file's bytes, times the number of shards if its name gives one."""
    is_hollow: bool
    """All but the start of the file is a hole."""


def mapped_at(address: int) -> Checkpoint | None:
    path = _file_mapped_at(address)
    if path is None or path.parts[1] == "dev":  # shared memory, as a DataLoader uses
        return None
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            first_hole = os.lseek(file.fileno(), 0, os.SEEK_HOLE)
    except OSError:  # deleted since, or not a file at all
        return None
    shards = _SHARD_COUNT.search(path.name)
    return Checkpoint(size * (int(shards[1]) if shards else 1), first_hole < size // 16)


def _file_mapped_at(address: int) -> Path | None:
    """A shard's tensors come one after another, and a large model maps hundreds of shards."""
    global _last_mapping
    if address in (last := _last_mapping):
        with contextlib.suppress(OSError):  # unmapped since
            return Path(f"/proc/self/map_files/{last.start:x}-{last.stop:x}").readlink()
    with Path("/proc/self/maps").open("rb") as maps:
        for line in maps:  # in order of address
            start, _, end = line.partition(b" ")[0].partition(b"-")
            if address < int(end, 16):
                _, slash, name = line.rstrip(b"\n").partition(b"/")
                if not name or address < int(start, 16):
                    return None
                _last_mapping = range(int(start, 16), int(end, 16))
                return Path(os.fsdecode(slash + name))
    return None
