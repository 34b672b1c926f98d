"""From one device's counters and ledger to its part of a cut.

The counters always give the level at each end. The ledger says what lay between, if it is whole.
Where events are missing, the counters' peak stands in, and figures that need more are unknown.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from pytest_gpumem.data.figures import Level
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.measure.cuda import workspaces
from pytest_gpumem.measure.cuda.allocator import Reading
from pytest_gpumem.measure.cuda.non_torch import Unmapped
from pytest_gpumem.measure.ledger.cut import Cut, DeviceCut
from pytest_gpumem.measure.ledger.ledger import Ledger
from pytest_gpumem.measure.ledger.span import Span, Step

_RACED = "another thread was allocating at a boundary"
# Shown after the name of a child process.
_AMBIGUOUS = "it was still at work, and kept a block that is either a tensor or a cuBLAS workspace"
_UNMAPPED_UNSEEN = (
    "torch counted more than the card holds, so some was unmapped; give sleeping and waking a "
    "phase each"
)
_NOTABLY_REMAPPED = 64 * MiB
_ALIKE_AT_THE_END: tuple[Level, ...] = ("requested", "tensors", "repeatable", "beside_workspace")


@dataclass
class Interval:
    """What is known of one device between two boundaries."""

    device: int
    before: Reading
    after: Reading
    ledger: Ledger | None = None
    gap: str | None = None
    """Why events are missing from the ledger, if any are."""
    workspaces_freed: int = 0
    garbage_freed: int = 0
    lent_freed: int = 0
    """These three are the bytes that the plugin itself freed, at the end of the interval."""
    had_collections: bool = False
    """The garbage collector has freed some of its memory of its own accord."""

    def __post_init__(self) -> None:
        ends = (self.before.counts, self.after.counts)
        walked = (self.ledger.start, self.ledger.position) if self.ledger else ends[:1] * 2
        if self.before.events == self.after.events:
            self.ledger = self.gap = None
        elif walked != ends:
            self.gap = self.gap or _RACED


def find_kept_workspaces(
    interval: Interval, tensors: Callable[[], Container[int]] | None, cut: Cut
) -> None:
    """For a boundary that could not free the workspaces. `tensors` gives the addresses that tensors
    have. It is None in a child, where listing them could break another thread's work."""
    of_cublas, ledger = workspaces.instance(), interval.ledger
    if of_cublas.sizes.is_per_operation:
        return  # their marked size has told the ledger already
    is_guess = tensors is None and not of_cublas.held_by_graph
    sizes = of_cublas.find_kept(interval.device, ledger.unfreed(), tensors) if ledger else []
    if is_guess and interval.gap and not ledger:
        cut.unknown["peak_without_workspaces"] = interval.gap
    if is_guess and sizes:
        cut.workspace_notes.append(Note("workspaces_by_size", size=sum(sizes)))
        if any(size % MiB == 0 for size in sizes):  # as a leaked tensor's may well be
            cut.unknown["residual"] = _AMBIGUOUS


def device_cut(interval: Interval, kept: dict[int, int], cut: Cut) -> DeviceCut:
    """`kept` has the size of the workspace at each address, and is brought up to date."""
    before, after, ledger = interval.before, interval.after, interval.ledger
    part = DeviceCut(Step())
    if before == after:
        return part
    taken, returned = _update_kept(interval, kept)
    change = after.requested - before.requested - taken + returned
    if ledger:
        part.step, part.digest = ledger.close()
        workspaces.instance().sizes.has_been_used |= ledger.largest_workspace > 0
    if interval.gap or not part.digest:
        part.step = _from_counters(interval, part.step["tensors"].rise, taken, cut)
    elif size := part.digest.compilers_scratch:
        cut.notes.append(Note("compilers_scratch", size=size))
    step = part.step
    for level in _ALIKE_AT_THE_END:
        rise, _, low = step[level]
        step[level] = Span(rise, change, min(low, change))
    by_plugin = interval.garbage_freed + interval.lent_freed
    step["collected"] = Span.of(step["collected"].change + by_plugin)
    if by_plugin:
        step["swept"], step["lent"] = Span.of(interval.garbage_freed), Span.of(interval.lent_freed)
    step["reserved"] = Span.of(
        after.reserved - before.reserved, max(after.reserved_peak - before.reserved, 0)
    )
    if (failed := after.failed_allocations - before.failed_allocations) > 0:
        step["failed_allocations"] = Span.of(failed)
    return part


def add_totals(
    part: DeviceCut,
    interval: Interval,
    ends: Sequence[tuple[int | None, Unmapped]],
    card_memory: int | None,
    cut: Cut,
) -> None:
    """Say how full the card was. `ends` has, for the interval's start and its end, the memory
    outside torch and how much of torch's own was unmapped. Nothing tells when those changed."""
    requested = interval.before.requested + part.step["requested"].rise
    reserved, room = interval.after.reserved_peak, card_memory or math.inf
    least, most = sorted(unmapped for _, unmapped in ends)
    levels = [level for level, _ in ends if level is not None] if ends[1][0] is not None else []
    # The worst is assumed, unless that is more than the card holds.
    is_too_full = most > least and reserved + max(levels, default=0) > room
    unmapped = most.requested if requested - least.requested > room else least.requested
    outside = (min if is_too_full else max)(levels, default=None)
    part.step.set_totals(max(requested - unmapped, 0), reserved, outside)
    part.step["total_reserved"] = Span(max(reserved - (most if is_too_full else least).reserved, 0))
    if requested - unmapped > room:
        cut.unknown["total"] = _UNMAPPED_UNSEEN
    elif min(most.requested - least.requested, part.step["requested"].rise) >= _NOTABLY_REMAPPED:
        part.notes.append(Note("remapped"))


def _update_kept(interval: Interval, kept: dict[int, int]) -> tuple[int, int]:
    """A workspace that outlasts a boundary is in the counters, and must be in no residual. Return
    the bytes of those that began to last in this interval, and of older ones that ended."""
    ledger, is_per_operation = interval.ledger, workspaces.instance().sizes.is_per_operation
    ended = dict(ledger.freed_workspaces()) if ledger else {}
    # With a gap, a workspace of this interval can look older, since its allocation is missing.
    if interval.gap:
        ended = {address: size for address, size in ended.items() if address in kept}
    if interval.workspaces_freed or (interval.gap and is_per_operation):
        ended |= kept
    for address in ended:
        kept.pop(address, None)
    unfreed = ledger.unfreed().items() if ledger else ()
    taken = {address: event["workspace"] for address, event in unfreed if "workspace" in event}
    kept.update(taken)
    return sum(taken.values()), sum(ended.values())


def _from_counters(interval: Interval, tensors_seen: int, newly_kept: int, cut: Cut) -> Step:
    """`tensors_seen` is the rise without workspaces, in the part of the history that there is."""
    rise, sizes = interval.after.rise_since(interval.before), workspaces.instance().sizes
    if not interval.gap:
        return Step.of_counters(Span(rise))
    cut.gap = cut.unknown["own_peak"] = interval.gap
    if interval.had_collections:
        cut.unknown["collected"] = interval.gap
    in_peak = interval.workspaces_freed + newly_kept
    if sizes.is_per_operation:
        marked, size = sizes.likeliest_in(rise)
        rise += size - marked
        in_peak = interval.ledger.largest_workspace if interval.ledger else size
    step = Step.of_counters(Span(rise))
    if in_peak:
        cut.workspace_notes.append(Note("workspaces_assumed", reason=interval.gap))
        step["tensors"] = step["repeatable"] = Span(max(rise - in_peak, min(tensors_seen, rise)))
    return step
