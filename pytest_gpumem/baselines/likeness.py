"""Pairs the names that have gone with the names that have come, the most alike first."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

_ALIKE = 0.6  # difflib's own threshold for a close match
_MOST_COMPARISONS = 40_000
_WORD = re.compile(r"[^\W\d_]+|\d+")


class Name(NamedTuple):
    """A node id in its parts. A phase's or a fixture's name is a `function` alone."""

    module: str
    classes: str
    function: str
    parameters: str
    filed: str
    """Its model and quantization."""
    size: int | None
    """Its highest figure, if it was measured."""

    @classmethod
    def of(cls, nodeid: str, filed: str, size: int | None) -> Name:
        module, _, name = nodeid.partition("::")
        qualified, _, parameters = name.partition("[")
        classes, _, function = qualified.rpartition("::")
        return cls(module, classes, function, parameters, filed, size)


class Pair(NamedTuple):
    old: int
    new: int
    likely: bool
    """False if more than their names had to choose them."""


class _Round(NamedTuple):
    shared: Callable[[Name], Hashable]
    """What the two must have in common."""
    least_likeness: float = 0
    likely: bool = True


_ROUNDS = (
    _Round(lambda n: n[:4]),  # another model or quantization
    _Round(lambda n: (n.module.rpartition("/")[2], *n[1:4])),  # a moved file
    _Round(lambda n: n[:3]),  # other parameter ids
    _Round(lambda n: n[1:4]),  # another file
    _Round(lambda n: (n.function, n.parameters)),  # another class
    _Round(lambda n: (n.module, n.parameters), _ALIKE),  # another name
    _Round(lambda n: (n.classes, n.function), likely=False),
    _Round(lambda n: n.module, _ALIKE, likely=False),
    _Round(lambda n: (n.parameters, n.filed), _ALIKE, likely=False),
    _Round(lambda n: n.module, likely=False),
)


def pair_up(old: Sequence[Name], new: Sequence[Name]) -> list[Pair]:
    """Indices into `old` and `new`. No name is in two pairs."""
    pairs: list[Pair] = []
    for round_ in _ROUNDS:
        groups: defaultdict[Hashable, tuple[dict[int, Name], ...]] = defaultdict(lambda: ({}, {}))
        for side, names in enumerate((old, new)):
            taken = {pair[side] for pair in pairs}
            for index, name in enumerate(names):
                if index not in taken:
                    groups[round_.shared(name)][side][index] = name
        for gone, come in groups.values():
            pairs += _pair_group(gone, come, round_) if gone and come else ()
    return pairs


def _pair_group(old: dict[int, Name], new: dict[int, Name], round_: _Round) -> Iterator[Pair]:
    ranks = [sorted(side, key=lambda index: side[index].size or 0) for side in (old, new)]
    if len(old) * len(new) > _MOST_COMPARISONS:
        if not round_.least_likeness and all(name.size is not None for name in new.values()):
            yield from (Pair(i, j, likely=False) for i, j in zip(*ranks, strict=False))
        return
    old_rank, new_rank = ({index: rank for rank, index in enumerate(each)} for each in ranks)
    likeness = {
        (i, j): found
        for i in old
        for j in new
        if (found := _likeness(old[i], new[j]))[0] >= round_.least_likeness
    }

    def preference(indices: tuple[int, int]) -> tuple[object, ...]:
        """Of equals, one that did not run goes first: nothing shows that it is not the heir."""
        i, j = indices
        # By rank where they are as many, since a rise in all of them keeps their order.
        apart = (
            old_rank[i] - new_rank[j]
            if len(old) == len(new)
            else (old[i].size or 0) - (new[j].size or 0)
        )
        return likeness[i, j], new[j].size is None, -abs(apart)

    old_ties = Counter((i, found) for (i, _), found in likeness.items())
    new_ties = Counter((j, found) for (_, j), found in likeness.items())
    free_old, free_new = set(old), set(new)
    for i, j in sorted(likeness, key=preference, reverse=True):
        if i in free_old and j in free_new:
            free_old.remove(i)
            free_new.remove(j)
            alone = old_ties[i, likeness[i, j]] == new_ties[j, likeness[i, j]] == 1
            yield Pair(i, j, round_.likely and alone)


def _likeness(one: Name, other: Name) -> tuple[float, float]:
    """That of their functions' names, and then the share of their other words that both have."""
    words = _words(one), _words(other)
    shared = len(words[0] & words[1]) / max(len(words[0] | words[1]), 1)
    return _spelling(one.function, other.function), shared


@functools.lru_cache(maxsize=1024)
def _words(name: Name) -> frozenset[str]:
    text = " ".join((name.module, name.classes, name.parameters, name.filed))
    return frozenset(_WORD.findall(text.lower()))


@functools.lru_cache(maxsize=1024)
def _spelling(one: str, other: str) -> float:
    """0 if unlike. A name that only gained or lost words is like, however many they are."""
    words = [_WORD.findall(name.lower().removeprefix("test")) for name in (one, other)]
    ratio = SequenceMatcher(None, " ".join(words[0]), " ".join(words[1])).ratio()
    fewer, more = sorted(map(set, words), key=len)
    return ratio if ratio >= _ALIKE else _ALIKE * (bool(fewer) and fewer <= more)
