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


def has_two_sides(file: Path) -> bool:
    """Markers, or a key twice: git sees no conflict if two branches add it at different lines."""
    try:
        jsonfile.read(file)
    except jsonfile.DamagedFile as error:
        return isinstance(error, jsonfile.ConflictedFile | jsonfile.RepeatedKey)
    return False


def sides_of(data: bytes) -> dict[int, bytes]:
    """Each side's text. That of their ancestor is not known, so nothing counts as deleted."""
    lines: dict[int, list[str]] = {OURS: [], THEIRS: []}
    sides = [OURS, THEIRS]
    for line in re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "surrogatepass")):
        if marker := _MARKER.match(line):
            sides = _SIDES_AFTER[marker[1]]
        else:
            for side in sides:
                lines[side].append(line)
    texts = {side: "\n".join(found) for side, found in lines.items()}
    if texts[OURS] == texts[THEIRS]:
        texts = _by_repeated_keys(texts[OURS]) or texts
    return {side: text.encode("utf-8", "surrogatepass") for side, text in texts.items()}


def _by_repeated_keys(text: str) -> dict[int, str] | None:
    """The text with the first of two equal keys, and with the last. None if that would not do."""

    def first(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if max(Counter(key for key, _ in pairs).values(), default=0) > 2:
            raise ValueError("the one in the middle would be lost")
        return dict(reversed(pairs))

    try:
        ours, theirs = json.loads(text, object_pairs_hook=first), json.loads(text)
    except (ValueError, RecursionError):
        return None
    return {OURS: json.dumps(ours), THEIRS: json.dumps(theirs)}
