"""The folder from which vLLM loads a model that has no weights."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpumem.models import hollow
from pytest_gpumem.models.configs import (
    HUB_OPTIONS,
    ModelSpec,
    load_config,
    meta_model,
    reaches,
    set_dtype,
)
from pytest_gpumem.models.extras import require
from pytest_gpumem.models.quants import (
    QuantSpec,
    hollow_precision,
    is_bitsandbytes,
)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SHORT_DTYPES = {"half": "float16", "float": "float32"}


def write_model(
    model: ModelSpec, quant: QuantSpec, arguments: Mapping[str, Any], folder: Path
) -> dict[str, Any]:
    """Fill `folder`, and return `arguments` with what vLLM needs to load from it."""
    hub = {name: value for name, value in arguments.items() if name in HUB_OPTIONS}
    remote = {"trust_remote_code": True} if hub.get("trust_remote_code") else {}
    config = load_config(model, **hub)
    arguments = {name: value for name, value in arguments.items() if name not in hub} | remote
    dtype: Any = arguments.get("dtype")
    dtype = _SHORT_DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype

    precision = hollow_precision(config, quant, dtype)
    quantization = precision.quantization
    if quant not in (None, "none") or quantization:
        arguments["dtype"] = precision.dtype
        set_dtype(config, precision.dtype)
    if not config.architectures:  # vLLM chooses its code by this alone
        config.architectures = [type(meta_model(config, precision.dtype, **remote)).__name__]

    bitsandbytes = is_bitsandbytes(quantization) or arguments.get("quantization") == "bitsandbytes"
    if bitsandbytes:
        require("bitsandbytes", "vllm_bnb_plugin", purpose="int8 and 4-bit quantization in vLLM")
    # Its loader for bitsandbytes reads a checkpoint, whatever load_format says.
    arguments.setdefault("load_format", "auto" if bitsandbytes else "dummy")
    # It learns from a checkpoint's tensors which of GPTQ's and AWQ's layers are quantized.
    if bitsandbytes or arguments["load_format"] != "dummy" or (precision.shipped and quant):
        config = load_config(config, **_changed_fields(config, arguments.get("hf_overrides")))
        hollow.write(config, precision, meta_model(config, precision.dtype, **remote), folder)
    else:
        if saved := quantization or precision.shipped:
            config.quantization_config = saved
        config.save_pretrained(folder)
    return {"model": str(folder), "skip_tokenizer_init": "tokenizer" not in arguments, **arguments}


def _changed_fields(config: PreTrainedConfig, overrides: object) -> dict[str, Any]:
    """vLLM would apply these only after the checkpoint had been shaped."""
    fields = overrides.items() if isinstance(overrides, Mapping) else ()
    return {name: size for name, size in fields if isinstance(size, int) and reaches(config, name)}
