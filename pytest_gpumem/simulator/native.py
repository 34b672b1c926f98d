"""Load the stand-in into this process, ahead of the libraries that it stands in for."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from pathlib import Path
from typing import Any

from pytest_gpumem.simulator.catalogue import Card
from pytest_gpumem.simulator.errors import SimulatorError
from pytest_gpumem.startup import patches

MACHINE_VARIABLE = "PYTEST_GPUMEM_MACHINE"
LEDGER_VARIABLE = "PYTEST_GPUMEM_LEDGER"

_REPLACED = re.compile(r"lib(cuda|cudart|nccl|nvidia-ml)([-.][0-9a-f]{8})?\.so[.0-9]*")
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "gpumem_device_range": (ctypes.c_int, [ctypes.c_void_p] * 3),
    "gpumem_hide_from_nvml": (ctypes.c_int, [ctypes.c_int]),
    "gpumem_inject_error": (None, [ctypes.c_int]),
    "gpumem_ipc_state": (ctypes.c_int, [ctypes.c_void_p, ctypes.c_int]),
    "gpumem_lag": (None, [ctypes.c_int]),
    "gpumem_ledger_address": (ctypes.c_char_p, []),
    "gpumem_nccl_cancel": (None, [ctypes.c_uint64]),
    "gpumem_nccl_expect_split": (ctypes.c_int, [ctypes.c_int]),
    "gpumem_nccl_finish": (ctypes.c_int, [ctypes.c_uint64, ctypes.c_int]),
    "gpumem_nccl_new_ticket": (ctypes.c_uint64, []),
    "gpumem_nccl_play_alone": (ctypes.c_int, [ctypes.c_int]),
    "gpumem_nccl_put_off": (None, [ctypes.c_uint64]),
    "gpumem_nccl_set_timeout": (None, [ctypes.c_double]),
    "gpumem_set_architecture": (None, [ctypes.c_int]),
    "gpumem_set_copy_limit": (None, [ctypes.c_size_t]),
    "gpumem_set_kernel_bytes": (ctypes.c_size_t, [ctypes.c_size_t]),
    "gpumem_set_release_delay": (ctypes.c_double, [ctypes.c_double]),
    "ncclGetLastError": (ctypes.c_char_p, [ctypes.c_void_p]),
}

_library: ctypes.CDLL | None = None


def library() -> ctypes.CDLL:
    """The loaded stand-in, with types declared for its `gpumem_*` functions."""
    if _library is None:
        raise SimulatorError(
            "No GPU is being simulated in this process. Pass --gpumem-simulate=GPU to pytest, or "
            "run the script with `pytest-gpumem simulate GPU -- COMMAND`."
        )
    return _library


def folder() -> Path:
    """Where the loaded stand-in and its aliases are."""
    return Path(library()._name).parent


def load(card: Card, count: int) -> None:
    """Become a machine with `count` of `card`, sharing them with any simulated ancestor."""
    global _library
    # Imported here because most runs never simulate, and these bring subprocess and hashlib.
    from pytest_gpumem.simulator import build, environment, toolkit

    found = toolkit.find_toolkit()
    aliases = build.aliases(found)
    _check_not_loaded([Path(alias).name for alias in aliases])
    built = build.built(found)
    # Few programs need this. Without it, such kernels are refused by name as they load.
    with contextlib.suppress(OSError, SimulatorError):
        if cute := build.cute_runtime(built, found):
            environment.use_cute_runtime(cute)
    set_variable = patches.SIMULATED_ENVIRONMENT.set_variable
    if os.environ.get(MACHINE_VARIABLE) != (machine := _describe(card, count)):
        set_variable(LEDGER_VARIABLE, None)  # an ancestor's, for other cards
    set_variable(MACHINE_VARIABLE, machine)
    try:
        core = ctypes.CDLL(str(built / build.CORE), ctypes.RTLD_GLOBAL)
        for alias in aliases:
            ctypes.CDLL(str(built / alias))
    except OSError as error:
        set_variable(MACHINE_VARIABLE, None)
        raise SimulatorError(
            f"The simulator's library did not load ({error}). Delete {built} to rebuild it, or set "
            f"{build.CACHE_VARIABLE} to a folder from which programs may run."
        ) from None
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(core, name)
        function.restype, function.argtypes = result, arguments
    if not (ledger := core.gpumem_ledger_address().decode()):
        raise SimulatorError(
            "The simulator shares its cards between processes through memfd_create, which failed. "
            "Allow that system call in this sandbox, or raise the limit on open files."
        )
    set_variable(LEDGER_VARIABLE, ledger)
    # Children may be given another HOME, as pytester's are, and should not build again.
    set_variable(build.CACHE_VARIABLE, str(built.parent))
    _library = core
    _redirect_ctypes(core._name)


def choose_kernels(card: Card, compiled_for: str) -> None:
    """Pick from torch's architectures ("sm_80 sm_86 ...") as the driver would for `card`.

    CUB sizes its scratch space by the one chosen, and fails on any that it was not built for.
    """
    own = 10 * card.capability[0] + card.capability[1]
    usable = [number for number in map(int, re.findall(r"\d+", compiled_for)) if number <= own]
    if not usable:
        raise SimulatorError(
            f"This torch has no kernels for {card.name}, whose compute capability is {own / 10}; "
            f"it was built for {compiled_for}. Simulate a newer card, or install an older torch."
        )
    library().gpumem_set_architecture(max(usable))


def _describe(card: Card, count: int) -> str:
    """The fields of `struct machine`, in order."""
    fields = (
        *(count, *card.capability, card.multiprocessors, *card.multiprocessor_limits),
        *(card.l2_cache, int(card.peer_access), int(card.old_driver), card.memory),
        *(card.driver_bytes, card.context_bytes, card.name),
    )
    return " ".join(map(str, fields))


def _check_not_loaded(names: list[str]) -> None:
    for name in names:
        try:
            ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            continue
        raise SimulatorError(
            f"The real {name} was loaded before the simulator could stand in for it. Start the "
            "simulator first, with `pytest-gpumem simulate GPU -- COMMAND`."
        )


def _redirect_ctypes(core: str) -> None:
    """Hand ctypes the stand-in even when it asks for a real library by path, as vLLM does."""
    original = ctypes.CDLL.__init__

    def open_library(self: ctypes.CDLL, name: Any, *args: Any, **kwargs: Any) -> None:
        if name and _REPLACED.fullmatch(Path(os.fsdecode(name)).name):
            name = core
        original(self, name, *args, **kwargs)

    patches.SIMULATED_CUDA.replace(ctypes.CDLL, "__init__", open_library)
