"""What a model should need, in bytes, worked out from its config with no GPU."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_gpumem.models.configs import ModelSpec, load_config, meta_model
from pytest_gpumem.models.quants import (
    DtypeSpec,
    QuantSpec,
    check_quant,
    plain_precision,
    resolve_precision,
)

if TYPE_CHECKING:
    import torch
    from transformers import BitsAndBytesConfig, PreTrainedModel

_FLOAT = 4  # bitsandbytes keeps its scales and tables in fp32
_BLOCK = 64  # 4-bit weights that share a scale
_NESTED_BLOCK = 256  # 8-bit scales that share a scale, under double quantization


def weight_bytes(
    model: ModelSpec, quant: QuantSpec = None, *, dtype: DtypeSpec = None, model_class: Any = None
) -> int:
    """What `load(model, quant)` leaves on the GPUs: parameters, scales and buffers."""
    check_quant(quant)
    config = load_config(model)
    dtype, quantization = plain_precision(config, quant, dtype)
    if quantization is not None and quantization.quant_method != "bitsandbytes":
        raise ValueError(
            f"cannot estimate weights under {type(quantization).__name__}, only under "
            "bitsandbytes; measure one load with gpumem.profile instead"
        )
    skeleton = meta_model(config, dtype, model_class)
    quantized = dict(_quantized_weights(skeleton, quantization)) if quantization else {}
    kept_in_fp32 = [
        re.compile(pattern.replace("*", ".*")) for pattern in skeleton._get_dtype_plan(dtype)
    ]

    total = sum(buffer.nbytes for buffer in skeleton.buffers())
    for name, parameter in skeleton.named_parameters():  # a tied weight comes once
        if name in quantized:
            total += quantized[name]
        elif any(pattern.search(name) for pattern in kept_in_fp32):
            total += parameter.numel() * _FLOAT
        else:
            total += parameter.nbytes
    return int(total)


def _quantized_weights(
    model: PreTrainedModel, quantization: BitsAndBytesConfig
) -> Iterator[tuple[str, int]]:
    """The name and size of each weight that transformers hands to bitsandbytes."""
    import torch
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    skipped = HfQuantizer.get_modules_to_not_convert(
        model, quantization.llm_int8_skip_modules, model._keep_in_fp32_modules
    )
    for name, module in model.named_modules():
        linear = type(module) is torch.nn.Linear
        if (linear or isinstance(module, Conv1D)) and should_convert_module(name, skipped):
            rows = module.out_features if linear else module.nf
            yield f"{name}.weight", _quantized_size(module.weight, rows, quantization)


def _quantized_size(weight: torch.Tensor, rows: int, quantization: BitsAndBytesConfig) -> int:
    count = weight.numel()
    if quantization.load_in_8bit:
        return weight.nbytes if quantization.llm_int8_has_fp16_weight else count + rows * _FLOAT
    packed_and_table = _blocks(count, 2) + 16 * _FLOAT
    scales = _blocks(count, _BLOCK)
    if not quantization.bnb_4bit_use_double_quant:
        return packed_and_table + scales * _FLOAT
    # One byte a scale, then their own scales, a table of 256 values and an offset.
    return packed_and_table + scales + (_blocks(scales, _NESTED_BLOCK) + 256 + 1) * _FLOAT


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def kv_cache_bytes(
    model: ModelSpec, tokens: int, batch: int = 1, *, dtype: DtypeSpec = None
) -> int:
    """What transformers' default cache holds after a prompt of `tokens` tokens.

    The model runs on tensors that have shapes and no data, so grouped, latent and recurrent
    layers all count as they are.
    """
    shape = _count("batch", batch), _count("tokens", tokens)
    config = load_config(model)
    import torch
    from torch.utils._pytree import tree_leaves

    dtype = resolve_precision(config, None, dtype).dtype
    # Choosing experts, looking for padding and skipping a mask would each read the data.
    choices = {"experts_implementation": "batched_mm", "attn_implementation": "eager"}
    skeleton = meta_model(config, dtype, None, **choices).eval()
    skeleton.config.pad_token_id = None
    if 0 in shape:
        return 0
    try:
        with torch.no_grad():
            prompt = torch.zeros(shape, dtype=torch.long, device="meta")
            layers = _cache_in(skeleton(input_ids=prompt, use_cache=True)).layers
    except Exception as error:  # each architecture has its own way to need data or more inputs
        raise ValueError(
            f"cannot work out the cache of {type(skeleton).__name__} from its shapes ({error}); "
            "measure one pass with gpumem.profile instead"
        ) from error
    held = tree_leaves([vars(layer) for layer in layers])
    return sum(
        tensor.untyped_storage().nbytes()
        for tensor in held
        if isinstance(tensor, torch.Tensor) and tensor.is_meta
    )


def _cache_in(output: Any) -> Any:
    """Found by its type, since its name differs between models and versions of transformers."""
    from transformers import Cache

    for value in output.values():
        if isinstance(value, Cache):
            return value
    raise ValueError("it returns none")


def logits_bytes(model: ModelSpec, tokens: int, batch: int = 1, *, dtype: DtypeSpec = None) -> int:
    """One score for every word of the vocabulary, at each of `tokens` positions."""
    positions = _count("batch", batch) * _count("tokens", tokens)
    config = load_config(model)
    vocabulary = getattr(config.get_text_config(decoder=True), "vocab_size", None)
    if vocabulary is None:
        raise ValueError(f"{type(config).__name__} has no vocabulary, so it gives no logits")
    return positions * int(vocabulary) * resolve_precision(config, None, dtype).dtype.itemsize


def _count(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"{name} must be a whole number, 0 or more, not {value!r}")
    return operator.index(value)
