"""Start `vllm serve`, and end it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_gpumem.models.configs import ModelSpec
from pytest_gpumem.models.extras import require
from pytest_gpumem.models.quants import QuantSpec, check_quant
from pytest_gpumem.servers import http, ranks
from pytest_gpumem.servers.checkpoint import served_name
from pytest_gpumem.servers.environment import require_gpu
from pytest_gpumem.servers.vllm import arguments, environment, kernels

REPORT = "/gpumem"


class VllmServer(http.Server):
    engine = "vLLM"


@contextlib.contextmanager
def serve(
    model: ModelSpec,
    quant: QuantSpec = None,
    *,
    allow_fallback: bool = False,
    start_timeout: float = http.START_TIMEOUT,
    **server_arguments: Any,
) -> Iterator[VllmServer]:
    """Run the real `vllm serve` on loopback, with no weights and a stand-in tokenizer.

    `model` and `quant` are as in `start`. `server_arguments` are the command's options, spelt as
    in `max_model_len=4096`. Leaving the block ends the server's processes.
    """
    __tracebackhide__ = True
    check_quant(quant)
    require("vllm", purpose="pytest_gpumem.servers.vllm.serve")
    with tempfile.TemporaryDirectory(prefix="gpumem-vllm-") as name:
        folder = Path(name)
        given = {"served_model_name": served_name(model), **server_arguments}
        given = arguments.prepare(model, quant, given, folder / "model", takes_text=True)
        require_gpu("vLLM")
        # Each spawned process would import vLLM again. It still spawns where it cannot fork.
        method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        variables = environment.variables() | {"VLLM_WORKER_MULTIPROC_METHOD": method}
        launcher = f"{__package__}.launcher"
        with http.serving(VllmServer, launcher, folder, given, variables, start_timeout) as server:
            report = server.get(REPORT)
            if not allow_fallback:
                ranks.refuse_fallback("vLLM", folder / "model", report["ranks"])
            ranks.record("vLLM", report["tokens"], report["ranks"], kernels.lacking())
            yield server
