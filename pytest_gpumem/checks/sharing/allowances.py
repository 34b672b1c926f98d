"""Makes a section's figures comparable with its baseline, where the two built different state."""

from __future__ import annotations

from collections import Counter

from pytest_gpumem.baselines.entries import Record, left_by
from pytest_gpumem.checks.sharing.change import StateChange
from pytest_gpumem.data.figures import FIGURES
from pytest_gpumem.measure.ledger.own_blocks import OwnBlocks
from pytest_gpumem.measure.measurement import Measurement


def rise_from_borrowing(
    figure: str, measurement: Measurement, device: int, change: StateChange, limit: int
) -> int:
    """By how much building borrowed state raised `figure`. `limit` is the limit on own_peak."""
    if figure in ("pinned", "pinned_residual"):
        return change.pinned_borrowed
    size = sum(block.size for block in change.borrowed if block.device == device)
    if not size or figure not in ("peak", "own_peak", "residual"):
        return 0
    figures, owns = measurement.devices[device], measurement.own_blocks[device]
    if figure == "residual":
        return size
    if len(owns) > 1 or figures.own_peak is None:  # the order of its allocations is not known
        return size + max((builder.levels["before"] for builder in change.builders), default=0)
    rise = figures.repeatable["own_peak"] - _own_peak_without(owns[0], change, limit)
    if figure == "own_peak":
        return rise
    # If it freed older memory, its peak and its own peak may have come at different moments.
    passing = max((max(b.levels["before"], b.levels["after"]) for b in change.builders), default=0)
    most = size + passing * (rise > size)
    return max(rise, min(rise + sum(block.size for block in owns[0].older_freed), most))


def for_another_order(
    figure: str, measurement: Measurement, record: Record, change: StateChange
) -> int:
    """How much higher a figure with a wide tolerance may be, since other work ran before it than
    before its baseline. In the recorded order that is nothing."""
    building = sum(block.size for block in change.borrowed)
    building += max(
        (max(b.levels["before"], b.levels["after"]) for b in change.builders), default=0
    )
    if figure == "collected":  # a loader may leave cycles, and so may the state that it replaces
        return building + change.freed_more
    kind = FIGURES[figure].also_gated_as or figure
    then, now = int(record.get("found", {}).get(kind, 0)), measurement.found.get(kind, 0)
    if kind == "reserved":  # other gaps may serve none of the requests that the recorded ones did
        return 2 * building + then * (then != now) + change.less_to_free
    return max(then - now, 0)


def own_peak_when_inheriting(record: Record, change: StateChange) -> int | None:
    """The limit for a section that finds in place some of the state that its baseline built."""
    state = record.get("state", {})
    since = {
        name: found["highest_since"]
        for name, found in state.get("left", {}).items()
        if "highest_since" in found
    }
    if not ("building" in state and any(change.inherited_by_holder.get(name) for name in since)):
        return None
    to_build: Counter[str] = Counter()
    for (name, size), count in left_by(record).items():
        to_build[name] += size * count
    to_build -= Counter(change.inherited_by_holder)
    # At the highest level since one holder began, it and all that began earlier were there.
    levels = (
        top + sum(to_build[name] for name in since if since[name] >= top) for top in since.values()
    )
    limit = int(max(state["building"]["before"], *levels))
    return limit if to_build else min(limit, state.get("inheriting", limit))


def own_peak_with_gradients(
    measurement: Measurement, device: int, record: Record, change: StateChange
) -> int:
    """The least that own_peak would have been, had the gradients not been in place already.

    A backward pass allocates gradients even to add them to older ones, so the baseline cannot be
    lowered by their size. But once the last pass has ended, they would all have been held.
    """
    left, owns = record.get("state", {}).get("left", {}), measurement.own_blocks.get(device, [])
    found = [name for name in change.inherited_by_holder if left[name].get("kind") == "gradients"]
    is_one_card = len(measurement.own_blocks) == len(owns) == 1
    if not (found and is_one_card) or (highest := owns[0].highest_since_backward) is None:
        return 0
    # autograd's thread may drop the last one that it made only after the pass has returned.
    largest = max(int(size) for name in found for size in left[name]["sizes"])
    return highest + sum(change.inherited_by_holder[name] for name in found) - largest


def _own_peak_without(own: OwnBlocks, change: StateChange, limit: int) -> int:
    """Building takes temporaries too, which only the builders' baselines can vouch for."""
    before, bases, _, bursts = own.building(change.borrowed.__contains__)
    spared, charged = 0, {height: height for height in bursts}
    for holder, base, builder in change.builders:
        held = bases.get(holder, base) - base  # what this test held meanwhile, and not that one
        if before - held <= builder["before"]:
            spared = max(spared, builder["before"])
        # Once the state is built, only the same height to the byte shows a loader's own warm-up.
        # One within this test's own baseline may as well be its own work.
        for height in (builder["before"], builder["after"], *builder["bursts"]):
            if height > limit and height + held in charged:
                charged[height + held] = held
            if height > limit and height + held == before:  # it went on to build more
                spared = max(spared, height)
    return max(before - spared, 0, *charged.values())
