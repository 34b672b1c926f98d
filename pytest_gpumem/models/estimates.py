"""What a model should need, in bytes, worked out from its config with no GPU."""

from __future__ import annotations

import functools
import operator
import re
from typing import Any

from pytest_gpumem.models import audit
from pytest_gpumem.models.bitsandbytes_layout import quantized_bytes, quantized_layers
from pytest_gpumem.models.configs import ModelSpec, load_config, meta_model
from pytest_gpumem.models.layouts import shipped_tensors
from pytest_gpumem.models.quants import (
    DtypeSpec,
    Precision,
    QuantSpec,
    check_quant,
    hollow_precision,
    is_bitsandbytes,
    resolve_precision,
)
from pytest_gpumem.startup import patches

_FLOAT = 4
_BITS_IN_CACHE = {"fp8": 8, "int8": 8, "int4": 4, "int2": 2}
_VALUES_PER_GROUP = 64  # in transformers' QuantizedCache, each with a scale and a zero point


def weight_bytes(
    model: ModelSpec, quant: QuantSpec = None, *, dtype: DtypeSpec = None, model_class: Any = None
) -> int:
    """What `load(model, quant)` leaves on the GPUs: parameters, scales and buffers.

    For a format that is shipped quantized, that is its checkpoint's tensors, which a server may
    repack. It warns if much of the model stays unquantized, and names those weights.
    """
    check_quant(quant)
    config = load_config(model)
    precision = hollow_precision(config, quant, dtype)
    skeleton = meta_model(config, precision.dtype, model_class)
    if precision.shipped:
        tensors, saved = shipped_tensors(skeleton, precision.shipped), skeleton.state_dict()
        total = sum(buffer.nbytes for name, buffer in skeleton.named_buffers() if name not in saved)
        sizes = {}
    else:
        tensors = dict(skeleton.named_parameters())  # a tied weight comes once
        total = sum(buffer.nbytes for buffer in skeleton.buffers())
        sizes = _quantized_while_loading(skeleton, precision)
    kept_in_fp32 = [
        re.compile(pattern.replace("*", ".*"))
        for pattern in skeleton._get_dtype_plan(precision.dtype)
    ]
    plain = [(name, tensor) for name, tensor in tensors.items() if name not in sizes]
    total += sum(sizes.values())
    for name, tensor in plain:
        is_widened = tensor.dtype == precision.dtype and any(p.search(name) for p in kept_in_fp32)
        total += tensor.numel() * _FLOAT if is_widened else tensor.nbytes
    if precision.quantization or precision.shipped:
        audit.warn_of_surprises(type(skeleton).__name__, audit.unquantized(plain), total)
    return int(total)


def _quantized_while_loading(skeleton: Any, precision: Precision) -> dict[str, int]:
    """The bytes of each weight that is."""
    quantization: Any = precision.quantization
    if quantization is None or is_bitsandbytes(quantization):
        layers = quantized_layers(skeleton, quantization)
        return {f"{name}.weight": quantized_bytes(layer, quantization) for name, layer in layers}
    if quantization.quant_method != "torchao":
        raise ValueError(
            f"cannot estimate weights under {type(quantization).__name__}; "
            "measure one load with gpumem.profile instead"
        )
    import torch
    from torchao.quantization import quantize_
    from transformers.quantizers import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=False)
    quantizer._process_model_before_weight_loading(skeleton)

    @functools.cache
    def size_of(rows: int, columns: int) -> int:
        layer = torch.nn.Linear(columns, rows, bias=False, dtype=precision.dtype, device="meta")
        patches.NO_CARD_NEEDED.replace(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        try:
            quantize_(layer, quantization.get_apply_tensor_subclass())
        finally:
            patches.NO_CARD_NEEDED.undo()
        return audit.stored_bytes(layer.named_parameters())

    return {
        name: size_of(*weight.shape)
        for name, weight in skeleton.named_parameters()
        if quantizer.param_needs_quantization(skeleton, name)
    }


def kv_cache_bytes(
    model: ModelSpec,
    tokens: int,
    batch: int = 1,
    *,
    dtype: DtypeSpec = None,
    cache_quant: str | None = None,
    latent: bool = False,
) -> int:
    """What transformers' default cache holds while it decodes, after `tokens` tokens.

    The model runs on tensors that have shapes and no data, so grouped, sliding and recurrent layers
    all count as they are. `latent` counts latent attention as servers keep it, compressed.
    `cache_quant` is "fp8", as in a server, or transformers' "int8", "int4" or "int2".
    """
    if cache_quant not in (None, *_BITS_IN_CACHE):
        raise ValueError(f"unknown cache_quant {cache_quant!r}; give {', '.join(_BITS_IN_CACHE)}")
    shape = _count("batch", batch), _count("tokens", tokens)
    config = load_config(model)
    import torch
    from torch.utils._pytree import tree_leaves

    dtype = resolve_precision(config, None, dtype).dtype
    # Choosing experts, looking for padding and skipping a mask would each read the data.
    choices = {"experts_implementation": "batched_mm", "attn_implementation": "eager"}
    skeleton = meta_model(config, dtype, None, **choices).eval()
    text = skeleton.config.get_text_config()
    skeleton.config.pad_token_id = text.pad_token_id = None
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
    total = 0
    for layer in layers:
        held = [t for t in tree_leaves(vars(layer)) if isinstance(t, torch.Tensor) and t.is_meta]
        keys, values = (getattr(layer, name, None) for name in ("keys", "values"))
        total += sum(
            t.untyped_storage().nbytes() for t in held if t is not keys and t is not values
        )
        if keys is None or values is None or not keys.numel():
            continue
        # A sliding layer keeps the whole prompt's storage only until the next token.
        positions = min(shape[1], getattr(layer, "sliding_window", shape[1]))
        width = sum(each.shape[1] * each.shape[3] for each in (keys, values))
        if latent and getattr(text, "kv_lora_rank", None):
            width = text.kv_lora_rank + text.qk_rope_head_dim
        total += _in_cache(shape[0] * positions * width, keys.element_size(), cache_quant)
    return total


def _in_cache(values: int, element_size: int, cache_quant: str | None) -> int:
    if cache_quant is None:
        return values * element_size
    groups = 0 if cache_quant == "fp8" else -(-values // _VALUES_PER_GROUP)
    return values * _BITS_IN_CACHE[cache_quant] // 8 + 2 * groups * element_size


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
