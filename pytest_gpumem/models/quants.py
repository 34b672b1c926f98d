"""From a quantization's name to what `from_pretrained` takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig
    from transformers.utils.quantization_config import QuantizationConfigMixin

QuantSpec: TypeAlias = "str | QuantizationConfigMixin | None"
DtypeSpec: TypeAlias = "str | torch.dtype | None"

_FLOATS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_BITSANDBYTES: dict[str, dict[str, Any]] = {
    "int8": {"load_in_8bit": True},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "nf4-double": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
}
QUANTS = (*_FLOATS, *_BITSANDBYTES)


class Precision(NamedTuple):
    dtype: torch.dtype  # of the activations, and of the weights that are not quantized
    quantization: QuantizationConfigMixin | None


def check_quant(quant: QuantSpec) -> None:
    """Refuse an unknown quantization before anything is imported or downloaded."""
    if not (quant in (None, "none", *QUANTS) or hasattr(quant, "quant_method")):
        raise ValueError(
            f"unknown quantization {quant!r}; give one of {', '.join(QUANTS)}, "
            "a transformers quantization config, or None for the model's own dtype"
        )


def resolve_precision(config: PreTrainedConfig, quant: QuantSpec, dtype: DtypeSpec) -> Precision:
    import torch
    from transformers import BitsAndBytesConfig

    check_quant(quant)
    chosen = None if dtype in (None, "auto") else _float_dtype(dtype)
    if not isinstance(quant, str) or quant == "none":
        own = _float_dtype(config.dtype or torch.float32)
        return Precision(chosen or own, None if quant == "none" else quant)
    if quant in _FLOATS:
        if chosen not in (None, _float_dtype(quant)):
            raise ValueError(f"quant={quant!r} contradicts dtype={dtype!r}; give only one")
        return Precision(_float_dtype(quant), None)
    _refuse_another_quantization(config, quant)
    # bitsandbytes' int8 kernels take only fp16, and would copy any other input.
    chosen = chosen or torch.float16
    return Precision(
        chosen, BitsAndBytesConfig(**_BITSANDBYTES[quant], bnb_4bit_compute_dtype=chosen)
    )


def _refuse_another_quantization(config: PreTrainedConfig, quant: str) -> None:
    """transformers would only warn, and its figures would be filed under the wrong name."""
    if (saved := getattr(config, "quantization_config", None)) is None:
        return
    fields = saved if isinstance(saved, dict) else saved.to_dict()
    wanted = _BITSANDBYTES[quant]
    if "load_in_4bit" in wanted:
        wanted = {"bnb_4bit_use_double_quant": False, **wanted}
    if any(fields.get(name, False) != value for name, value in wanted.items()):
        raise ValueError(
            f"this checkpoint is already quantized, and not as {quant}; leave out quant= to load "
            f"it as it is, or pass weights=False for zeros in {quant}"
        )


def _float_dtype(dtype: DtypeSpec) -> torch.dtype:
    import torch

    found = getattr(torch, _FLOATS.get(dtype, dtype), None) if isinstance(dtype, str) else dtype
    if not (isinstance(found, torch.dtype) and found.is_floating_point):
        raise ValueError(
            f"unknown dtype {dtype!r}; give {', '.join(_FLOATS)} or a floating-point torch.dtype"
        )
    return found


def plain_precision(config: PreTrainedConfig, quant: QuantSpec, dtype: DtypeSpec) -> Precision:
    """Like `resolve_precision`, for work from shapes alone, which describe unquantized weights.

    An explicit `quant` replaces the config's own quantization, which is removed from `config`.
    """
    if getattr(config, "quantization_config", None) is not None:
        if quant in (None, "none"):
            raise ValueError(
                "this config describes a checkpoint that is already quantized, and shapes do not "
                "give its layout; load its real weights, or pass quant= to start from plain ones"
            )
        del config.quantization_config
    return resolve_precision(config, quant, dtype)


def bitsandbytes_precision(
    config: PreTrainedConfig, quant: QuantSpec, dtype: DtypeSpec, purpose: str
) -> Precision:
    """Like `plain_precision`, for work that must know how each quantized weight is laid out."""
    precision = plain_precision(config, quant, dtype)
    if precision.quantization and not is_bitsandbytes(precision.quantization):
        raise ValueError(
            f"cannot {purpose} under {type(precision.quantization).__name__}, only under "
            "bitsandbytes; measure one load with gpumem.profile instead"
        )
    return precision


def is_bitsandbytes(quantization: QuantizationConfigMixin | None) -> bool:
    return getattr(quantization, "quant_method", None) == "bitsandbytes"
