"""The plain data that travels on test reports and is saved by `--gpumem-json`.

Sizes are bytes, and None is "not measured". Everything here survives execnet and JSON unchanged.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal, TypedDict, TypeVar

from pytest_gpumem.data.figures import FIGURES, IN_BASELINES
from pytest_gpumem.data.kinds import Parts
from pytest_gpumem.data.notes import Note, NoteData
from pytest_gpumem.data.schema import Rule

FORMAT: Final = 1
RULES: Final = 2
"""The edition of the rules for measuring. Under the first, `reserved` followed the tests' order,
and neither teardowns, caught allocation errors nor children's own collections were watched."""
OUT_OF_MEMORY: Final = "out of memory"
"""The `check` of a failure for running out."""

Verdict = Literal["passed", "failed", "no baseline", "not measured"]
Kind = Literal["test", "import", "unmarked"]
"""What a result is of: a measured test, or what an import or an unmarked test left on the card."""
HolderKind = Literal["gradients", "list", "tensor"]
Outcome = Literal["passed", "failed", "skipped", "xfailed"]


_BY_SIZE = Rule("keyed by sizes in bytes", lambda counts: all(map(str.isdecimal, counts)))
Count = Annotated[int, Rule("a whole number", lambda count: count >= 0)]
FreedCounts = Annotated[
    list[Count], Rule("how many were freed, and of how many", lambda pair: len(pair) == 2)
]
TimelineRow = Annotated[list[float], Rule("four numbers", lambda row: len(row) == 4)]
LevelPair = Annotated[list[int], Rule("two numbers", lambda row: len(row) == 2)]

if TYPE_CHECKING:  # the keys that code names; at run time there is one for each figure

    class FigureData(TypedDict):
        peak: int | None
        residual: int | None
        reserved: int | None
        non_torch: int | None
        pinned: int | None
        pinned_residual: int | None
        managed: int | None
        total: int | None

    class BaselineData(TypedDict):
        peak: int | None
        residual: int
        kinds: dict[str, int] | None
        modules: dict[str, int] | None

else:
    FigureData = TypedDict("FigureData", dict.fromkeys(FIGURES, int | None))
    # The worst device's recorded figures. A baseline may lack all but the residual.
    BaselineData = TypedDict(
        "BaselineData",
        dict.fromkeys(IN_BASELINES, int | None)
        | {"residual": int, "kinds": dict[str, int] | None, "modules": dict[str, int] | None},
    )


class ProcessData(TypedDict):
    """One process's figures. Listed only where a child process used a GPU."""

    pid: int
    command: str
    devices: dict[str, FigureData]
    notes: list[str]


class EstimateData(TypedDict):
    peak: int
    retained: int | None
    non_torch: int | None
    actual: int | None  # the peak it was compared with, cuBLAS workspaces left out


class Route(TypedDict):
    """The part of a site's memory that was of one kind and came through one library line."""

    size: int
    kind: str
    library: str | None  # as a site's
    code: str  # the library line's text


class Site(TypedDict):
    """A source line that holds memory."""

    size: int
    count: int
    device: int
    file: str  # the user's own frame, relative to the root directory
    line: int
    function: str
    code: str
    library: str | None  # the innermost frame, if it is not the user's: "file:line in function"
    backward: bool  # allocated by the backward pass that this line started
    routes: list[Route]  # largest first


class TraceData(TypedDict):
    """Largest sites first."""

    peak: list[Site]
    own_peak: list[Site]  # empty unless own_peak came at another moment than the peak
    residual: list[Site]
    collected: list[Site]  # what only the garbage collector freed
    reserved: list[Site]  # the allocations for which the allocator took more from the driver
    out_of_memory: Site | None
    complete: bool
    parts: dict[str, dict[str, Parts]]  # for "peak", "own_peak" and "residual", by device


class HolderData(TypedDict, total=False):
    sizes: Annotated[dict[str, Count], _BY_SIZE]  # how many blocks of each size
    kind: HolderKind
    aliases: list[str]  # whatever else held some of them
    total: int  # of a list: all the bytes in it as the section ended
    base: int  # the section's lowest own level at which one of them was allocated
    highest_since: int  # the section's own level from the first of them on, its state left out


class BuildingData(TypedDict):
    """A section's own level, apart from the state that it built."""

    before: int  # the highest until that was built
    after: int
    bursts: list[int]  # the highest levels to which it rose after that, and then fell back


class StateData(TypedDict, total=False):
    """The blocks that outlived a section's test, and the older ones that it freed. By holder."""

    left: dict[str, HolderData]
    freed: dict[str, Annotated[dict[str, FreedCounts], _BY_SIZE]]
    building: BuildingData
    inheriting: int  # its own peak when it found that state built, if that was once recorded
    pinned: dict[str, Count]  # the bytes of pinned memory that it left
    released: dict[str, Count]  # of a teardown: the bytes of its setup that it let go of


class CapacityData(TypedDict):
    number: float | None  # None if only the baseline has it
    baseline: float | None
    costs: dict[str, int]  # for a server: the bytes on its card, by what they went to


class SectionData(FigureData):
    """A test, a phase, a sweep point or a wider fixture."""

    name: str
    devices: dict[str, FigureData]
    processes: list[ProcessData]
    notes: list[str]
    coded_notes: list[NoteData]  # one for each of the notes
    start: float  # seconds since the test began
    end: float
    in_baselines: bool
    also_gate: list[str]
    tolerance: dict[str, Any] | None  # "size" and "percent", unless each figure has its default
    steady: dict[str, list[int]]  # what baselines compare in place of a figure; busiest card first
    state: StateData | None
    found: dict[str, int]  # what earlier work had left for it to reuse, by figure
    failed_allocations: int | None  # those that ran out of memory, outside a sweep or search
    escaped: list[str]  # the figures that the test's own code kept from being measured
    capacities: dict[str, CapacityData]  # by name; a phase's belong to its test
    gave_back: int | None  # by how much a phase emptied the cards, if that is notable
    stayed: int | None  # what was still on them then, counted from zero
    baseline: BaselineData | None
    estimate: EstimateData | None
    trace: TraceData | None
    kinds: dict[str, int] | None  # of a traced peak, on the busiest card; both sum to it
    modules: dict[str, int] | None


_Section = TypeVar("_Section", bound=SectionData)


class SweepPoint(TypedDict):
    point: dict[str, str | int | float | bool | None]
    phase: str  # the name of its entry under "phases"
    peak: int | None
    estimate: int | None
    out_of_memory: bool


class SweepData(TypedDict):
    name: str
    axes: list[str]
    points: list[SweepPoint]


class FailureData(NoteData):
    check: str
    phase: str | None
    fixture: str | None  # both are None for a failure of the whole test
    figure: str | None
    device: int | None
    message: str


class StageData(TypedDict):
    """A stretch of a traced test's timeline in which one part of a training step allocated."""

    name: Literal["forward", "backward", "optimizer"]
    start: float
    end: float


class CardData(TypedDict):
    """How full a card was at the tightest moment of a test or its fixtures, counted from zero."""

    capacity: int
    reserved: int
    room: int  # what neither that, the contexts nor other memory outside torch took
    lacks_context: bool  # NVML could not tell, so there was at most that much room
    levels: list[LevelPair]  # for each row of the timeline, the most requested and reserved


class Result(SectionData):
    """One test. Its `name` is empty."""

    kind: Kind
    nodeid: str
    baseline_id: str  # the same, relative to the folder that has the baselines
    project: str  # that folder, relative to the repository
    migrated_from: int | None  # in an older file: the format of the baselines of its time
    rules: int | None  # the edition that it was measured under, if that is not the first
    path: str  # relative to the root directory
    line: int | None  # counted from 1
    model: str | None
    quant: str | None
    gpu: str | None  # the stem of its baseline file, such as "nvidia-a10g-simulated"
    against: str | None  # the other card whose baselines it was held to, by --gpumem-against
    gpus_used: int
    world_size: int | None  # of a test that plays one rank
    environment: dict[str, str]  # library versions and allocator settings where it ran
    verdict: Verdict
    outcome: Outcome  # what pytest showed
    gated: bool  # compared with a baseline or a limit
    recordable: bool  # passed every check but the baseline's
    phases: list[SectionData]
    fixtures: list[SectionData]
    sweeps: list[SweepData]
    # Per device, rows of [start in seconds, end in seconds, highest level, level at the end].
    timeline: dict[str, list[TimelineRow]]
    stages: list[StageData]
    cards: dict[str, CardData]  # by device, for those with a context
    failures: list[FailureData]
    hints: list[str]


class UnusedData(TypedDict):
    """A recorded test that pruning would drop."""

    project: str
    file: str  # in the project's baselines folder, with no suffix
    baseline_id: str


class RunData(TypedDict, total=False):
    """What is known of the run as a whole. Older files have none of it."""

    exit_status: int | None  # pytest's
    errors: list[str]  # why the run failed, beyond its tests' own failures
    unused: list[UnusedData]


class Results(RunData):
    format: int
    environment: dict[str, Any]
    tests: list[Result]


def size_of(figures: object, name: str) -> int | None:
    """The figure `name` of a section, a device or a baseline, for code that loops over them."""
    size: int | None = figures.get(name)  # type: ignore[attr-defined]
    return size


def card_compared(test: Result) -> str | None:
    """The card whose baselines `test` was held to."""
    return test["against"] or test["gpu"]


def with_notes(
    section: _Section, first: Iterable[Note] = (), last: Iterable[Note] = ()
) -> _Section:
    """A copy of `section` with further notes. None is repeated."""
    notes = {str(note): note.to_data() for note in first}
    notes |= dict(zip(section["notes"], section["coded_notes"], strict=True))
    notes |= {str(note): note.to_data() for note in last}
    return {**section, "notes": list(notes), "coded_notes": list(notes.values())}  # type: ignore[return-value]


def notes_with_code(section: SectionData, *codes: str) -> dict[str, dict[str, Any]]:
    """The text of each, and its fields."""
    pairs = zip(section["notes"], section["coded_notes"], strict=True)
    return {text: note["fields"] for text, note in pairs if note["code"] in codes}


def location(site: Site) -> str:
    """Memory that no line asked for, such as a cuBLAS workspace, has only a name."""
    line = f"{site['file']}:{site['line']} in {site['function']}" if site["line"] else site["file"]
    return f"{line}, in its backward pass" if site["backward"] else line
