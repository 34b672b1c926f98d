"""The settings that vLLM takes from its process, and not as arguments."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from pytest_gpumem import simulator
from pytest_gpumem.startup import patches

_OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Without these it asks NVIDIA's server for kernels.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    # Without these it finds its own address by aiming a socket at a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Merely importing these kernels would start two compilers, which outlive the engine.
_NO_BACKGROUND_BUILDS = {"HUMMING_DISABLE_PARALLEL_BUILD": "1"}

_engines = 0


@contextlib.contextmanager
def running() -> Iterator[None]:
    """For as long as any engine lives. Two fixtures' engines can end in either order."""
    global _engines
    _engines += 1
    try:
        for name, value in (_OFFLINE | _NO_BACKGROUND_BUILDS).items():
            patches.VLLM_RUNNING.set_variable(name, value)
        if simulator.active() and "VLLM_USE_FLASHINFER_SAMPLER" not in os.environ:
            # It takes minutes to compile, and the simulator cannot work out the tokens it picks.
            patches.VLLM_RUNNING.set_variable("VLLM_USE_FLASHINFER_SAMPLER", "0")
        _compile_in_process()
        yield
    finally:
        _engines -= 1
        if not _engines:
            patches.VLLM_RUNNING.undo()


@contextlib.contextmanager
def starting(in_process: bool | None) -> Iterator[None]:
    """While one engine starts. What vLLM itself sets meanwhile is undone with `running`."""
    before = dict(os.environ)
    patches.VLLM_STARTING.wrap(logging.Logger, "makeRecord", _with_errors_as_text)
    if in_process is not None:
        patches.VLLM_STARTING.set_variable("VLLM_ENABLE_V1_MULTIPROCESSING", f"{not in_process:d}")
    try:
        yield
    finally:
        patches.VLLM_STARTING.undo()
        changed = {name: before.get(name) for name, _ in os.environ.items() - before.items()}
        patches.VLLM_RUNNING.on_undo(lambda: _put_back(changed))


def _compile_in_process() -> None:
    """vLLM asks for this as it is imported, which is too late once transformers has been.

    Inductor's pool of compiling processes would outlive the engine.
    """
    import torch._inductor.config as inductor

    patches.VLLM_RUNNING.on_undo(
        functools.partial(setattr, inductor, "compile_threads", inductor.compile_threads)
    )
    inductor.compile_threads = 1


def _with_errors_as_text(
    make_record: Callable[..., logging.LogRecord], *args: Any, **kwargs: Any
) -> logging.LogRecord:
    """pytest keeps a test's log records, and a logged error's traceback leads to the weights."""
    record = make_record(*args, **kwargs)
    if record.name.startswith("vllm"):
        if any(isinstance(each, BaseException) for each in record.args or ()):
            record.msg, record.args = record.getMessage(), None
        if record.exc_info:
            record.exc_text = logging.Formatter().formatException(record.exc_info)
            record.exc_info = None
    return record


def _put_back(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
