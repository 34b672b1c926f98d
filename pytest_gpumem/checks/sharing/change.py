"""How the state that a section built and found differs from that in its baseline.

Blocks are taken for the same state only if they have the same holder and the same sizes. Allowing
by amount would pass a new leak wherever a run happens to build less, as every xdist worker does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_gpumem.baselines.entries import Record, left_by
from pytest_gpumem.checks.failure import NOTHING, Failure, Findings, failed
from pytest_gpumem.checks.section import Section
from pytest_gpumem.checks.sharing.known import Builder, SharedState, freed_by
from pytest_gpumem.checks.sharing.recording import shared_blocks, total_at_end
from pytest_gpumem.data.figures import allowed_change
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.measure.ledger.blocks import Block, Key
from pytest_gpumem.measure.measurement import Measurement


@dataclass(frozen=True)
class StateChange:
    borrowed: frozenset[Block] = frozenset()
    """What it built here, and another's baseline has."""
    builders: Sequence[Builder] = ()
    """Those of the baselines that it borrowed from."""
    unexplained: Sequence[Block] = ()
    """What it left, and no baseline has."""
    built_twice: Sequence[Block] = ()
    """What its baseline has, but an earlier test has already borrowed."""
    inherited: int = 0
    """The bytes that its baseline built, and that were already there."""
    inherited_by_holder: Mapping[str, int] = field(default_factory=dict)
    not_left: int = 0
    """The bytes that its baseline left, and that are nowhere now."""
    less_to_free: int = 0
    """The bytes that its baseline freed, and that were not there."""
    built_and_freed: int = 0
    """The part of those that it seems to have built first, going by the sizes of its own blocks."""
    freed_more: int = 0
    """The bytes of older state that it freed, beyond those that its baseline did."""
    pinned_borrowed: int = 0
    pinned_inherited: int = 0
    """As `borrowed` and `inherited`, in bytes of pinned memory."""

    @property
    def lowers_figures(self) -> bool:
        of_pinned = self.pinned_borrowed or self.pinned_inherited
        on_card = self.inherited or self.freed_more or self.borrowed or self.less_to_free
        return bool(on_card or of_pinned)


UNCHANGED = StateChange()


def state_change(
    measurement: Measurement,
    record: Record,
    shared: SharedState,
    test: tuple[Measurement, StateChange] | None = None,
) -> StateChange:
    """For a phase, `test` has its test's measurement and change."""
    whole = test[0] if test else measurement
    left, recorded, held_before = shared_blocks(measurement), left_by(record), whole.held_before
    freed = sum(block.size for block in measurement.older_blocks_freed())
    if not (left or freed or "state" in record or whole.pinned_left or whole.pinned_before):
        return UNCHANGED

    own: list[Block] = []
    extra: list[Block] = []
    for block in sorted(left, key=lambda block: block.rank):
        (own if recorded[block.key] > 0 else extra).append(block)
        recorded[block.key] -= 1
    missing = +recorded
    inherited = {k: min(n, held_before.get(k, 0)) for k, n in missing.items() if shared.capacity[k]}
    in_slots = {holder: size for holder, size in sorted(held_before) if holder in shared.slots}
    inherited |= {key: 1 for key in missing if in_slots.get(key[0], 0) > key[1]}
    own_holders = record.get("state", {}).get("left", {})
    if test:
        borrowed = test[1].borrowed
        pinned = min(test[1].pinned_borrowed, max(measurement.pinned_residual or 0, 0))
        pinned_inherited = test[1].pinned_inherited
    else:
        # If several tests add to a list, one may only fill it just as full as its baseline did.
        overfilled = {
            name
            for name in shared.common_lists.intersection(block.holder for block in extra)
            if own_holders.get(name, {}).get("total") != total_at_end(whole, held_before, name)
        }
        borrowed = _borrowable([b for b in extra if b.holder not in overfilled], shared).union(
            block
            for block in extra
            if block.kind == "tensor"
            and block.holder not in own_holders
            and in_slots.get(block.key[0], 0) < block.size < shared.slots.get(block.key[0], 0)
        )
        then, now = Counter(record.get("state", {}).get("pinned", {})), Counter(whole.pinned_left)
        pinned = ((now - then) & (shared.pinned - Counter(whole.pinned_before))).total()
        pinned_inherited = ((then - now) & Counter(whole.pinned_before)).total()
    lent = borrowed.intersection(extra)
    inherited_by_holder: Counter[str] = Counter()
    for (holder, size), count in inherited.items():
        inherited_by_holder[holder] += size * count

    was_freed = list(freed_by(record))
    absent = {k: min(n, max(among - held_before.get(k, 0), 0)) for k, n, among in was_freed}
    freed_less = _bytes({key: count for key, count, _ in was_freed}) - freed
    less_to_free = max(min(_bytes(absent), freed_less), 0)
    owns = [own for each in measurement.own_blocks.values() for own in each]
    rebuilt = {k: n for k, n in absent.items() if any(k[1] in own.sizes_dropped for own in owns)}
    return StateChange(
        borrowed=lent,
        builders=[b for name in {x.key[0] for x in lent} for b in shared.builders.get(name, ())],
        unexplained=[block for block in extra if block not in lent],
        built_twice=[block for block in own if 0 < shared.capacity[block.key] <= block.rank],
        inherited=_bytes(inherited),
        inherited_by_holder=+inherited_by_holder,
        not_left=_bytes(missing) - _bytes(inherited),
        less_to_free=less_to_free,
        built_and_freed=min(_bytes(rebuilt), less_to_free),
        freed_more=max(-freed_less, 0),
        pinned_borrowed=pinned,
        pinned_inherited=pinned_inherited,
    )


def may_borrow(measurement: Measurement, record: Record, shared: SharedState) -> bool:
    """Before teardown only sizes are known, and not what will be left or who will hold it."""
    sizes = Counter(block.size for block in measurement.blocks_left())
    for key, count in left_by(record).items():  # it may have inherited those that were there
        sizes[key[1]] -= max(count - measurement.held_before.get(key, 0), 0)
    largest_slot = max(shared.slots.values(), default=0)
    if shared.pinned and (measurement.pinned_residual or 0) > 0:
        return True
    return any(size in shared.sizes or size < largest_slot for size in +sizes)


def check_left(
    section: Section,
    record: Record,
    change: StateChange,
    borrowers: Mapping[Key, str],
    who: object = None,
) -> Findings:
    """The level hides a leak when older memory is freed. The blocks that are left do not."""
    tolerance = section.keywords.get("tolerance")
    allowed = allowed_change("residual", _bytes(left_by(record)), tolerance)
    who = who or section.id
    twice = [block for block in change.built_twice if block.key in borrowers]
    if (excess := _size(change.unexplained) - change.not_left) > allowed:
        blocks = by_holder(change.unexplained)
        cause = Note("leaves_more", who=who, excess=excess, allowed=allowed, blocks=blocks)
    elif _size(twice) > allowed:
        cause = Note("left_twice", who=who, blocks=by_holder(twice), first=borrowers[twice[0].key])
    else:
        return NOTHING
    return failed(Failure("baseline", section.id, cause, "residual", subject="left"))


def check_released(section: Section, record: Record) -> Findings:
    """A teardown that has stopped freeing allocates nothing, so none of its figures rises."""
    then, measurement = Counter(record.get("state", {}).get("released", {})), section.measurement
    kept = (then - Counter(measurement.released)) & Counter(measurement.still_held)
    if kept.total() <= allowed_change("residual", then.total(), section.keywords.get("tolerance")):
        return NOTHING
    cause = Note("no_longer_releases", section=section.id, blocks=_largest_holders(kept))
    return failed(Failure("baseline", section.id, cause, "residual", subject="released"))


def by_holder(blocks: Iterable[Block]) -> str:
    sizes: Counter[str] = Counter()
    for block in blocks:
        unnamed = "a child process" if block.in_child else "an unknown holder"
        sizes[block.holder or unnamed] += block.size
    return _largest_holders(sizes)


def _largest_holders(sizes: Counter[str]) -> str:
    return ", ".join(f"{format_size(size)} held by {name}" for name, size in sizes.most_common(3))


def _borrowable(extra: list[Block], shared: SharedState) -> frozenset[Block]:
    """With no holder to go by, a size alone is weak evidence, so all of that size must match."""
    counts = Counter(block.key for block in extra)
    return frozenset(
        block
        for block in extra
        if block.rank < shared.capacity[block.key]
        and (block.holder or counts[block.key] >= shared.fewest[block.key])
    )


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.size for block in blocks)


def _bytes(counts: Mapping[Key, int]) -> int:
    return sum(size * count for (_, size), count in counts.items())
