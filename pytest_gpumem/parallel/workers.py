"""What the controller tells each xdist worker, which may share no disk or environment with it."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.config.options import WORKER_VARIABLE, Settings
from pytest_gpumem.parallel import seats
from pytest_gpumem.simulator import simulation
from pytest_gpumem.startup import patches

FLAGS = "gpumem_flags"


class Briefing:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        # A spec's environment precedes every conftest, and passes to the worker's replacement.
        machines: Counter[object] = Counter()
        simulated = simulator.active()
        for spec in specs:
            machine = (spec.via, spec.ssh, spec.vagrant_ssh, (spec.socket or "").partition(":")[0])
            spec.env[WORKER_VARIABLE] = json.dumps(
                {
                    "seat": machines[machine] if self._settings.share_gpus else None,
                    "simulation": simulated and simulation.to_text(simulated),
                }
            )
            machines[machine] += 1

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        settings = vars(self._settings).items()
        flags = {name: on for name, on in settings if isinstance(on, bool)}
        node.workerinput[FLAGS] = flags | {"against": self._settings.against}


def start(config: pytest.Config) -> None:
    """In a worker, do what must precede the import of torch. Elsewhere, do nothing."""
    # Removed, since a pytest that one of the tests starts is no worker.
    if text := os.environ.get(WORKER_VARIABLE):
        patches.WORKER_CARDS.set_variable(WORKER_VARIABLE, None)
        config.add_cleanup(patches.WORKER_CARDS.undo)
        orders = json.loads(text)
        try:
            if orders["simulation"]:
                simulation.join(orders["simulation"])
        except simulator.SimulatorError as error:
            raise pytest.UsageError(f"this worker cannot simulate a GPU: {error}") from None
        if orders["seat"] is not None:
            config.stash[seats.cards_key] = seats.take_seat(orders["seat"])


def leave() -> NoReturn:
    """End this worker at once, so that xdist replaces it."""
    # No exit handler will end them, and a fork's copy of our pipe would hide our end from xdist.
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.kill()
    os._exit(1)
