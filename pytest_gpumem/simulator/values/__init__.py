"""Values for tensors on a simulated GPU. Importing this package imports no torch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial

from pytest_gpumem.startup import when_imported

# Modules that bring kernels of their own, and the function here that adapts each.
_ADAPTERS = {
    "bitsandbytes": "quantized:install",
    "torchvision": "installation:adapt_torchvision",
    "triton.runtime.jit": "triton_kernels:adapt_triton",
    "triton.backends.nvidia.compiler": "machine_code:adapt_tritons_compiler",
    "triton.runtime.autotuner": "triton_kernels:adapt_tritons_tuner",
    "torch._inductor.runtime.triton_heuristics": "triton_kernels:adapt_inductor",
}

_restart: Callable[[], None] | None = None  # set once installed
_waiting: list[str] = []


def watch_libraries() -> None:
    """Call it before torch is imported, since a library that is half loaded may be the importer."""
    for module, adapter in _ADAPTERS.items():
        when_imported(module, partial(_adapt, adapter))


def install(value_limit: int | None = None) -> None:
    """Give CUDA operators values. Call it once, with the stand-in loaded and torch imported."""
    global _restart
    from . import installation

    installation.install(value_limit)
    _restart = installation.restart
    while _waiting:
        _adapt(_waiting.pop())


def restart_budget() -> None:
    """Count device memory against the value limit from its present level."""
    if _restart:
        _restart()


def _adapt(adapter: str) -> None:
    if _restart:
        module, _, function = adapter.partition(":")
        getattr(importlib.import_module(f"{__name__}.{module}"), function)()
    else:
        _waiting.append(adapter)
