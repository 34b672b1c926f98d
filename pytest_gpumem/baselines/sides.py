"""Recovers the two sides of a merge from the file that it left, where git's index lacks them."""

from __future__ import annotations

import json
import re
from collections import Counter
from pathlib import Path

from pytest_gpumem.baselines.git import OURS, THEIRS
from pytest_gpumem.data import jsonfile

_MARKER = re.compile(r"([<|=>])\1{6,}(?:\s|\Z)")
_SIDES_AFTER = {"<": [OURS], "|": [], "=": [THEIRS], ">": [OURS, THEIRS]}


def has_two_sides(file: Path | bytes) -> bool:
    """Markers, or a key twice: git sees no conflict if two branches add it at different lines."""
    try:
        jsonfile.read(file) if isinstance(file, Path) else jsonfile.parse(file, "")
    except jsonfile.DamagedFile as error:
        return isinstance(error, jsonfile.ConflictedFile | jsonfile.RepeatedKey)
    return False


def sides_of(data: bytes) -> dict[int, bytes]:
    """Each side's text, with all that git merged into it unasked, rightly or not."""
    lines: dict[int, list[str]] = {OURS: [], THEIRS: []}
    sides = [OURS, THEIRS]
    for line in _lines(data):
        if marker := _MARKER.match(line):
            sides = _SIDES_AFTER[marker[1]]
        else:
            for side in sides:
                lines[side].append(line)
    texts = {side: "\n".join(found) for side, found in lines.items()}
    return {side: text.encode("utf-8", "surrogatepass") for side, text in texts.items()}


def readings_of(side: bytes) -> list[bytes]:
    """A side as it is, or if it has a key twice, with the first of the two and with the last."""
    counts = [0]

    def first(pairs: list[tuple[str, object]]) -> dict[str, object]:
        counts.extend(Counter(key for key, _ in pairs).values())
        return dict(reversed(pairs))

    try:
        readings = json.loads(side, object_pairs_hook=first), json.loads(side)
    except (ValueError, RecursionError):
        return [side]
    # Of three, the one in the middle would be lost.
    return [json.dumps(each).encode() for each in readings] if max(counts) == 2 else [side]


def has_markers(data: bytes) -> bool:
    return any(map(_MARKER.match, _lines(data)))


def their_label(data: bytes) -> str | None:
    """The first word of what git called the side that came in."""
    labels = (re.match(r">{7,} (\S+)", line) for line in _lines(data))
    return next((label[1] for label in labels if label), None)


def _lines(data: bytes) -> list[str]:
    return re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "surrogatepass"))
