"""How the figures of two entries differ."""

from __future__ import annotations

from typing import NamedTuple

from pytest_gpumem.baselines.entries import Entry, figures_of, recorded_sizes, records
from pytest_gpumem.data.figures import FIGURES


class Difference(NamedTuple):
    kind: str
    name: str
    figure: str
    old: int
    new: int


def is_format_1(entry: Entry) -> bool:
    later = {"own_peak", "corrections", "state"}
    return not any(later & record.keys() for _, _, record in records(entry))


def plain_figures_of(entry: Entry) -> dict[tuple[str, str, str], list[int]]:
    """As they were measured, with no corrections."""
    return {
        (kind, name, figure): recorded_sizes(record, figure)
        for kind, name, record in records(entry)
        for figure in FIGURES
        if figure in record
    }


def height(entry: Entry) -> int:
    """Its highest figure, which is as a rule the test's peak."""
    return max((sizes[0] for sizes in plain_figures_of(entry).values()), default=0)


def differences(old: Entry, new: Entry) -> list[Difference]:
    """Every figure that both have, as the gate compares it, on the card where it rose most."""
    read = plain_figures_of if is_format_1(old) or is_format_1(new) else figures_of
    before, after = read(old), read(new)
    return [
        Difference(*key, *max(zip(sizes, after[key], strict=False), key=lambda p: p[1] - p[0]))
        for key, sizes in before.items()
        if key in after
    ]
