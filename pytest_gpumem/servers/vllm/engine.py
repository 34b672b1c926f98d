"""Start vLLM's engine, and end it."""

from __future__ import annotations

import contextlib
import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpumem.models.configs import ModelSpec
from pytest_gpumem.models.extras import require
from pytest_gpumem.models.quants import QuantSpec, check_quant
from pytest_gpumem.servers.vllm import environment, processes, worker
from pytest_gpumem.servers.vllm.checkpoint import write_model
from pytest_gpumem.servers.vllm.compiled import Compiled
from pytest_gpumem.servers.vllm.internals import read

if TYPE_CHECKING:
    from vllm import LLM

running: list[LLM] = []


@contextlib.contextmanager
def start(
    model: ModelSpec,
    quant: QuantSpec = None,
    *,
    in_process: bool | None = None,
    **engine_arguments: Any,
) -> Iterator[LLM]:
    """Give vLLM's own `LLM` for `model`, with no weights, no tokenizer and no network.

    `model` and `quant` are as in `models.load`. `in_process` runs the engine in this process, where
    vLLM's default is one of its own. `engine_arguments` go to `LLM`. Leaving the block ends the
    engine's processes and frees its memory.
    """
    check_quant(quant)
    require("vllm", purpose="pytest_gpumem.servers.vllm.start")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpumem-vllm-"))
        arguments = write_model(model, quant, engine_arguments, Path(folder))
        stack.enter_context(environment.running())
        _require_gpu()
        from vllm import LLM

        users = arguments.get("worker_extension_cls")
        arguments["worker_extension_cls"] = worker.extension_name(users)
        others, compiled_earlier = processes.children(), Compiled.so_far()
        try:
            with environment.starting(in_process):
                llm = LLM(**arguments)
        except BaseException:
            processes.kill(processes.children() - others)
            raise
        stack.callback(
            _end, llm, processes.children() - others, Compiled.so_far().since(compiled_earlier)
        )
        running.append(llm)
        yield llm


def _require_gpu() -> None:
    """vLLM would say only that it cannot infer the type of device."""
    import torch

    if not torch.accelerator.device_count():
        raise RuntimeError(
            "vLLM needs a GPU, and torch sees none; run pytest with --gpumem-simulate=a100-40gb"
        )


def _end(llm: LLM, children: set[int], compiled: Compiled) -> None:
    import torch

    running.remove(llm)
    with processes.ending(children):
        # In this process, a compiler's hook holds the weights. 0.33 loses track of it in shutdown.
        if remove_hooks := getattr(read(llm, "llm_engine"), "_finalizer", None):
            remove_hooks()
        read(llm, "llm_engine.engine_core.shutdown")()
    # The caller's variable outlives the block, and must not keep the engine's tensors.
    vars(llm).clear()
    compiled.drop()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
