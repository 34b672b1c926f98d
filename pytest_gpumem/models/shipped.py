"""The formats in which publishers ship quantized checkpoints, as their config.json has them."""

from __future__ import annotations

import copy
from typing import Any

Shipped = dict[str, Any]
"""A checkpoint's `quantization_config`."""

_FOR_EACH_TOKEN = {"strategy": "token", "dynamic": True}


def _compressed(layout: str, weights: Shipped, activations: Shipped | None = None) -> Shipped:
    group = {
        "targets": ["Linear"],
        "weights": {"symmetric": True, "dynamic": False, **weights},
        "input_activations": activations and {"symmetric": True, **weights, **activations},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


_FORMATS: dict[str, Shipped] = {
    "fp8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
    },
    "fp8-dynamic": _compressed(
        "float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}, _FOR_EACH_TOKEN
    ),
    "awq": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 128,
        "version": "gemm",
        "zero_point": True,
    },
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "w4a16": _compressed(
        "pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    ),
    "w8a8": _compressed(
        "int-quantized", {"num_bits": 8, "type": "int", "strategy": "channel"}, _FOR_EACH_TOKEN
    ),
    "mxfp4": _compressed(
        "mxfp4-pack-quantized",
        {
            "num_bits": 4,
            "type": "float",
            "strategy": "group",
            "group_size": 32,
            "scale_dtype": "torch.uint8",
        },
    ),
    "nvfp4": _compressed(
        "nvfp4-pack-quantized",
        {
            "num_bits": 4,
            "type": "float",
            "strategy": "tensor_group",
            "group_size": 16,
            "scale_dtype": "torch.float8_e4m3fn",
        },
        {"dynamic": "local"},
    ),
}
_OF_GPT_OSS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
NAMES = tuple(_FORMATS)


def shipped_as(quant: str, model_type: str) -> Shipped:
    """gpt-oss has a form of MXFP4 all its own, for its experts alone."""
    is_its_own = (quant, model_type) == ("mxfp4", "gpt_oss")
    return copy.deepcopy(_OF_GPT_OSS if is_its_own else _FORMATS[quant])


def method_of(shipped: Shipped) -> str:
    method = shipped.get("quant_method")
    return str(getattr(method, "value", method))


def name_of(shipped: Shipped) -> str:
    """Ours if it has one, whatever its groups' size. Otherwise that of its method."""
    method = method_of(shipped)
    if method in ("awq", "gptq") and shipped.get("bits") != 4:
        return f"{method} in {shipped.get('bits')} bits"
    if method != "compressed-tensors":
        return method
    alike = (name for name in NAMES if _kinds(_FORMATS[name]) == _kinds(shipped))
    return next(alike, method)


def _kinds(shipped: Shipped) -> set[tuple[object, ...]]:
    def kind(group: Shipped) -> tuple[object, ...]:
        weights = group.get("weights") or {}
        has_two_scales = weights.get("strategy") == "tensor_group"
        is_dynamic = (group.get("input_activations") or {}).get("dynamic") is True
        is_byte = weights.get("num_bits") == 8
        return weights.get("type"), weights.get("num_bits"), has_two_scales, is_byte and is_dynamic

    return set(map(kind, (shipped.get("config_groups") or {}).values()))
