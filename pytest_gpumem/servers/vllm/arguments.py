"""From a model and the user's arguments to vLLM's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_gpumem.models.configs import ModelSpec
from pytest_gpumem.models.extras import require
from pytest_gpumem.models.quants import QuantSpec
from pytest_gpumem.servers.checkpoint import write_model
from pytest_gpumem.servers.media import has_media
from pytest_gpumem.servers.tokenizer import write_tokenizer
from pytest_gpumem.servers.vllm import worker


def prepare(
    model: ModelSpec, quant: QuantSpec, given: Mapping[str, Any], folder: Path, *, takes_text: bool
) -> dict[str, Any]:
    """Write the model into `folder`. Unless it `takes_text`, it has a tokenizer only if it must."""
    config, arguments, bitsandbytes = write_model(
        model, quant, given, folder, given.get("hf_overrides")
    )
    if bitsandbytes:
        require("bitsandbytes", "vllm_bnb_plugin", purpose="int8 and 4-bit quantization in vLLM")
    needs_tokenizer = takes_text or has_media(config) or "tokenizer" in arguments
    if not arguments.setdefault("skip_tokenizer_init", not needs_tokenizer):
        write_tokenizer(model, config, folder)
    arguments["worker_extension_cls"] = worker.extension_name(arguments.get("worker_extension_cls"))
    return {"model": str(folder), **arguments}
