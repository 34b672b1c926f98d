"""What a baseline keeps of the state that a section built and freed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from pytest_gpumem.data.results import StateData
from pytest_gpumem.measure.ledger.blocks import Block, Key
from pytest_gpumem.measure.measurement import Measurement


def shared_blocks(measurement: Measurement) -> list[Block]:
    """Those that outlived its test, where another test could find them."""
    return [b for b in measurement.blocks_left() if b.holder is not None and not b.private]


def total_at_end(measurement: Measurement, held_before: Mapping[Key, int], holder: str) -> int:
    """The bytes that `holder` had as the section ended, whoever put them there."""
    total = sum(size * count for (name, size), count in held_before.items() if name == holder)
    total -= sum(b.size for b in measurement.older_blocks_freed() if b.holder == holder)
    return total + sum(b.size for b in shared_blocks(measurement) if b.holder == holder)


def state_data(measurement: Measurement, held_before: Mapping[Key, int]) -> StateData | None:
    state: StateData = {"pinned": dict(measurement.pinned_left)} if measurement.pinned_left else {}
    if measurement.released:
        state["released"] = dict(measurement.released)
    left = shared_blocks(measurement)
    for block in left:
        holder = state.setdefault("left", {}).setdefault(block.name, {"sizes": {}})
        holder["sizes"][str(block.size)] = holder["sizes"].get(str(block.size), 0) + 1
        if block.kind:
            holder["kind"] = block.kind
        if block.kind == "list" and "total" not in holder:
            holder["total"] = total_at_end(measurement, held_before, block.key[0])
        if block.aliases:
            holder["aliases"] = sorted({*holder.get("aliases", ()), *block.aliases})
    for (name, key), count in Counter(
        (b.name, b.key) for b in measurement.older_blocks_freed()
    ).items():
        among = max(held_before.get(key, 0), count)
        state.setdefault("freed", {}).setdefault(name, {})[str(key[1])] = [count, among]

    lasting = {block for block in left if block.kind != "gradients"}
    owns = [own for owns in measurement.own_blocks.values() for own in owns]
    if lasting and len(owns) == 1 and measurement.own_peak is not None:
        before, bases, after, bursts = owns[0].building(lasting.__contains__)
        state["building"] = {"before": before, "after": after, "bursts": bursts}
        names = {block.key[0]: block.name for block in lasting}
        for held_by, level in owns[0].highest_from_first(lasting.__contains__).items():
            state["left"][names[held_by]] |= {"highest_since": level, "base": bases[held_by]}
    elif lasting:
        highest = measurement.rise_while_building or measurement.peak or 0
        passing = max(highest - sum(block.size for block in left), 0)
        state["building"] = {"before": passing, "after": 0, "bursts": []}
    return state or None
