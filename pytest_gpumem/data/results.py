"""The plain data that travels on test reports and is saved by `--gpumem-json`.

Sizes are bytes, and None is "not measured". Everything here survives execnet and JSON unchanged.
"""

from __future__ import annotations

from typing import Any, Final, Literal, TypedDict

FORMAT: Final = 1
FIGURES: Final = ("peak", "residual", "collected", "reserved", "non_torch")

Verdict = Literal["passed", "failed", "no baseline", "not measured"]
Outcome = Literal["passed", "failed", "skipped", "xfailed"]


class FigureData(TypedDict):
    peak: int | None
    residual: int | None
    collected: int | None
    reserved: int | None
    non_torch: int | None


class ProcessData(TypedDict):
    """One process's share. Listed only where a child process used a GPU."""

    pid: int
    command: str
    devices: dict[str, FigureData]
    notes: list[str]


class BaselineData(TypedDict):
    """The worst device's recorded figures."""

    peak: int
    residual: int


class EstimateData(TypedDict):
    peak: int
    retained: int | None
    non_torch: int | None
    actual: int | None  # the peak it was compared with, cuBLAS workspaces left out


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


class TraceData(TypedDict):
    """Largest sites first."""

    peak: list[Site]
    residual: list[Site]
    out_of_memory: Site | None
    complete: bool


class SectionData(FigureData):
    """A measured stretch: a test, a phase, a sweep point or a wider fixture."""

    name: str
    devices: dict[str, FigureData]
    processes: list[ProcessData]
    notes: list[str]
    start: float  # seconds since the test began
    end: float
    in_baselines: bool
    baseline: BaselineData | None
    estimate: EstimateData | None
    trace: TraceData | None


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


class FailureData(TypedDict):
    check: str
    phase: str | None
    message: str


class Result(SectionData):
    """One test. Its `name` is empty."""

    nodeid: str
    path: str  # relative to the root directory
    line: int | None  # counted from 1
    model: str | None
    quant: str | None
    gpu: str | None  # the stem of its baseline file, such as "nvidia-a10g-simulated"
    gpus_used: int
    environment: dict[str, str]  # library versions and allocator settings where it ran
    verdict: Verdict
    outcome: Outcome  # what pytest showed
    gated: bool  # compared with a baseline or a limit
    recordable: bool  # passed every check but the baseline's
    phases: list[SectionData]
    fixtures: list[SectionData]
    sweeps: list[SweepData]
    # Per device, rows of [start in seconds, end in seconds, highest level, level at the end].
    timeline: dict[str, list[list[float]]]
    failures: list[FailureData]
    hints: list[str]


class Results(TypedDict):
    format: int
    environment: dict[str, Any]
    tests: list[Result]
