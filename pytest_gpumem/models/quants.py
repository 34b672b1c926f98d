"""From a quantization's name to what `from_pretrained` takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from pytest_gpumem.models import shipped
from pytest_gpumem.models.extras import require
from pytest_gpumem.models.shipped import Shipped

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
# Each quantizes the weights alone. int4's default packing needs a further library, and Hopper.
_TORCHAO: dict[str, tuple[str, dict[str, Any]]] = {
    "torchao-int4": (
        "Int4WeightOnlyConfig",
        {"group_size": 128, "int4_packing_format": "tile_packed_to_4d"},
    ),
    "torchao-int8": ("Int8WeightOnlyConfig", {}),
    "torchao-fp8": ("Float8WeightOnlyConfig", {}),
}

QUANTS = (*_FLOATS, *_BITSANDBYTES, *shipped.NAMES, *_TORCHAO)


class Precision(NamedTuple):
    dtype: torch.dtype  # of the activations, and of the weights that are not quantized
    quantization: QuantizationConfigMixin | None = None
    """What is applied while loading."""
    shipped: Shipped | None = None
    """How the checkpoint is quantized already."""


def check_quant(quant: QuantSpec) -> None:
    """Refuse an unknown quantization before anything is imported or downloaded."""
    if not (quant in (None, "none", *QUANTS) or hasattr(quant, "quant_method")):
        raise ValueError(
            f"unknown quantization {quant!r}; give one of {', '.join(QUANTS)}, "
            "a transformers quantization config, or None for the model's own dtype"
        )


def resolve_precision(config: PreTrainedConfig, quant: QuantSpec, dtype: DtypeSpec) -> Precision:
    """For a checkpoint that exists, and so is either quantized or not."""
    import torch
    from transformers import BitsAndBytesConfig

    check_quant(quant)
    chosen = None if dtype in (None, "auto") else _float_dtype(dtype)
    own = _float_dtype(config.dtype or config.get_text_config().dtype or torch.float32)
    saved = saved_quantization(config)
    if not isinstance(quant, str) or quant == "none":
        return Precision(chosen or own, None if quant == "none" else quant, saved)
    if saved or quant in shipped.NAMES:
        _require_the_same(saved, quant)
    if quant in _FLOATS:
        if chosen not in (None, _float_dtype(quant)):
            raise ValueError(f"quant={quant!r} contradicts dtype={dtype!r}; give only one")
        return Precision(_float_dtype(quant))
    if quant in shipped.NAMES:
        return Precision(chosen or own, shipped=saved)
    if quant in _TORCHAO:
        return Precision(chosen or torch.bfloat16, _torchao(quant))  # which its kernels take
    # bitsandbytes' int8 kernels take only fp16, and would copy any other input.
    chosen = chosen or torch.float16
    return Precision(
        chosen, BitsAndBytesConfig(**_BITSANDBYTES[quant], bnb_4bit_compute_dtype=chosen)
    )


def saved_quantization(config: PreTrainedConfig) -> Shipped | None:
    saved = getattr(config, "quantization_config", None)
    return saved if saved is None or isinstance(saved, dict) else saved.to_dict()


def _torchao(quant: str) -> QuantizationConfigMixin:
    require("torchao", purpose=quant)
    import torchao.quantization
    from transformers import TorchAoConfig

    name, options = _TORCHAO[quant]
    return TorchAoConfig(getattr(torchao.quantization, name)(**options))


def _require_the_same(saved: Shipped | None, quant: str) -> None:
    """transformers would only warn, and its figures would be filed under the wrong name."""
    if saved is None:
        raise ValueError(
            f"{quant} names a checkpoint that is already quantized, and this one is not; "
            f"give such a checkpoint, or pass weights=False for zeros in {quant}"
        )
    wanted = _BITSANDBYTES.get(quant, {})
    if "load_in_4bit" in wanted:
        wanted = {"bnb_4bit_use_double_quant": False, **wanted}
    is_same = all(saved.get(name, False) == value for name, value in wanted.items())
    if not (is_same if wanted else shipped.name_of(saved) == quant):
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


def hollow_precision(config: PreTrainedConfig, quant: QuantSpec, dtype: DtypeSpec) -> Precision:
    """Like `resolve_precision`, for work from shapes alone, which can take any form.

    The config's own quantization is moved into the result, unless `quant` names another.
    """
    import torch
    from transformers import BitsAndBytesConfig

    check_quant(quant)
    saved = saved_quantization(config)
    vars(config).pop("quantization_config", None)
    if quant in shipped.NAMES and not (saved and shipped.name_of(saved) == quant):
        saved = shipped.shipped_as(str(quant), config.model_type)
    elif quant not in (None, "none", *shipped.NAMES):
        saved = None
    if saved is None:
        return resolve_precision(config, quant, dtype)
    if shipped.method_of(saved) == "bitsandbytes":
        return resolve_precision(config, BitsAndBytesConfig.from_dict(saved), dtype)
    precision = resolve_precision(config, None, dtype)
    if precision.dtype == torch.float32 and dtype in (None, "auto"):  # as nobody ships them
        precision = Precision(torch.bfloat16)
    return precision._replace(shipped=dict(saved))


def name_of(quant: QuantSpec, precision: Precision) -> str:
    if isinstance(quant, str) and quant != "none":
        return quant
    if precision.shipped:
        return shipped.name_of(precision.shipped)
    return shipped.method_of({"quant_method": getattr(precision.quantization, "quant_method", "")})


def is_bitsandbytes(quantization: QuantizationConfigMixin | None) -> bool:
    return getattr(quantization, "quant_method", None) == "bitsandbytes"
