"""Pairs the names that have gone with the names that have come, the most alike first.

Figures play no part: a pair that was chosen for its figures would always seem not to have grown.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

_ALIKE = 0.6  # difflib's own threshold for a close match
_MOST_COMPARISONS = 40_000
_WORD = re.compile(r"[^\W\d_]+|\d+")
_NO_LETTER = re.compile(r"[\W\d_]")


class Name(NamedTuple):
    """A node id in its parts. A phase's or a fixture's name is a `function` alone."""

    module: str
    classes: str
    function: str
    parameters: str
    filed: str
    """Its model and quantization."""
    place: int = 0
    """In the order of collection, which baselines do not keep."""

    @classmethod
    def of(cls, nodeid: str, filed: str, place: int = 0) -> Name:
        module, _, name = nodeid.partition("::")
        qualified, _, parameters = name.partition("[")
        classes, _, function = qualified.rpartition("::")
        return cls(module, classes, function, parameters, filed, place)


class Pair(NamedTuple):
    old: int
    new: int
    likely: bool
    """False for a guess: their names leave a choice, or have little in common."""


class _Round(NamedTuple):
    shared: Callable[[Name], Hashable]
    """What the two must have in common."""
    least_likeness: float = 0
    likely: bool = True


_ROUNDS = (
    _Round(lambda n: n[:4]),  # another model or quantization
    _Round(lambda n: n[:3]),  # other parameter ids
    _Round(lambda n: (n.function, n.parameters)),  # another file or class
    _Round(lambda n: (n.module, n.parameters), _ALIKE),  # another name
    _Round(lambda n: n.module, likely=False),
)


def pair_up(old: Sequence[Name], new: Sequence[Name]) -> list[Pair]:
    """Indices into `old` and `new`. Only an old name can be in several pairs."""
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
    return [*pairs, *_further_heirs(old, new, pairs)]


def pair_sections(old: Sequence[str], new: Sequence[str]) -> list[Pair]:
    """The same for the names of one test's phases, or of its fixtures."""
    sides = ([Name("", "", name, "", "") for name in side] for side in (old, new))
    return pair_up(*sides) if old and new else []


def _pair_group(old: dict[int, Name], new: dict[int, Name], round_: _Round) -> Iterator[Pair]:
    olds, news = (sorted(side, key=lambda index: _order(side[index])) for side in (old, new))
    if len(old) * len(new) > _MOST_COMPARISONS:
        if not round_.least_likeness:
            yield from (Pair(i, j, likely=False) for i, j in zip(olds, news, strict=False))
        return
    likeness = {
        (i, j): found
        for i in olds
        for j in news
        if (found := _likeness(old[i], new[j]))[0] >= round_.least_likeness
    }

    def is_clear(i: int, j: int) -> bool:
        rivals = [*((i, k) for k in news if k != j), *((k, j) for k in olds if k != i)]
        return all(
            likeness[rival][:2] < likeness[i, j][:2] for rival in rivals if rival in likeness
        )

    free_old, free_new = set(old), set(new)
    for i, j in sorted(likeness, key=likeness.__getitem__, reverse=True):  # equals stay in order
        if i in free_old and j in free_new:
            free_old.remove(i)
            free_new.remove(j)
            yield Pair(i, j, round_.likely and is_clear(i, j))


def _further_heirs(old: Sequence[Name], new: Sequence[Name], pairs: list[Pair]) -> Iterator[Pair]:
    """Of a test that became several, as `test_load_cold` and `test_load_warm`."""
    lone = sorted(set(range(len(new))) - {pair.new for pair in pairs})
    paired = sorted({(pair.old, new[pair.new].module) for pair in pairs})
    for j in lone if len(lone) * len(paired) <= _MOST_COMPARISONS else ():
        if sources := [i for i, at in paired if at == new[j].module and _extends(new[j], old[i])]:
            yield Pair(max(sources, key=lambda i: _likeness(old[i], new[j])), j, likely=False)


def _order(name: Name) -> tuple[object, ...]:
    """Where the order of collection is not known, ids that count upwards are its best sign."""

    def natural(text: str) -> list[str | int]:
        parts = re.split(r"([0-9]{1,18})", text)
        return [int(part) if n % 2 else part for n, part in enumerate(parts)]

    return *map(natural, name[:3]), name.place, natural(name.parameters)


def _extends(new: Name, old: Name) -> bool:
    return all(
        set(_WORD.findall(before)) <= set(_WORD.findall(after))
        for before, after in ((old.function, new.function), (old.parameters, new.parameters))
    )


def _likeness(one: Name, other: Name) -> tuple[float, float, float]:
    """That of their functions' names, of their other words, and how far their ids start alike."""
    words = _words(one), _words(other)
    shared = len(words[0] & words[1]) / max(len(words[0] | words[1]), 1)
    letters = (_NO_LETTER.sub("", name.parameters.lower()) for name in (one, other))
    return _spelling(one.function, other.function), shared, _common_start(*letters)


def _common_start(one: str, other: str) -> int:
    return max(n for n in range(len(one) + 1) if other.startswith(one[:n]))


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
