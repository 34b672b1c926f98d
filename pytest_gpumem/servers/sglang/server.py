"""Start SGLang's server, and end it.

Its offline `Engine` cannot live in pytest's process: it kills every child of that process as it
ends, and the process itself when a start fails.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_gpumem import simulator
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.models.configs import ModelSpec
from pytest_gpumem.models.extras import require
from pytest_gpumem.models.quants import QuantSpec, check_quant
from pytest_gpumem.servers import environment, http, ranks
from pytest_gpumem.servers.checkpoint import served_name, write_model
from pytest_gpumem.servers.tokenizer import write_tokenizer

_ALWAYS = {
    # Without this it finds its own address by aiming a socket at a public one.
    "SGLANG_HOST_IP": http.HOST,
    # Otherwise asking whether it is ready would generate a token, at a moment that varies.
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
}
_WITHOUT_COMPILERS = {"SGLANG_IS_FLASHINFER_AVAILABLE": "0", "SGLANG_ENABLE_JIT_DEEPGEMM": "0"}


class SglangServer(http.Server):
    engine = "SGLang"
    reports: list[ranks.Rank]
    """As it stood once it was ready."""

    def generate(self, prompt: Any = None, sampling_params: Any = None, **options: Any) -> Any:
        """As `sglang.Engine.generate`, whose `input_ids` and other options it takes."""
        __tracebackhide__ = True
        return self.post("/generate", text=prompt, sampling_params=sampling_params, **options)


@contextlib.contextmanager
def start(
    model: ModelSpec,
    quant: QuantSpec = None,
    *,
    allow_fallback: bool = False,
    start_timeout: float = http.START_TIMEOUT,
    **server_arguments: Any,
) -> Iterator[SglangServer]:
    """Run SGLang's real server on loopback, with no weights and a stand-in tokenizer.

    `model` and `quant` are as in `models.load`. `server_arguments` are those of `sglang.Engine`.
    Leaving the block ends the server's processes.
    """
    __tracebackhide__ = True
    check_quant(quant)
    require("sglang", purpose="pytest_gpumem.servers.sglang.start")
    with tempfile.TemporaryDirectory(prefix="gpumem-sglang-") as name:
        folder = Path(name)
        arguments = _prepare(model, quant, server_arguments, folder / "model")
        environment.require_gpu("SGLang")
        withholds = environment.withholds_compilers()
        variables = environment.variables(_ALWAYS, _WITHOUT_COMPILERS if withholds else {})
        launcher = f"{__package__}.launcher"
        with http.serving(
            SglangServer, launcher, folder, arguments, variables, start_timeout
        ) as server:
            tokens = server.get("/server_info")["max_total_num_tokens"]
            server.reports = [json.loads(f.read_bytes()) for f in sorted(folder.glob("rank-*"))]
            if not allow_fallback:
                ranks.refuse_fallback("SGLang", folder / "model", server.reports)
            ranks.record("SGLang", tokens, server.reports, ["FlashInfer", "DeepGEMM"] * withholds)
            yield server


def estimate(server: SglangServer) -> Estimate:
    """The room that SGLang left beside its weights and its cache, on each rank's card."""
    if not (isinstance(server, SglangServer) and server.is_open):
        raise ValueError(
            "estimate needs the value of pytest_gpumem.servers.sglang.start, inside its with block"
        )
    return ranks.estimate(server.reports)


def _prepare(
    model: ModelSpec, quant: QuantSpec, given: dict[str, Any], folder: Path
) -> dict[str, Any]:
    overrides = json.loads(given.get("json_model_override_args") or "{}")
    config, arguments, _ = write_model(model, quant, given, folder, overrides)
    if not arguments.get("skip_tokenizer_init"):
        write_tokenizer(model, config, folder)
    defaults: dict[str, Any] = {"model_path": folder, "served_model_name": served_name(model)}
    if simulator.active():  # where a batch can take far longer than its watchdog expects
        defaults["watchdog_timeout"] = http.START_TIMEOUT
    return defaults | arguments
