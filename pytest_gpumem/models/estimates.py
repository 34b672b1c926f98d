"""What a model should need, in bytes, worked out from its config with no GPU."""

from __future__ import annotations

import operator
import re
from typing import Any

from pytest_gpumem.models.configs import ModelSpec, load_config, meta_model
from pytest_gpumem.models.quantized import (
    quantized_bytes,
    quantized_layers,
    warn_of_unquantized_weights,
)
from pytest_gpumem.models.quants import (
    DtypeSpec,
    QuantSpec,
    bitsandbytes_precision,
    check_quant,
    resolve_precision,
)

_FLOAT = 4


def weight_bytes(
    model: ModelSpec, quant: QuantSpec = None, *, dtype: DtypeSpec = None, model_class: Any = None
) -> int:
    """What `load(model, quant)` leaves on the GPUs: parameters, scales and buffers.

    It warns if much of that is in weights which bitsandbytes cannot quantize, and names them.
    """
    check_quant(quant)
    config = load_config(model)
    dtype, quantization = bitsandbytes_precision(config, quant, dtype, "estimate weights")
    skeleton = meta_model(config, dtype, model_class)
    quantized = {
        f"{name}.weight": quantized_bytes(layer, quantization)
        for name, layer in quantized_layers(skeleton, quantization)
    }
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
    if quantization:
        warn_of_unquantized_weights(skeleton, total)
    return int(total)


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
