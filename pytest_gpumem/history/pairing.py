"""Finds each test that differs between two versions of the baselines, and follows renames."""

from __future__ import annotations

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pytest_gpumem.baselines.layout import Key, gpu_of, module_of
from pytest_gpumem.baselines.likeness import Name, pair_up
from pytest_gpumem.baselines.renames import name_of
from pytest_gpumem.history.repository import split
from pytest_gpumem.history.versions import Stored, Tests, nodeid_at

Sources = Callable[[str], tuple[bytes, bytes]]
"""From a test module's path to its old text and its new."""


class Pairing(NamedTuple):
    """Either side is None for a test that only the other has."""

    old: Stored | None
    new: Stored | None
    is_guess: bool = False
    joins_others: bool = False
    """A new one's file had baselines already."""


def pair_tests(files: Iterable[tuple[str, Tests, Tests]], sources: Sources) -> list[Pairing]:
    """`files` has each changed file's stem, its old tests and its new."""
    pairings, gone, come, unpruned = [], [], [], []
    recorded_stems = set()
    lost_words = functools.cache(functools.partial(_lost_words, sources))
    for stem, old, new in files:
        recorded_stems |= {stem} if old else set()
        for start, lines in new.items():
            if (before := old.get(start)) != lines:
                test = Stored(stem, nodeid_at(start), lines)
                if before:
                    pairings.append(Pairing(test._replace(lines=before), test))
                else:
                    come.append(test)
        gone += [Stored(stem, nodeid_at(at), old[at]) for at in old if at not in new]
        # Recording a new name with no pruning leaves the old one's entry as it was.
        if new.keys() - old.keys():
            same = (Stored(stem, nodeid_at(at), old[at]) for at in old if old[at] == new.get(at))
            unpruned += [test for test in same if _has_left_its_module(test, lost_words)]
    for each in _with_renames(gone, unpruned, come):
        pairings.append(
            each._replace(joins_others=bool(each.new and each.new.stem in recorded_stems))
        )
    return pairings


def _with_renames(
    gone: list[Stored], unpruned: list[Stored], come: list[Stored]
) -> Iterator[Pairing]:
    """By the gate's own rules: names decide, and figures play no part."""
    groups: defaultdict[object, tuple[list[Stored], list[Stored]]] = defaultdict(lambda: ([], []))
    for side, tests in enumerate(([*gone, *unpruned], come)):
        for test in tests:
            is_left_behind = test.nodeid.endswith(("::(import)", "::(left behind)"))
            groups[gpu_of(test.stem), is_left_behind][side].append(test)
    is_gone = set(map(id, gone))
    for old, new in groups.values():
        pairs = pair_up(list(map(_name, old)), list(map(_name, new))) if old and new else []
        yield from (Pairing(old[i], new[j], not likely) for i, j, likely in pairs)
        replaced, heirs = ({pair[side] for pair in pairs} for side in (0, 1))
        lone = (test for i, test in enumerate(old) if i not in replaced and id(test) in is_gone)
        yield from (Pairing(test, None) for test in lone)
        yield from (Pairing(None, test) for j, test in enumerate(new) if j not in heirs)


def _name(test: Stored) -> Name:
    return name_of(Key(split(test.stem)[1], test.nodeid, ""), 0)


def _has_left_its_module(test: Stored, lost_words: Callable[[str], set[str]]) -> bool:
    project = posixpath.dirname(split(test.stem)[0])
    path = posixpath.normpath(posixpath.join(project, module_of(test.nodeid)))
    names = re.findall(r"\w+", test.nodeid.partition("::")[2])  # a case's id is among them
    return not path.startswith(("..", "/")) and not lost_words(path).isdisjoint(names)


def _lost_words(sources: Sources, path: str) -> set[str]:
    old, new = (set(re.findall(r"\w+", text.decode("utf-8", "replace"))) for text in sources(path))
    return old - new
