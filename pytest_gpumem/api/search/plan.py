"""Which point to try next. It sees only indices and scores.

A fault that needs several options together gives no hint until all are set. So most runs go to
combinations not yet seen, as in combinatorial testing, and the rest climb from the highest score.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random

from pytest_gpumem.api.search.space import Axis, Place

_TOGETHER = 3
_COVERING_RUNS_PER_CLIMB = 2
_CANDIDATES = 4
_DRAWS_BEFORE_GIVING_UP = 50
_WORTH_OF_INTERIOR = 0.4  # a threshold is crossed at an end too, so the ends come first
_WORTH_OF_REPEAT = 0.1
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

_Setting = tuple[int, int]
"""An axis, and one of its regions."""


def places(axes: Sequence[Axis], scores: Mapping[Place, float], seed: int) -> Iterator[Place]:
    """Each point once, the likeliest first. The caller adds its score before asking for more."""
    for ends in (0, -1):
        if (place := tuple(axis.landmarks[ends] for axis in axes)) not in scores:
            yield place
    cover, moves = _Cover(axes, Random(seed)), _moves(axes)
    climb = _untried_neighbours(moves, scores)
    size = math.prod(len(axis.values) for axis in axes)
    # Chance is slow to find the last few points of a small space.
    in_order = (place for place in _every_place(axes) if place not in scores)
    while len(scores) < size:
        if len(scores) % (_COVERING_RUNS_PER_CLIMB + 1) == 0 and (higher := next(climb)):
            yield higher
        else:
            yield cover.next_place(scores) or next(in_order)


def towards_the_ends(axes: Sequence[Axis], scores: Mapping[Place, float]) -> Iterator[Place]:
    """One pass over the landmarks, each from the highest point so far."""
    for number, axis in enumerate(axes):
        for index in axis.landmarks:
            if (place := _with(_highest(scores), number, index)) not in scores:
                yield place


def simplest(axes: Sequence[Axis], start: Place, breaks: Callable[[Place], bool]) -> Place:
    """A breaking point in which no one argument can be made simpler."""
    place, before = start, None
    while place != before:
        before = place
        # Drop what plays no part first: bisecting the rest would make all of it seem needed.
        for number in range(len(axes)):
            if place[number] and breaks(_with(place, number, 0)):
                place = _with(place, number, 0)
        for number, axis in enumerate(axes):
            passes = 0
            while place[number] - passes > 1:
                index = (passes + place[number]) // 2 if axis.is_scale else passes + 1
                if breaks(_with(place, number, index)):
                    place = _with(place, number, index)
                else:
                    passes = index
    return place


class _Cover:
    """Builds points whose pairs and triples of settings have been seen least."""

    def __init__(self, axes: Sequence[Axis], random: Random) -> None:
        self._random = random
        self._regions = [[_spread_over(r, random) for r in _regions_of(axis)] for axis in axes]
        self._worth = {
            (number, region): 1 if region < len(axis.landmarks) else _WORTH_OF_INTERIOR
            for number, axis in enumerate(axes)
            for region in range(len(self._regions[number]))
        }
        self._seen: Counter[frozenset[_Setting]] = Counter()

    def next_place(self, tried: Mapping[Place, float]) -> Place | None:
        for _ in range(_DRAWS_BEFORE_GIVING_UP):
            _, settings = max(self._candidate() for _ in range(_CANDIDATES))
            self._seen.update(map(frozenset, _groups(settings, range(1, _TOGETHER + 1))))
            place = tuple(next(self._regions[n][region]) for n, region in sorted(settings))
            if place not in tried:
                return place
        return None

    def _candidate(self) -> tuple[float, list[_Setting]]:
        """Set the axes one by one, each to what adds the most beside those already set."""
        total, chosen = 0.0, list[_Setting]()
        for number in self._random.sample(range(len(self._regions)), len(self._regions)):
            groups = [
                (frozenset(group), math.prod(self._worth[each] for each in group))
                for group in _groups(chosen, range(_TOGETHER))
            ]
            gain, _, setting = max(
                (self._gain((number, region), groups), self._random.random(), (number, region))
                for region in range(len(self._regions[number]))
            )
            total += gain
            chosen.append(setting)
        return total, chosen

    def _gain(self, setting: _Setting, groups: list[tuple[frozenset[_Setting], float]]) -> float:
        return self._worth[setting] * sum(
            worth * _WORTH_OF_REPEAT ** self._seen[group | {setting}] for group, worth in groups
        )


def _spread_over(region: range, random: Random) -> Iterator[int]:
    """Steps of the golden ratio leave no wide gap, as chance would."""
    share = random.random()
    for count in itertools.count(1):
        # Small sizes differ from each other more than large ones do, so they get further draws.
        if region.start == 1 and count % 3 == 0:
            yield min(int(region.stop ** random.random()), region[-1])
        else:
            share = (share + _GOLDEN_RATIO) % 1
            yield region[int(share * len(region))]


def _regions_of(axis: Axis) -> list[range]:
    """Each landmark, then for a scale the two halves of what lies between."""
    regions = [range(index, index + 1) for index in axis.landmarks]
    if axis.is_scale:
        last = len(axis.values) - 1
        regions += [range(1, last // 2), range(last // 2, last)]
    return regions


def _groups(settings: Sequence[_Setting], sizes: range) -> Iterator[tuple[_Setting, ...]]:
    return itertools.chain.from_iterable(itertools.combinations(settings, n) for n in sizes)


def _moves(axes: Sequence[Axis]) -> list[Callable[[Place], Place]]:
    """To each landmark, then along each scale in ever shorter strides."""

    def jump(number: int, index: int) -> Callable[[Place], Place]:
        return lambda place: _with(place, number, index)

    def stride(number: int, length: int) -> Callable[[Place], Place]:
        last = len(axes[number].values) - 1
        return lambda place: _with(place, number, min(max(place[number] + length, 0), last))

    jumps = [jump(n, index) for n, axis in enumerate(axes) for index in axis.landmarks]
    return jumps + [
        stride(n, sign * length)
        for halvings in range(2, 7)
        for n, axis in enumerate(axes)
        if axis.is_scale and (length := len(axis.values) >> halvings)
        for sign in (1, -1)
    ]


def _untried_neighbours(
    moves: Sequence[Callable[[Place], Place]], scores: Mapping[Place, float]
) -> Iterator[Place | None]:
    """Of whichever point is the highest by then. None while it has none."""
    in_turn = itertools.cycle(moves)
    while True:
        best = _highest(scores)
        neighbours = (move(best) for move in itertools.islice(in_turn, len(moves)))
        yield next((place for place in neighbours if place not in scores), None)


def _every_place(axes: Sequence[Axis]) -> Iterator[Place]:
    if not axes:
        yield ()
        return
    # itertools.product would first copy each range, however long.
    for index in range(len(axes[0].values)):
        yield from ((index, *rest) for rest in _every_place(axes[1:]))


def _highest(scores: Mapping[Place, float]) -> Place:
    return max(scores, key=scores.__getitem__)


def _with(place: Place, number: int, index: int) -> Place:
    return (*place[:number], index, *place[number + 1 :])
