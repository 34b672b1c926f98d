"""What a step can find."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_gpumem.data.results import SectionData
from pytest_gpumem.data.sizes import format_exact

# "limited": the plugin lacks a figure or is slow here, and no figure that it gives is wrong.
Status = Literal["ok", "limited", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    status: Status
    seen: str
    figures: dict[str, int | None] = field(default_factory=dict)
    """Bytes that a simulation of the same card should equal."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What belongs to the machine, such as a context's cost."""
    notes: list[str] = field(default_factory=list)
    output: str = ""
    """The end of pytest's output, where it did not run as it should."""


class Stopped(Exception):
    """A step ended early, with this finding."""

    def __init__(self, status: Status, seen: str, output: str = "") -> None:
        super().__init__(seen)
        self.finding = Finding(status, seen, output=output)


def ok_if(condition: object) -> Status:
    return "ok" if condition else "failed"


def gated_figures(section: Mapping[str, Any]) -> dict[str, int | None]:
    return {name: section[name] for name in ("peak", "own_peak", "residual")}


def describe(figures: Mapping[str, int | None]) -> str:
    """own_peak is left out where it would only repeat peak."""
    return ", ".join(
        f"{name} {'not measured' if size is None else format_exact(size)}"
        for name, size in figures.items()
        if name != "own_peak" or size != figures["peak"]
    )


def expect(section: SectionData, *, peak: int, residual: int = 0) -> Finding:
    """Hold a test or phase to figures that are known to the byte. It has no workspace."""
    figures, wanted = gated_figures(section), {"peak": peak, "own_peak": peak, "residual": residual}
    seen = describe(figures)
    if figures != wanted:
        seen += f"; expected {describe(wanted)}"
    return Finding(ok_if(figures == wanted), seen, figures, notes=section["notes"])
