"""Acts on `--gpumem-simulate`, before torch is imported."""

from __future__ import annotations

import subprocess
import sys

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.simulator import catalogue, simulation

cannot_simulate_key = pytest.StashKey[str]()
"""Why `auto:` left the run with no card."""

_AUTO = "auto:"
_has_real_card_key = pytest.StashKey[bool]()
_LIST_CARDS = (
    "import os; from pytest_gpumem.measure.cuda import nvml; "
    "print(len(nvml.visible_cards(os.environ.get('CUDA_VISIBLE_DEVICES')) or ()))"
)


def start(config: pytest.Config, asked: str, value_limit: int | None) -> None:
    is_auto = asked.lower().startswith(_AUTO)
    spec = asked[len(_AUTO) :] if is_auto else asked
    try:
        catalogue.parse_spec(spec)  # a misspelt card is an error on every machine
    except simulator.SimulatorError as error:
        raise pytest.UsageError(f"--gpumem-simulate={asked}: {error}") from None
    began_elsewhere = simulation.is_passed_on()
    may_pass = is_auto and not simulator.active()
    if may_pass and (cannot_simulate_key in config.stash or _has_real_card(config)):
        return
    try:
        simulator.activate(spec, value_limit=value_limit)
    except simulator.SimulatorError as error:
        if not is_auto:
            way_out = f"\nWith {_AUTO}{spec}, a machine that cannot simulate runs unmeasured."
            message = f"--gpumem-simulate={asked}: {error}{'' if simulator.active() else way_out}"
            raise pytest.UsageError(message) from None
        if not simulator.active():  # else the cards that it already simulates will do
            config.stash[cannot_simulate_key] = str(error)
        return
    if not began_elsewhere:
        config.add_cleanup(simulation.withdraw)


def _has_real_card(config: pytest.Config) -> bool:
    """Asks another process: once the real NVML is loaded, the simulator cannot stand in for it."""
    if _has_real_card_key not in config.stash:
        answer = subprocess.run([sys.executable, "-c", _LIST_CARDS], capture_output=True)
        config.stash[_has_real_card_key] = answer.stdout.split()[-1:] not in ([], [b"0"])
    return config.stash[_has_real_card_key]
