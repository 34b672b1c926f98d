"""The one walk of the allocator's history. Figures and traces are both made from its digest."""

from __future__ import annotations

import bisect
import math
from collections.abc import Container, Iterable, Mapping

from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.ledger.digest import Digest, Lifetime, Move, MoveKind, Passing, add_burst
from pytest_gpumem.measure.ledger.events import MOVES_LEVEL, Counts, Event, Marks
from pytest_gpumem.measure.ledger.span import NEVER, Span, Step

_MOST_EXTRA_BLOCKS = 100_000
_LARGEST_SEED = 1024  # a graph frees its random generator's state together with its workspace


class Ledger:
    """One device's events since the last boundary. A long history can be added in pieces."""

    def __init__(
        self,
        start: Counts,
        workspace_sizes: Mapping[int, int] = {},
        kept_workspaces: Container[int] = (),
        *,
        traced: bool = False,
    ) -> None:
        """Where torch takes a workspace for each operation, `workspace_sizes` gives the true size
        for each marked one. `kept_workspaces` has the addresses of those that are already there."""
        self.start = self.position = start
        self.largest_workspace = 0
        self._workspace_sizes, self._kept, self._traced = workspace_sizes, kept_workspaces, traced
        self._usual_workspace = max(workspace_sizes.values(), default=0)
        self._digest = Digest()
        self._live: dict[int, tuple[int, Event]] = {}  # by address: each allocation and its number
        self._garbage = 0  # in passing blocks
        self._freed_workspaces: dict[int, int] = {}

    def add(self, events: list[Event], marks: Marks) -> None:
        if self._traced:
            ran_out = [event for event in events if event["action"] == "oom"]
            self._digest.out_of_memory = ran_out[-1] if ran_out else self._digest.out_of_memory
        events = [event for event in events if event["action"] in MOVES_LEVEL]
        first, is_later_piece = self.position.events + 1, bool(self._digest.moves)
        lasting, flagged = self._classify(events, marks)
        end = self.position.events
        moments: dict[int, list[MoveKind]] = {}
        for count in (count for count in marks.full_collections if count <= end):
            moments[count + 1] = ["full collection"]
        marks.full_collections = [count for count in marks.full_collections if count > end]
        if marks.backward is not None and marks.backward <= end:
            moments.setdefault(marks.backward + 1, []).append("backward")
            marks.backward = None
        self._sum_up(events, first, lasting, flagged, moments)
        if is_later_piece:
            self._join_pieces()
        if self._traced:
            self._forget_needless_blocks()

    def unfreed(self) -> dict[int, Event]:
        """By address, the allocations that are still alive."""
        return {address: event for address, (_, event) in self._live.items()}

    def freed_workspaces(self) -> dict[int, int]:
        """By address, the size of those that were already there, and are gone now."""
        return self._freed_workspaces

    def close(self) -> tuple[Step, Digest]:
        """Flag any `unfreed` block that is a workspace first."""
        step = self._add_up_moves()
        for move in () if self._traced else self._digest.moves:
            if move.block:
                move.block.event = {}
        return step, self._digest

    def _classify(self, events: list[Event], marks: Marks) -> tuple[set[int], set[int]]:
        """Pair each free with its allocation, and flag what is no ordinary tensor. Return the
        numbers of the events of lasting blocks, and of those that were flagged."""
        (allocations, frees), live, marked = self.position, self._live, self._workspace_sizes
        first, lasting, flagged = allocations + frees + 1, set(), set()
        sizes_passed = self._digest.sizes_passed
        of_compiler = _numbers(marks.compiling, allocations, len(events))
        of_collector = _numbers([*marks.collections, marks.boundary_collection], frees, len(events))
        of_cublas = _numbers(marks.workspace_frees, frees, len(events))
        for number, event in enumerate(events, first):
            if (size := event["size"]) in marked:
                event["workspace"], event["size"] = size, marked[size]
                flagged.add(number)
            if event["action"] == "alloc":
                live[event["addr"]] = number, event
                if allocations in of_compiler:
                    event["by_compiler"] = True
                allocations += 1
                continue
            born, allocation = live.pop(event["addr"], (0, event))
            flag = None
            is_cleared = frees in of_cublas and size > _LARGEST_SEED
            if is_cleared or (not born and event["addr"] in self._kept):
                flag = "workspace"
                if not born:
                    self._freed_workspaces[event["addr"]] = size
            elif "by_compiler" in allocation and "workspace" not in event:
                flag = "scratch"
            elif frees in of_collector:
                flag = "garbage"
                event["swept"] = frees in marks.boundary_collection
            if flag:
                event[flag] = allocation[flag] = size
                flagged |= {born, number}
            # A workspace that torch keeps lasts for as long as we let it, so it is no passing one.
            if born < first or flag == "workspace":
                lasting |= {born, number}
            elif self._traced and flag != "scratch":
                self._digest.passing.append((born, number, allocation))
            if born:
                sizes_passed.add(size)
            frees += 1
        self.position = Counts(allocations, frees)
        return lasting.union(born for born, _ in live.values()), flagged

    def _sum_up(
        self,
        events: list[Event],
        first: int,
        lasting: set[int],
        flagged: set[int],
        moments: Mapping[int, list[MoveKind]],
    ) -> None:
        """Turn events into moves. `moments` has what came just before some events, by number."""
        moves, garbage = self._digest.moves, self._garbage
        tensors = workspaces = scratch = 0
        high = low = with_workspaces = with_scratch = 0
        high_at = with_workspaces_at = first - 1
        repeatable = floor = garbage  # `floor` is the level at which the present burst ends
        beside, burst, bursts = NEVER, 0, list[int]()

        def move(kind: MoveKind, block: Block | None, number: int) -> None:
            nonlocal high, low, with_workspaces, with_scratch, high_at, with_workspaces_at
            nonlocal repeatable, floor, beside, burst, bursts
            if burst:
                add_burst(bursts, burst)
            floor = tensors + garbage
            highs = high, low, with_workspaces, with_scratch, repeatable, floor, beside
            moves.append(Move(kind, block, Passing(*highs, bursts, high_at, with_workspaces_at)))
            high = low = tensors
            with_workspaces, with_scratch = tensors + workspaces, tensors + workspaces + scratch
            high_at = with_workspaces_at = number
            repeatable, beside, burst, bursts = floor, NEVER, 0, []

        for number, event in enumerate(events, first):
            for kind in moments.get(number, ()):
                garbage *= kind != "full collection"
                move(kind, None, number - 1)
            size, is_allocation = event["size"], event["action"] == "alloc"
            if number in lasting:
                move(_kind_of(event), Block.of(event, number), number)
                continue
            change = size if is_allocation else -size
            if number not in flagged or "garbage" in event:
                tensors += change
                garbage += size if event.get("swept") is False else 0
            elif "workspace" in event:
                workspaces += change
                self.largest_workspace = max(self.largest_workspace, size)
            else:
                scratch += change
            if not is_allocation:
                low = min(low, tensors)
                if burst and tensors + garbage <= floor:
                    add_burst(bursts, burst)
                    burst = 0
                floor = min(floor, tensors + garbage)
                continue
            if tensors > high:
                high, high_at = tensors, number
            if tensors + workspaces > with_workspaces:
                with_workspaces, with_workspaces_at = tensors + workspaces, number
            if tensors + garbage > max(burst, floor):
                burst = tensors + garbage
                repeatable = max(repeatable, burst)
            if workspaces:
                beside = max(beside, tensors + garbage - self._shortfall(workspaces))
            with_scratch = max(with_scratch, tensors + workspaces + scratch)
        for kind in moments.get(self.position.events + 1, ()):
            garbage *= kind != "full collection"
            move(kind, None, self.position.events)
        move("end", None, self.position.events)
        self._garbage = garbage

    def _shortfall(self, workspaces: int) -> int:
        """Tensors beside cuBLASLt's small workspace must not hide others beside cuBLAS's."""
        return max(self._usual_workspace - workspaces, 0)

    def _join_pieces(self) -> None:
        """A block that outlived one piece and was freed in the next is a passing one after all.
        Without this, the digest of a long test would grow with its length."""
        moves, allocated, pairs = self._digest.moves, dict[int, int](), {}
        for index, move in enumerate(moves):
            if not (block := move.block):
                continue
            start = allocated.pop(block.address, None)
            if move.kind == "allocated":
                allocated[block.address] = index
            elif start is not None and move.kind == "freed" and not _is_nobodys(block):
                pairs[start], pairs[index] = block.size, -block.size
                if self._traced and (born := moves[start].block):
                    self._digest.passing.append((born.born, block.freed, born.event))
        held, before, joined = 0, None, []
        for index, move in enumerate(moves):
            move.passing = move.passing.raised(held)
            move.passing = before.then(move.passing) if before else move.passing
            if index in pairs or (move.kind == "end" and move is not moves[-1]):
                held, before = held + pairs.get(index, 0), move.passing
            else:
                before = None
                joined.append(move)
        self._digest.moves = joined

    def _forget_needless_blocks(self) -> None:
        """Any section's peak lies at a high of the passing blocks, so a trace needs no others,
        except to say what was garbage and what made the allocator reserve more."""
        passing = [move.passing for move in self._digest.moves]
        highs = sorted({at for p in passing for at in (p.high_at, p.high_with_workspaces_at)})
        needed: list[Lifetime] = []
        extra: list[Lifetime] = []
        for each in self._digest.passing:
            born, freed, event = each
            if bisect.bisect_left(highs, born) < bisect.bisect_left(highs, freed):
                needed.append(each)
            elif "garbage" in event or "reserved" in event:
                extra.append(each)
        self._digest.passing = needed + extra[:_MOST_EXTRA_BLOCKS]

    def _add_up_moves(self) -> Step:
        """The repeatable level leaves out what can differ between two runs of one test.

        When an automatic collection comes is chance, so garbage counts until the next full one. How
        many threads multiply matrices is chance too, and each may keep a workspace. So only those
        of the second and later streams count.
        """
        digest, kept, of_later_streams = self._digest, dict[int, Block](), dict[int, int]()
        level = garbage = workspaces = scratch = 0
        rise = tensors = repeatable = with_scratch = low = 0
        beside = NEVER
        for move in digest.moves:
            passing, block = move.passing, move.block
            base = level + garbage + sum(of_later_streams.values())
            if (highest := level + workspaces + passing.high_with_workspaces) > rise:
                rise, digest.peak_at = highest, passing.high_with_workspaces_at
            tensors, low = max(tensors, level + passing.high), min(low, level + passing.low)
            with_scratch = max(
                with_scratch, level + workspaces + scratch + passing.high_with_scratch
            )
            repeatable = max(repeatable, base + passing.repeatable_high)
            beside = max(beside, base + passing.beside_workspace)
            if workspaces:
                beside = max(beside, base + passing.repeatable_high - self._shortfall(workspaces))
            if not block:
                garbage *= move.kind != "full collection"
            elif not _is_nobodys(block):
                level += block.size if move.kind == "allocated" else -block.size
                garbage += block.size * (move.kind == "collected")
            elif "scratch" in block.event:
                scratch += block.size if move.kind == "allocated" else -block.size
            elif move.kind == "allocated":
                workspaces += block.size
                if self._is_on_a_later_stream(block):
                    of_later_streams[block.address] = block.size
                self.largest_workspace = max(self.largest_workspace, block.size)
                kept[block.address] = block
            elif workspace := kept.pop(block.address, None):
                workspaces -= block.size
                of_later_streams.pop(block.address, None)
                digest.passing += [(workspace.born, block.freed, workspace.event)] * self._traced
            if block and _is_nobodys(block):
                move.kind, move.block = "other", None
        digest.passing += [(b.born, math.inf, b.event) for b in kept.values() if self._traced]
        digest.compilers_scratch = with_scratch - rise
        return Step(
            requested=Span(rise, level, min(low, level)),
            tensors=Span(tensors, level, low),
            repeatable=Span(repeatable, level, low),
            beside_workspace=Span(beside, level, low),
            collected=Span.of(garbage + self._garbage),
        )

    def _is_on_a_later_stream(self, workspace: Block) -> bool:
        """Also notes the workspace under its stream, where torch keeps one for each."""
        if self._workspace_sizes:
            return False
        by_stream, stream = self._digest.workspaces, str(workspace.event["stream"])
        is_later = bool(by_stream) and stream not in by_stream
        by_stream[stream] = max(workspace.size, by_stream.get(stream, 0))
        return is_later


def _kind_of(event: Event) -> MoveKind:
    if event["action"] == "alloc":
        return "allocated"
    return "freed" if "swept" not in event else "swept" if event["swept"] else "collected"


def _is_nobodys(block: Block) -> bool:
    return "workspace" in block.event or "scratch" in block.event


def _numbers(ranges: Iterable[range], first: int, most: int) -> set[int]:
    """Those of `ranges` that can be among the `most` from `first` on."""
    clipped = (range(max(r.start, first), min(r.stop, first + most)) for r in ranges)
    return {number for each in clipped for number in each}
