"""Telling a leak from bounded state."""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

NOISY_WINDOW = 8
FEWEST_READINGS = 8
"""Seven levels rise in a row by chance once in 5,040, which is too often."""

_ODDS_AGAINST_CHANCE = 30_000
_FEWEST_CYCLES = 4
_LONGEST_PERIOD = 256
_FEWEST_STAIRS = 3
_READINGS_PER_OUTLIER = 8
_MOST_USUAL_GAPS = 3


class Trend(NamedTuple):
    first: int
    """The reading from which it holds, up to the last."""
    per_reading: float


@dataclass
class _AlikeSteps:
    readings: list[int]
    rising: dict[int, tuple[int, int]]
    """The first and latest size of each block that has grown every time, by its place in order."""


class NewBlocks:
    """Follows the blocks that each step leaves. Steps that leave equally many are taken to do the
    same work, so that the nth block of one stands for the nth of the next."""

    def __init__(self) -> None:
        self._by_count: dict[int, _AlikeSteps] = {}

    def add(self, reading: int, sizes: Sequence[int]) -> None:
        if steps := self._by_count.get(len(sizes)):
            steps.readings.append(reading)
            steps.rising = {
                nth: (first, sizes[nth])
                for nth, (first, latest) in steps.rising.items()
                if sizes[nth] > latest
            }
        else:
            rising = {nth: (size, size) for nth, size in enumerate(sizes)}
            self._by_count[len(sizes)] = _AlikeSteps([reading], rising)

    def trend(self, readings: int) -> Trend | None:
        """That of the blocks which are made anew at a regular pace, and are larger every time."""
        for steps in sorted(self._by_count.values(), key=lambda steps: -len(steps.readings)):
            if not steps.rising or len(steps.readings) < FEWEST_READINGS:
                continue
            first, last = steps.readings[0], steps.readings[-1]
            gaps = [later - earlier for earlier, later in itertools.pairwise(steps.readings)]
            # A buffer that fits the longest input so far is made anew more and more rarely.
            is_regular = max(gaps) <= _MOST_USUAL_GAPS * statistics.median(gaps)
            if is_regular and readings - 1 - last <= max(gaps):
                rise = sum(latest - earliest for earliest, latest in steps.rising.values())
                return Trend(first, rise / (last - first))
        return None


def stands_still(levels: Sequence[int]) -> bool:
    """Whether most levels, and most of the first half, are exactly the last."""
    parts = levels, levels[: len(levels) // 2]
    return all(part and 2 * part.count(levels[-1]) > len(part) for part in parts)


def keeps_growing(levels: Sequence[int]) -> bool:
    """Whether `levels`, read before the first call and after each, show a leak.

    They do when they reach a new high at least twice, and have not since rested for longer than
    they did between two highs. So a leak on every third call counts, and a filled cache does not.
    """
    highs = _highs(levels)
    if len(highs) < 2:
        return False
    longest_gap = max(later - earlier for earlier, later in itertools.pairwise(highs))
    return len(levels) - 1 - highs[-1] < longest_gap


def may_only_pause(levels: Sequence[int]) -> bool:
    """Whether growth that has stopped did so too lately to rule out a leak on most calls."""
    highs = _highs(levels)
    rest = len(levels) - 1 - max(highs, default=0)
    return len(highs) >= 2 and not keeps_growing(levels) and rest < 2 * highs[-1]


def rises_in(levels: Sequence[int]) -> int:
    return len(_highs(levels))


def grows_again(levels: Sequence[int], after: int) -> bool:
    return sum(call > after for call in _highs(levels)) >= 2


def is_noisy(levels: Sequence[int]) -> bool:
    """Whether `levels` go both up and down, as they do when the latest result is kept."""
    steps = [later - earlier for earlier, later in itertools.pairwise(levels)]
    return min(steps) < 0 < max(steps)


def outgrows_its_noise(levels: Sequence[int], window: int) -> bool:
    """Whether all the last levels are above all the first: by chance, once in 24,310 or less."""
    return min(levels[-window:]) > max(levels[: window + 1])


def trend_of(levels: Sequence[int]) -> Trend | None:
    """The growth in a loop that cannot be asked for more steps, if there is any.

    Each level is compared with the one a fixed lag before, for lags that fit four times. At
    the period of a sawtooth the teeth cancel, and over a long lag a leak outgrows noise. A leak
    may begin late, so the last half is tried too, then the last quarter and so on.
    """
    length = len(levels)
    while length >= FEWEST_READINGS and len(set(levels[-length:])) > 1:
        first = len(levels) - length
        for lag in _lags(up_to=length // _FEWEST_CYCLES):
            if (rise := _rise_at_lag(levels[first:], lag)) and _is_new(levels, first, lag):
                return Trend(first, _rate(levels[first:]) or rise / lag)
        length = max(length // 2, FEWEST_READINGS) if length > FEWEST_READINGS else 0
    return None


def staircase_in(levels: Sequence[int]) -> Trend | None:
    """Growth too rare for `trend_of`: it never falls, and keeps taking a step of one size.

    A buffer that fits the longest input so far never falls either, but its steps differ.
    """
    changes = [later - earlier for earlier, later in itertools.pairwise(levels)]
    if min(changes) < 0 or not keeps_growing(levels):
        return None
    if max(Counter(filter(None, changes)).values()) < _FEWEST_STAIRS:
        return None
    return Trend(0, statistics.fmean(changes))


def longest_climb(levels: Sequence[int]) -> range:
    """The most readings in a row that are each above the one before."""
    breaks = [at for at in range(1, len(levels)) if levels[at] <= levels[at - 1]]
    return max(itertools.starmap(range, itertools.pairwise([0, *breaks, len(levels)])), key=len)


def lows_of(levels: Sequence[int]) -> list[int]:
    """The readings at which a fall ends."""
    falls = {at for at in range(1, len(levels)) if levels[at] < levels[at - 1]}
    return sorted(at for at in falls if at + 1 not in falls)


def _rate(levels: Sequence[int]) -> float:
    """The rise per reading, at the lag whose rises agree best: under a sawtooth, its period."""

    def spread_and_rate(lag: int) -> tuple[float, float]:
        rises = [later - earlier for earlier, later in zip(levels, levels[lag:], strict=False)]
        usual = statistics.median(rises)
        return statistics.fmean(abs(rise - usual) for rise in rises) / lag, usual / lag

    return max(min(map(spread_and_rate, _lags(up_to=len(levels) // 3)))[1], 0)


def _lags(up_to: int) -> Iterator[int]:
    """To try every long one too would take minutes for a loop of many thousand steps."""
    lag = 1
    while lag <= up_to:
        yield lag
        lag += 1 if lag < _LONGEST_PERIOD else lag // 8


def _rise_at_lag(levels: Sequence[int], lag: int) -> float:
    """The usual rise over `lag` readings, if nearly all rise and chance cannot explain it."""
    rising = [_most_in_rising_order(levels[start::lag]) for start in range(lag)]
    outliers = len(levels) - sum(rising)  # such as the smaller batch that ends an epoch
    odds = math.prod(map(math.factorial, rising)) // math.comb(len(levels), outliers)
    if outliers > len(levels) // _READINGS_PER_OUTLIER or odds < _ODDS_AGAINST_CHANCE:
        return 0
    rises = [later - earlier for earlier, later in zip(levels, levels[lag:], strict=False)]
    usual, mean = statistics.median(rises), statistics.fmean(rises)
    # At a lag just past its period a sawtooth mostly rises too, but a few falls undo it all.
    is_undone = mean < usual / 2
    # A buffer that fits the longest input so far grows by less and less.
    is_dying_away = statistics.median(rises[-len(rises) // 3 :]) < mean / 2
    return 0 if lag > 1 and (is_undone or is_dying_away) else max(usual, 0)


def _is_new(levels: Sequence[int], first: int, lag: int) -> bool:
    """Whether the levels from `first` on are more than another tooth like those before."""
    for start in range(first, first + lag):
        before, since = levels[start % lag : first : lag], levels[start::lag]
        if before and statistics.median_low(since) <= max(before) and max(since) >= min(before):
            return False
    return True


def _most_in_rising_order(levels: Sequence[int]) -> int:
    """The length of the longest increasing subsequence."""
    lowest_ends: list[int] = []
    for level in levels:
        at = bisect.bisect_left(lowest_ends, level)
        lowest_ends[at : at + 1] = [level]
    return len(lowest_ends)


def _highs(levels: Sequence[int]) -> list[int]:
    """The calls after which the level was higher than ever before."""
    ceilings = list(itertools.accumulate(levels, max))
    return [call for call in range(1, len(levels)) if ceilings[call] > ceilings[call - 1]]
