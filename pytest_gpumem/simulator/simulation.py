"""Start a simulation in this process, and pass it on to its children."""

from __future__ import annotations

import gc
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from types import ModuleType

from pytest_gpumem import startup
from pytest_gpumem.simulator import (
    cute,
    environment,
    native,
    process_groups,
    shutdown,
    torch_internals,
    values,
)
from pytest_gpumem.simulator.catalogue import Card, parse_spec
from pytest_gpumem.simulator.errors import SimulatorError
from pytest_gpumem.simulator.values import events
from pytest_gpumem.startup import patches

_VARIABLE = "PYTEST_GPUMEM_SIMULATION"
_CHILD_HOOK = f"{__name__}:join_parent"
_FROZEN_BY_PYTHON = 2000  # 3.12 freezes a few hundred objects by itself
NOTES_HOOK = "pytest_gpumem.simulator.command:announce_notes_at_exit"


@dataclass(frozen=True)
class Simulation:
    card: Card
    count: int
    spec: str
    """The "GPU[:N]" that asked for it."""
    value_limit: int | None
    """How much tensor data is really computed; None is the default."""


_active: Simulation | None = None
_withdrawn: dict[str, str] = {}  # the variables that `withdraw` took out of the environment


def active() -> Simulation | None:
    return _active


def activate(spec: str, *, value_limit: int | None = None) -> Simulation:
    """Simulate "GPU[:N]" here and in every Python child. Call it before torch is imported.

    Asking again for the same cards changes nothing, since a child inherits its parent's.
    """
    if _active is None:
        return _start(Simulation(*parse_spec(spec), spec.strip(), value_limit))
    if spec.strip() != _active.spec and parse_spec(spec) != (_active.card, _active.count):
        raise SimulatorError(
            f"Cannot simulate {spec!r}: this process already simulates {_active.spec!r}, and keeps "
            "its cards for life. Ask for one or the other, or start a process whose environment "
            "comes from pytest_gpumem.simulator.without_simulation(os.environ)."
        )
    _pass_on_again()
    if value_limit is None or value_limit == _active.value_limit:
        return _active
    if "torch" in sys.modules:
        raise SimulatorError(
            "The value limit cannot change once torch is imported. Give it where the simulation "
            f"of {_active.spec!r} is started."
        )
    return _publish(replace(_active, value_limit=value_limit))


def is_passed_on() -> bool:
    """Whether children that start now will be simulated."""
    return _active is not None and not _withdrawn


def withdraw() -> None:
    """Put the environment back. This process keeps its cards, and its later children have none."""
    before = dict(os.environ)
    patches.SIMULATED_ENVIRONMENT.undo()
    _withdrawn.update(before.items() - os.environ.items())
    startup.withdraw_from_children(_CHILD_HOOK)


def without_simulation(environ: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `environ` in which a child would not be simulated."""
    ours = (_VARIABLE, native.MACHINE_VARIABLE, native.LEDGER_VARIABLE)
    copy = {name: value for name, value in environ.items() if name not in ours}
    for hook in (_CHILD_HOOK, NOTES_HOOK):
        startup.withdraw_from_children(hook, copy)
    environment.restore(copy)
    return copy


def join_parent() -> None:
    """Run as a Python child starts."""
    if _VARIABLE in os.environ:
        join(os.environ[_VARIABLE])
        startup.note_sources.append(events.follow())


def to_text(simulation: Simulation) -> str:
    return json.dumps(asdict(simulation))


def join(text: str) -> None:
    """Simulate the cards that `to_text` described, unless this process has its own."""
    if _active is None:
        fields = json.loads(text)
        card = fields.pop("card")
        _start(Simulation(Card(**card | {"capability": tuple(card["capability"])}), **fields))


def _start(simulation: Simulation) -> Simulation:
    if "torch" in sys.modules:
        raise SimulatorError(
            "torch was imported before the simulator could start, probably by a pytest plugin. "
            "Disable that plugin with `-p no:NAME`, or start the simulator first: "
            f"`pytest-gpumem simulate {simulation.spec} -- pytest ...`."
        )
    native.load(simulation.card, simulation.count)
    environment.set_up_compilers(native.folder())
    startup.run_in_children(_CHILD_HOOK)
    startup.when_imported("torch", _adapt_torch, within=_without_collections)
    values.watch_libraries()
    cute.watch()
    return _publish(simulation)


def _pass_on_again() -> None:
    if _withdrawn:
        while _withdrawn:
            patches.SIMULATED_ENVIRONMENT.set_variable(*_withdrawn.popitem())
        startup.run_in_children(_CHILD_HOOK)


def _publish(simulation: Simulation) -> Simulation:
    global _active
    _active = simulation
    patches.SIMULATED_ENVIRONMENT.set_variable(_VARIABLE, to_text(simulation))
    return simulation


def _without_collections(load: Callable[[], None]) -> None:
    """Importing torch makes next to no garbage, and looking for it costs as much as all our own
    start-up. A program that has its own plans for the collector is left to them."""
    if not gc.isenabled() or gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        return load()
    gc.disable()
    try:
        return load()
    finally:
        # This moves every object to the oldest generation, without walking any.
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def _adapt_torch() -> None:
    assert _active is not None
    torch, card = sys.modules["torch"], _active.card
    try:
        torch_internals.require(torch)
        values.install(_active.value_limit)
        process_groups.install()
        shutdown.install()
    except Exception as error:
        _refuse_cuda(torch, error)
    else:
        # Not before CUDA starts: merely asking would bar forked children from using it.
        torch.cuda._lazy_call(lambda: native.choose_kernels(card, torch._C._cuda_getArchFlags()))


def _refuse_cuda(torch: ModuleType, cause: Exception) -> None:
    """Fail each use of CUDA. A failed import of torch could be caught, and cannot be repeated."""

    def refuse() -> None:
        raise SimulatorError(
            f"The simulator cannot run torch {torch.__version__}: {cause}. Upgrade pytest-gpumem, "
            "or install a release of torch that it supports."
        ) from cause

    if hasattr(torch.cuda, "_lazy_call"):
        torch.cuda._lazy_call(refuse)
    else:
        refuse()
