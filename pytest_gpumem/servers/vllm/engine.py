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
from pytest_gpumem.servers.vllm import environment, worker
from pytest_gpumem.servers.vllm.checkpoint import write_model
from pytest_gpumem.servers.vllm.internals import read

if TYPE_CHECKING:
    from vllm import LLM


@contextlib.contextmanager
def start(
    model: ModelSpec,
    *,
    quant: QuantSpec = None,
    in_process: bool | None = None,
    **engine_arguments: Any,
) -> Iterator[LLM]:
    check_quant(quant)
    require("vllm", purpose="pytest_gpumem.servers.vllm.start")
    with tempfile.TemporaryDirectory(prefix="gpumem-vllm-") as folder:
        arguments = write_model(model, quant, engine_arguments, Path(folder))
        users = arguments.get("worker_extension_cls")
        arguments["worker_extension_cls"] = worker.extension_name(users)
        with environment.running():
            from vllm import LLM

            with environment.starting(in_process):
                llm = LLM(**arguments)
            try:
                yield llm
            finally:
                read(llm, "llm_engine.engine_core.shutdown")()
                vars(llm).clear()
                gc.collect()
