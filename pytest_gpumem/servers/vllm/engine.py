"""Start vLLM's engine, and end it."""

from __future__ import annotations

import contextlib
import gc
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpumem.models.configs import ModelSpec
from pytest_gpumem.models.extras import require
from pytest_gpumem.models.quants import QuantSpec, check_quant
from pytest_gpumem.servers import processes, ranks
from pytest_gpumem.servers.environment import require_gpu
from pytest_gpumem.servers.internals import VLLM
from pytest_gpumem.servers.vllm import arguments, environment, kernels, speed, worker
from pytest_gpumem.servers.vllm.compiled import Compiled

if TYPE_CHECKING:
    from vllm import LLM

running: list[LLM] = []


@contextlib.contextmanager
def start(
    model: ModelSpec,
    quant: QuantSpec = None,
    *,
    in_process: bool | None = None,
    allow_fallback: bool = False,
    **engine_arguments: Any,
) -> Iterator[LLM]:
    """Give vLLM's own `LLM` for `model`, with no weights and no network.

    `model`, `quant` and `allow_fallback` are as in `models.load`. `in_process` runs the engine in
    this process, where vLLM's default is one of its own. `engine_arguments` go to `LLM`. Leaving
    the block ends the engine's processes and frees its memory.
    """
    check_quant(quant)
    require("vllm", purpose="pytest_gpumem.servers.vllm.start")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpumem-vllm-")))
        with speed.importing():
            given = arguments.prepare(model, quant, engine_arguments, folder, takes_text=False)
            require_gpu("vLLM")
            stack.enter_context(environment.running())
            from vllm import LLM

            worker.check_layout()
        others, compiled_earlier = processes.children(), Compiled.so_far()
        try:
            with environment.starting(in_process), speed.older_objects_frozen():
                llm = LLM(**given)
        except BaseException as error:
            processes.kill(processes.children() - others)
            _undo_failed_start(error, Compiled.so_far().since(compiled_earlier))
            raise
        children = processes.children() - others
        stack.callback(_end, llm, children, Compiled.so_far().since(compiled_earlier))
        if children:  # this process is no engine's
            gc.unfreeze()
        running.append(llm)
        tokens = worker.kv_cache_tokens(VLLM.read(llm, "llm_engine"))
        reports = llm.collective_rpc(worker.METHOD)
        if not allow_fallback:
            ranks.refuse_fallback("vLLM", folder, reports)
        ranks.record("vLLM", tokens, reports, kernels.lacking())
        yield llm


def _end(llm: LLM, children: set[int], compiled: Compiled) -> None:
    running.remove(llm)
    with processes.ending(children), speed.collections_put_off():
        # In this process, a compiler's hook holds the weights. 0.33 loses track of it in shutdown.
        if remove_hooks := getattr(VLLM.read(llm, "llm_engine"), "_finalizer", None):
            remove_hooks()
        VLLM.read(llm, "llm_engine.engine_core.shutdown")()
    # The caller's variable outlives the block, and must not keep the engine's tensors.
    vars(llm).clear()
    _free(compiled)


def _undo_failed_start(error: BaseException, compiled: Compiled) -> None:
    """In this process, vLLM would leave its process groups, and the traceback its weights."""
    cause: BaseException | None = error
    while cause:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    groups = sys.modules.get("vllm.distributed.parallel_state")
    if groups and not running and groups.model_parallel_is_initialized():
        worker.shut_down_all()
        groups.cleanup_dist_env_and_memory()
    _free(compiled)


def _free(compiled: Compiled) -> None:
    import torch

    compiled.drop()
    gc.unfreeze()
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
