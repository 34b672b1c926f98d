"""Which weights bitsandbytes quantizes, and into what, worked out from their shapes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from transformers import BitsAndBytesConfig, PreTrainedModel

_BLOCK = 64  # 4-bit weights that share a scale
_NESTED_BLOCK = 256  # 8-bit scales that share a scale, under double quantization
_NESTED_OFFSET_BYTES = 4  # a tensor on the card, and a number in the checkpoint


def quantized_layers(
    model: PreTrainedModel, quantization: BitsAndBytesConfig | None
) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each layer that transformers hands to bitsandbytes, by name."""
    if quantization is None:
        return
    from transformers.quantizers import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    skipped = HfQuantizer.get_modules_to_not_convert(
        model, quantization.llm_int8_skip_modules, model._keep_in_fp32_modules
    )
    for name, module in model.named_modules():
        if _can_be_quantized(module) and should_convert_module(name, skipped):
            yield name, module


def quantized_bytes(layer: torch.nn.Module, quantization: BitsAndBytesConfig) -> int:
    """What the layer's weight takes on the card."""
    nested = quantization.load_in_4bit and quantization.bnb_4bit_use_double_quant
    parts = _parts(layer, quantization).values()
    return sum(part.nbytes for part in parts) + (_NESTED_OFFSET_BYTES if nested else 0)


def saved_quantized(
    layer: torch.nn.Module, quantization: BitsAndBytesConfig
) -> dict[str, torch.Tensor]:
    """What a checkpoint has for the layer's weight. Only what describes it has data, as bytes."""
    import torch

    parts = _parts(layer, quantization)
    if quantization.load_in_8bit:
        if "SCB" in parts:
            parts["weight_format"] = torch.empty((), dtype=torch.uint8, device="meta")
        return parts
    weight = _matrix(layer)
    state = {
        "quant_type": quantization.bnb_4bit_quant_type,
        "blocksize": _BLOCK,
        "dtype": str(weight.dtype).removeprefix("torch."),
        "shape": weight.shape,
    }
    if quantization.bnb_4bit_use_double_quant:
        state |= {
            "nested_blocksize": _NESTED_BLOCK,
            "nested_dtype": "float32",
            "nested_offset": 0.0,
        }
    text = json.dumps(state).encode()
    text += b" " * (-len(text) % 8)  # so that whatever follows it in the file is aligned
    name = f"weight.quant_state.bitsandbytes__{quantization.bnb_4bit_quant_type}"
    return {**parts, name: torch.tensor(list(text), dtype=torch.uint8, device="cpu")}


def _can_be_quantized(module: torch.nn.Module) -> bool:
    import torch
    from transformers.pytorch_utils import Conv1D

    return type(module) is torch.nn.Linear or isinstance(module, Conv1D)


def _matrix(layer: Any) -> torch.Tensor:
    """The weight with one row for each output. GPT-2's Conv1D keeps it transposed."""
    weight: torch.Tensor = layer.weight.T if hasattr(layer, "nf") else layer.weight
    return weight


def _parts(layer: torch.nn.Module, quantization: BitsAndBytesConfig) -> dict[str, torch.Tensor]:
    import torch

    def part(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    weight = _matrix(layer)
    if quantization.load_in_8bit:
        if quantization.llm_int8_has_fp16_weight:
            return {"weight": weight}
        return {"weight": part(torch.int8, *weight.shape), "SCB": part(torch.float32, len(weight))}
    storage, scales = quantization.bnb_4bit_quant_storage, _blocks(weight.numel(), _BLOCK)
    packed = {
        "weight": part(storage, _blocks(weight.numel(), 2 * storage.itemsize), 1),
        "weight.quant_map": part(torch.float32, 16),
    }
    if not quantization.bnb_4bit_use_double_quant:
        return {**packed, "weight.absmax": part(torch.float32, scales)}
    return {
        **packed,
        "weight.absmax": part(torch.uint8, scales),
        "weight.nested_absmax": part(torch.float32, _blocks(scales, _NESTED_BLOCK)),
        "weight.nested_quant_map": part(torch.float32, 256),
    }


def _blocks(count: int, size: int) -> int:
    return -(-count // size)
