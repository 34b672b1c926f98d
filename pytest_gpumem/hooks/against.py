"""`--gpumem-against`: holding a run to the baselines of another card."""

from __future__ import annotations

from collections.abc import Iterable

import pytest

from pytest_gpumem.baselines.layout import SIMULATED, gpu_name
from pytest_gpumem.baselines.store import Store
from pytest_gpumem.judge.attempt import Attempt
from pytest_gpumem.simulator import SimulatorError, catalogue

_WORKSPACE_NOT_MODELLED = "workspace not modelled"
_INCLUDE_WORKSPACES = ("peak", "own_peak", "reserved", "reserved_residual")
NON_TORCH_DIFFERS = "the simulator does not model what the driver and kernels take"


def card_named(given: str) -> str:
    """The name of that card's baseline files. The simulator's short name means the real card."""
    try:
        short = catalogue.find_card(given.removesuffix(SIMULATED))
        return gpu_name([short.name], simulated=given.endswith(SIMULATED))
    except SimulatorError:
        return gpu_name(given.removesuffix(".jsonl").split("+"), simulated=False)


def require_baselines(card: str, stores: Iterable[Store]) -> None:
    """Otherwise a misspelt card would gate nothing, and pass."""
    cards = sorted({each for store in stores for each in store.cards()})
    if card not in cards:
        others = f"there are some for {', '.join(cards)}" if cards else "there are none at all"
        raise pytest.UsageError(
            f"--gpumem-against: no baselines are filed under {card}; {others}. "
            "Record them on that card first, or pass --gpumem-against=off."
        )


def is_across_simulation(gpu: str, against: str) -> bool:
    return gpu.endswith(SIMULATED) != against.endswith(SIMULATED)


def unmodelled_figures(attempt: Attempt, simulator_notes: Iterable[str]) -> dict[str, str]:
    """Those that a real card would give otherwise, each with the simulator's reason.

    `simulator_notes` are this process's. Those of children have reached the attempt already.
    """
    notes = (note.root for each in attempt.sections for note in each.measurement.coded_notes)
    texts = {*simulator_notes, *(n.fields["text"] for n in notes if n.code == "simulator")}
    marks = sorted({t.partition(", at ")[0] for t in texts if _WORKSPACE_NOT_MODELLED in t})
    return dict.fromkeys(_INCLUDE_WORKSPACES, "; ".join(marks)) if marks else {}
