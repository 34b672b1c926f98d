"""What a check is given."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pytest_gpumem.baselines.entries import OF_TEARDOWN, SMALLEST_STATE
from pytest_gpumem.data.capacities import Capacity
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.figures import NOTABLE_ON_HOST, OF_HOST, is_notable
from pytest_gpumem.measure.measurement import Measurement

Keywords = Mapping[str, Any]
"""The check keywords that were given, parsed. One that is absent has its default."""
WorkspaceMove = Literal["now kept", "now per operation"]


class SectionId(NamedTuple):
    """A phase and a fixture may have one name, so a name alone identifies nothing."""

    kind: Literal["test", "phase", "fixture"] = "test"
    name: str = ""

    @property
    def is_teardown(self) -> bool:
        return self.kind == "fixture" and self.name.endswith(OF_TEARDOWN)

    def __str__(self) -> str:
        if self.is_teardown:
            return f"the teardown of fixture {self.name.removesuffix(OF_TEARDOWN)!r}"
        return f"{self.kind} {self.name!r}" if self.name else "the whole test"


WHOLE_TEST = SectionId()


@dataclass(frozen=True)
class Section:
    """The test itself, or one of its phases, sweep points or wider fixtures, once measured."""

    id: SectionId
    measurement: Measurement
    keywords: Keywords
    estimate: Estimate | None = None
    needed_at_least: int | None = None
    """Set for a sweep point that ran out of memory."""
    sweep: str | None = None
    """The name of the sweep that it is a point of."""

    @property
    def out_of_memory(self) -> bool:
        return self.needed_at_least is not None

    @property
    def idle(self) -> bool:
        """Most fixtures have nothing to do with the GPU, and need neither a row nor a baseline."""
        return self.id.kind == "fixture" and not (
            self.measurement.peak or self.measurement.own_peak or self.measurement.capacities
        )

    @property
    def capacities(self) -> Mapping[str, Capacity]:
        """A phase's belong to its test."""
        return {} if self.id.kind == "phase" else self.measurement.capacities

    @property
    def uses_host(self) -> bool:
        return any((self.measurement.worst(figure) or 0) >= NOTABLE_ON_HOST for figure in OF_HOST)

    @property
    def deserves_a_row(self) -> bool:
        sizes = ((name, self.measurement.worst(name)) for name in ("non_torch", "collected"))
        others = (is_notable(name, size, self.also_gate) for name, size in sizes)
        releases = sum(self.measurement.released.values()) >= SMALLEST_STATE
        return not self.idle or self.uses_host or any(others) or releases

    def sizes(self, figure: str) -> dict[int, int] | None:
        """By device; a figure that is of no one card is listed once. None unless all are known."""
        sizes = self.measurement.by_device(figure)
        return dict([min(sizes.items())]) if sizes and figure in OF_HOST else sizes

    def subject(self, figure: str, device: int) -> str:
        return f"{figure}{'' if figure in OF_HOST else f' on cuda:{device}'} in {self.id}"

    @property
    def also_gate(self) -> Sequence[str]:
        """The figures that it holds to the usual tolerance, in place of their wide one."""
        names: Sequence[str] = self.keywords.get("also_gate", ())
        return names

    @property
    def wants_baseline(self) -> bool:
        return bool(self.keywords.get("baseline", True))


class Circumstances(NamedTuple):
    """What a check needs to know beyond its section."""

    figures: Collection[str]
    """Those that are known by now."""
    gpus: int | None = None
    """How many cards the marker asks for."""
    non_torch_allowance: int = 0
    workspace_moved: WorkspaceMove | None = None
    """How this torch takes cuBLAS's workspace, if the baseline's torch did otherwise."""
    on_real_card: bool = False
    has_older_rules: bool = False
    """Its baseline was recorded under the first edition of the rules."""
    gaps_found: int = 0
    """The free room, beside older blocks, that its test found in the allocator's cache."""
