"""Simulated GPUs, on which torch's CUDA build and its real allocator run with no hardware.

Importing this package changes nothing and imports no torch; `activate` starts a simulation.
"""

from pytest_gpumem.simulator.catalogue import Card
from pytest_gpumem.simulator.command import exec_simulated
from pytest_gpumem.simulator.errors import SimulatorError
from pytest_gpumem.simulator.faults import hide_from_nvml, inject_error, lag, lazy_kernels
from pytest_gpumem.simulator.ranks import one_rank
from pytest_gpumem.simulator.simulation import Simulation, activate, active, without_simulation
from pytest_gpumem.simulator.values.machine_code import NO_MACHINE_CODE
from pytest_gpumem.simulator.values.routing import routing

__all__ = [
    "NO_MACHINE_CODE",
    "Card",
    "Simulation",
    "SimulatorError",
    "activate",
    "active",
    "exec_simulated",
    "hide_from_nvml",
    "inject_error",
    "lag",
    "lazy_kernels",
    "one_rank",
    "routing",
    "without_simulation",
]
