"""The folder from which an engine loads a model that has no weights."""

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
from pytest_gpumem.models.quants import QuantSpec, hollow_precision, is_bitsandbytes

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SHORT_DTYPES = {"half": "float16", "float": "float32"}


def write_model(
    model: ModelSpec,
    quant: QuantSpec,
    arguments: Mapping[str, Any],
    folder: Path,
    overrides: object,
) -> tuple[PreTrainedConfig, dict[str, Any], bool]:
    """Fill `folder`. Return its config, `arguments` with what an engine needs to load from it,
    and whether that takes bitsandbytes. `overrides` are the engine's own changes to the config."""
    hub = {name: value for name, value in arguments.items() if name in HUB_OPTIONS}
    remote = {"trust_remote_code": True} if hub.get("trust_remote_code") else {}
    config = load_config(model, **hub)
    arguments = {name: value for name, value in arguments.items() if name not in hub} | remote
    dtype: Any = arguments.get("dtype")
    dtype = _SHORT_DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype

    _keep_taps_inside(config)
    precision = hollow_precision(config, quant, dtype)
    quantization = precision.quantization
    if quant not in (None, "none") or quantization:
        arguments["dtype"] = precision.dtype
        set_dtype(config, precision.dtype)
    if not config.architectures:  # an engine chooses its code by this alone
        config.architectures = [type(meta_model(config, precision.dtype, **remote)).__name__]

    bitsandbytes = is_bitsandbytes(quantization) or arguments.get("quantization") == "bitsandbytes"
    # The loader for bitsandbytes reads a checkpoint, whatever load_format says.
    arguments.setdefault("load_format", "auto" if bitsandbytes else "dummy")
    # vLLM learns from a checkpoint's tensors which of GPTQ's and AWQ's layers are quantized.
    if bitsandbytes or arguments["load_format"] != "dummy" or (precision.shipped and quant):
        config = load_config(config, **_changed_fields(config, overrides))
        hollow.write(config, precision, meta_model(config, precision.dtype, **remote), folder)
    else:
        if saved := quantization or precision.shipped:
            config.quantization_config = saved
        config.save_pretrained(folder)
    return config, arguments, bitsandbytes


def served_name(model: ModelSpec) -> str:
    return model if isinstance(model, str) else "model"


def _changed_fields(config: PreTrainedConfig, overrides: object) -> dict[str, Any]:
    """An engine would apply these only after the checkpoint had been shaped."""
    fields = overrides.items() if isinstance(overrides, Mapping) else ()
    return {name: size for name, size in fields if isinstance(size, int) and reaches(config, name)}


def _keep_taps_inside(config: PreTrainedConfig) -> None:
    """Qwen3-VL takes features from certain vision layers, which a shortened model may lack."""
    vision = getattr(config, "vision_config", None)
    taps = getattr(vision, "deepstack_visual_indexes", None)
    if vision and taps and max(taps) >= vision.depth:
        vision.deepstack_visual_indexes = list(range(min(len(taps), vision.depth)))
