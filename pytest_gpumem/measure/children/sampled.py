"""Children that do not report for themselves are watched through NVML."""

from __future__ import annotations

import functools
import os
from collections import defaultdict

from pytest_gpumem.data.figures import OF_HOST
from pytest_gpumem.data.notes import Note
from pytest_gpumem.measure.children import naming, procfs, tree
from pytest_gpumem.measure.children.child import Child
from pytest_gpumem.measure.clock import now
from pytest_gpumem.measure.cuda import nvml
from pytest_gpumem.measure.ledger.cut import Cut, DeviceCut, Escape
from pytest_gpumem.measure.ledger.processes import Contribution, Process
from pytest_gpumem.measure.ledger.span import Span, Step

UNSEEN = (
    "it used a GPU without reporting torch's counters, and NVML cannot see it, as is usual in a "
    "container and under MPS; run the container with --pid=host"
)
NOT_SIMULATED = Escape(
    "it imported torch outside the simulation, and so saw none of its GPUs; pass on this "
    "environment, add to PYTHONPATH instead of replacing it, and leave out -I, -E and -S. "
    "If it needs no GPU, give it an empty CUDA_VISIBLE_DEVICES"
)

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class SampledChild(Child):
    def __init__(self, process: Process, context_bytes: int | None, stranded: bool) -> None:
        """A `stranded` child is outside this run's simulation, and may quietly use the CPU."""
        super().__init__(process)
        self._context_bytes = context_bytes
        self._stranded = stranded
        self._levels: dict[str, int] | None = None  # None until NVML has shown it
        self._last_seen = process.started
        self._steps: defaultdict[str, Step] = defaultdict(Step)  # by the card's UUID

    def record(self, used: dict[str, int], nvml_failed: bool) -> None:
        """`used` has NVML's figure for each card on which it shows this process."""
        if self._stranded:
            self._last_seen, self._unknown["peak"] = now(), NOT_SIMULATED
        elif used:
            self._move_to({uuid: self._without_context(size) for uuid, size in used.items()})
        elif (self._levels is None or nvml_failed) and tree.has_context(self.process.pid):
            self._last_seen, self._unknown["peak"] = now(), UNSEEN
        elif self._levels:
            self._move_to({})

    def end(self) -> None:
        self.ended = self._last_seen

    def hand_over(self) -> None:
        """It has begun to report for itself, which covers what was sampled."""
        self._steps.clear()
        self._unknown.clear()
        self.end()

    def take_contribution(self, devices: dict[str, int]) -> Contribution:
        steps, self._steps = self._steps, defaultdict(Step)
        self._cuts.append((Cut(dict(enumerate(map(DeviceCut, steps.values())))), list(steps)))
        if any(any(step["requested"]) for step in steps.values()):
            self._notes += [Note("sampled")] + [Note("with_context")] * (not self._context_bytes)
            self._unknown |= dict.fromkeys(OF_HOST, "NVML does not count that")
        return super().take_contribution(devices)

    def _without_context(self, used: int) -> int:
        return max(used - (self._context_bytes or 0), 0)

    def _move_to(self, levels: dict[str, int]) -> None:
        if self._levels is None:
            self._unknown.clear()  # NVML shows a context only once it is fully open
        before, self._levels = self._levels or {}, levels
        if levels:
            self._last_seen = now()
        for uuid in {*before, *levels}:
            change = levels.get(uuid, 0) - before.get(uuid, 0)
            so_far, most = self._steps[uuid], max(levels.get(uuid, 0), before.get(uuid, 0))
            # NVML's figure counts as `peak`, so that max_peak covers it, and as `non_torch` too.
            step = Step.of_counters(Span.of(change))
            step["non_torch"] = Span.of(change)
            step["own"] = step["own_repeatable"] = Span.of(max(change, -so_far["own"].change))
            step.set_totals(most, most, self._context_bytes or 0)
            self._steps[uuid] = so_far.then(step)


class Sampler:
    def __init__(self, address: str, context_bytes: int | None) -> None:
        self._tree = tree.Tree(address)
        self._context_bytes = context_bytes
        self._watched: dict[int, SampledChild] = {}
        self._disowned: set[int] = set()
        self._simulating = tree.is_simulated(os.getpid())
        self._simulated: dict[int, list[str]] = {}  # each one's arguments, which an exec changes

    def sample(self, reporting: set[int]) -> list[SampledChild]:
        """Take a sample of each child that is not `reporting`, and return those that are new."""
        self._tree.refresh()
        living = self._tree.descendants
        if not (living or self._watched or self._disowned):
            return []
        self._disowned &= living.keys()
        self._simulated = {pid: argv for pid, argv in self._simulated.items() if pid in living}
        for pid in self._watched.keys() & reporting:
            self._watched.pop(pid).hand_over()
        for pid in self._watched.keys() - living.keys():
            self._watched.pop(pid).end()
        candidates = living.keys() - reporting - self._disowned
        if not candidates:
            return []

        use, failed = _read_nvml()
        found = (self._find(pid, pid in use) for pid in candidates - self._watched.keys())
        new = [child for child in found if child]
        self._watched |= {child.process.pid: child for child in new}
        for pid, child in self._watched.items():
            child.record(use.get(pid, {}), failed)
        return new

    def _find(self, pid: int, listed: bool) -> SampledChild | None:
        """The child to watch, if `pid` has a use for a GPU and counts towards this run."""
        # A process that is exiting has no arguments. NVML may show it after its last report.
        if not (argv := procfs.argv(pid)):
            return None
        uses_a_gpu = listed or tree.has_context(pid)
        if not (uses_a_gpu or self._is_stranded(pid, argv)):
            return None
        if self._tree.disowned(pid):
            self._disowned.add(pid)
            return None
        process = Process(
            pid, naming.describe(argv, procfs.environ(pid)), self._tree.descendants[pid]
        )
        return SampledChild(process, self._context_bytes, stranded=not uses_a_gpu)

    def _is_stranded(self, pid: int, argv: list[str]) -> bool:
        if not self._simulating or self._simulated.get(pid) == argv:
            return False
        if simulated := tree.is_simulated(pid):
            self._simulated[pid] = argv
        return simulated is False and procfs.environ(pid).get(_VISIBLE) not in ("", "-1")


def _read_nvml() -> tuple[dict[int, dict[str, int]], bool]:
    """Each process's bytes by card, and whether a card gave no answer."""
    use: dict[int, dict[str, int]] = {}
    failed = False
    # All the cards, and of those that are partitioned, the instances that this run was given.
    for card in {*_cards(None), *_cards(os.environ.get(_VISIBLE))}:
        listed = nvml.processes_on(card)
        failed |= listed is None
        for pid, used in (listed or {}).items():
            if used:
                use.setdefault(pid, {})[card.uuid] = used
    return use, failed


@functools.cache
def _cards(selection: str | None) -> list[nvml.Card]:
    return nvml.visible_cards(selection) or []
