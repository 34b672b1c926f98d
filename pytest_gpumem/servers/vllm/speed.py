"""Shortcuts through vLLM's start and end. None changes what it puts on the card."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

from pytest_gpumem import simulator
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.startup import patches, when_imported

_REGISTRY = "vllm.model_executor.models.registry"
_WARM_UP = "vllm.model_executor.warmup.kernel_warmup"

_inspections: list[Callable[[], object]] = []


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Imports make a million objects and no garbage, which the collector would walk many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def older_objects_frozen() -> Iterator[None]:
    """vLLM collects a dozen times as it starts, and then walks only its own objects.

    They stay frozen, as vLLM leaves them in an engine's process.
    """
    import torch

    if torch.cuda.is_initialized() and torch.cuda.memory_allocated() >= MiB:
        gc.collect()  # vLLM's own collections would have freed this memory for the cache
    gc.freeze()
    patches.VLLM_FROZEN.replace(gc, "unfreeze", lambda: None)  # it would walk all, and freeze again
    try:
        yield
    finally:
        patches.VLLM_FROZEN.undo()


def freeze_workers_imports() -> None:
    """As a worker is about to be built. vLLM freezes every object anyway once it has started."""
    gc.freeze()


@contextlib.contextmanager
def collections_put_off() -> Iterator[None]:
    """vLLM walks every object several times as it ends. The caller does so once, afterwards."""
    patches.VLLM_ENDING.replace(gc, "collect", lambda *_, **__: 0)
    try:
        yield
    finally:
        patches.VLLM_ENDING.undo()


def take_shortcuts() -> None:
    """In each of vLLM's processes."""
    if simulator.active():
        when_imported(_REGISTRY, _inspect_models_in_forks, until=patches.VLLM_RUNNING)
        when_imported(_WARM_UP, _skip_compiling_ahead, until=patches.VLLM_RUNNING)


def _inspect_models_in_forks() -> None:
    """vLLM looks at a model's class in a new Python, which spends ten seconds importing vLLM."""
    patches.VLLM_RUNNING.wrap(sys.modules[_REGISTRY], "_run_in_subprocess", _in_a_fork)


def _in_a_fork(in_new_python: Callable[..., object], inspect: Callable[[], object]) -> object:
    import torch

    if torch.cuda.is_initialized():  # all that the other process is for is to leave CUDA unstarted
        return inspect()
    _inspections.append(inspect)  # a fork inherits it, where a lambda could not be sent
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(_inspect).result()
    finally:
        _inspections.pop()


def _inspect() -> object:
    return _inspections[-1]()


def _skip_compiling_ahead() -> None:
    """vLLM compiles every variant of some kernels. Those that a test runs are compiled then."""
    patches.VLLM_RUNNING.wrap(sys.modules[_WARM_UP], "cutedsl_warmup", lambda *_, **__: None)
    registry = getattr(
        sys.modules.get(_WARM_UP.replace("kernel_", "jit_")), "JitWarmupRegistry", None
    )
    patches.VLLM_RUNNING.wrap(registry, "warmup", lambda *_, **__: None)
