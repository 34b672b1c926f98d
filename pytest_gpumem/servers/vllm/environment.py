"""The settings that vLLM takes from its process, and not as arguments."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from pytest_gpumem.servers import environment
from pytest_gpumem.servers.vllm import kernels, worker
from pytest_gpumem.startup import patches

_ALWAYS = {
    "VLLM_NO_USAGE_STATS": "1",
    # vLLM asks this address whether it may download kernels, and falls back if that fails.
    "FLASHINFER_CUBINS_REPOSITORY": "offline://",
    # Without these it finds its own address by aiming a socket at a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    # Merely importing these kernels would start two compilers, which outlive the engine.
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
}

_engines = 0


def variables() -> dict[str, str]:
    return environment.variables(_ALWAYS, kernels.variables())


@contextlib.contextmanager
def running() -> Iterator[None]:
    """For as long as any engine lives. Two fixtures' engines can end in either order."""
    global _engines
    _engines += 1
    try:
        for name, value in variables().items():
            patches.VLLM_RUNNING.set_variable(name, value)
        worker.prepare_process()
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
