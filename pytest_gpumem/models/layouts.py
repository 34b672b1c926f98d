"""The tensors of a checkpoint that is shipped quantized, worked out on the meta device."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pytest_gpumem.models.extras import require
from pytest_gpumem.models.shipped import Shipped, method_of, name_of

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

Tensors = dict[str, "torch.Tensor"]

_BESIDE_THE_LANGUAGE_MODEL = re.compile(r"vision|visual|projector|audio_tower")
_VALUES_PER_SCALE, _BYTES_PER_SCALE = 32, 16  # in MXFP4


def plain_tensors(model: PreTrainedModel, further: Tensors | None = None) -> Tensors:
    """What `save_pretrained` would write, with `further` tensors in place of the model's."""
    # transformers unties two weights, or loads both, if the checkpoint holds both.
    tied = model.all_tied_weights_keys
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    return _as_saved(model, state | (further or {}))


def shipped_tensors(model: PreTrainedModel, shipped: Shipped) -> Tensors:
    """The same once quantized. `model` is on the meta device, and may be changed.

    If `shipped` does not say which layers stay as they are, it gains the list that publishers give.
    """
    method = method_of(shipped)
    if method == "mxfp4":
        return _with_packed_experts(plain_tensors(model))
    if method not in _PARTS:
        raise ValueError(
            f"this config describes a checkpoint that is quantized by {method}, whose layout is "
            "not known here; load its real weights, or pass quant= to start from plain ones"
        )
    if method == "compressed-tensors":
        require("compressed_tensors", purpose="a checkpoint in that format")
        _split_experts(model)
    tensors, linear = plain_tensors(model), _linear_layers(model)
    skip_key = "ignore" if method == "compressed-tensors" else "modules_to_not_convert"
    if shipped.get(skip_key) is None:
        if any(tensor.ndim == 3 and "experts" in name for name, tensor in tensors.items()):
            raise ValueError(
                f"{model.config.model_type} saves its experts fused, and their layout in "
                f"{name_of(shipped)} is not known here; load a published checkpoint's weights"
            )
        shipped[skip_key] = _usually_skipped(model, tensors, linear, shipped)
    text = json.dumps({**shipped, skip_key: None}, default=str)
    choose = _chooser(shipped, shipped[skip_key])
    for name in linear:
        if (scheme := choose(name)) is not None:
            weight = tensors.pop(f"{name}.weight")
            parts = _cached_parts(text, scheme, *weight.shape, weight.dtype)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return tensors


def _as_saved(model: PreTrainedModel, state: Tensors) -> Tensors:
    from transformers.core_model_loading import revert_weight_conversion

    # Experts are saved one by one and merged on the GPU, which shows in the load's peak.
    return dict(revert_weight_conversion(model, state))


def _split_experts(model: Any) -> None:
    """As transformers does for this format, where a model keeps its experts fused even on disk."""
    import torch
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    for name, module in list(model.named_modules()):
        patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
        if patch and "compressed-tensors" in patch["quantization_methods"]:
            with torch.device("meta"):
                experts = patch["module_name"](model.config.get_text_config())
            model.set_submodule(name, experts.to(model.dtype))


def _linear_layers(model: PreTrainedModel) -> list[str]:
    """By their names in the checkpoint, where each expert has layers of its own."""
    import torch

    weights = {
        name: tensor
        for name, tensor in model.named_parameters()
        if type(model.get_submodule(name.rpartition(".")[0])) is torch.nn.Linear
        or (tensor.ndim == 3 and "experts" in name)
    }
    saved = _as_saved(model, {name: tensor.data for name, tensor in weights.items()}).items()
    return [n.removesuffix(".weight") for n, t in saved if t.ndim == 2 and n.endswith(".weight")]


def _usually_skipped(
    model: Any, tensors: Tensors, linear: list[str], shipped: Shipped
) -> list[str]:
    """The output layer, routers, vision towers, and what does not divide into whole groups.

    vLLM knows a layer by its name in the checkpoint and transformers by its own, so both are given.
    """
    group_size, output = _group_size(shipped), model.get_output_embeddings()
    own = {name: module for name, module in model.named_modules() if name}
    outputs = {name.rpartition(".")[2] for name, module in own.items() if module is output}

    def is_skipped(name: str, columns: int) -> bool:
        is_output = name.rpartition(".")[2] in outputs
        return bool(is_output or _BESIDE_THE_LANGUAGE_MODEL.search(name) or columns % group_size)

    matrices = {
        name.removesuffix(".weight"): tensor
        for name, tensor in tensors.items()
        if tensor.ndim == 2 and name.endswith(".weight")
    }
    quantized = {name for name in linear if not is_skipped(name, matrices[name].shape[1])}
    by_transformers = {
        name
        for name, module in own.items()
        if hasattr(module, "in_features")
        and (is_skipped(name, module.in_features) or type(module).__name__ != "Linear")
    }
    return sorted((matrices.keys() - quantized) | by_transformers)


def _group_size(shipped: Shipped) -> int:
    schemes = [group["weights"] for group in shipped.get("config_groups", {}).values()]
    return max(max(each.get("group_size") or 1, 1) for each in (shipped, *schemes))


def _chooser(shipped: Shipped, skipped: list[str]) -> Callable[[str], str | None]:
    """Gives the name of a layer's scheme, or None if it is skipped. Most formats have only one."""
    if method_of(shipped) != "compressed-tensors":
        # A whole name, or part of one, with * for any number.
        parts = (re.escape(name).replace(r"\*", r"\d+") for name in [*skipped, "lm_head"])
        is_skipped = re.compile(rf"(^|\.)({'|'.join(parts)})(\.|$)").search
        return lambda name: None if is_skipped(name) else ""

    def matcher(targets: list[str]) -> Callable[[str], object]:
        parts = (t[3:] if t.startswith("re:") else f"{re.escape(t)}$" for t in targets)
        return (
            (lambda _: True) if "Linear" in targets else re.compile("|".join(parts) or "$^").match
        )

    ignored = matcher(skipped)
    groups = {name: matcher(group["targets"]) for name, group in shipped["config_groups"].items()}
    return lambda name: (
        None if ignored(name) else next((group for group in groups if groups[group](name)), None)
    )


@functools.lru_cache(maxsize=256)
def _cached_parts(text: str, scheme: str, rows: int, columns: int, dtype: torch.dtype) -> Tensors:
    """A large mixture of experts has tens of thousands of layers, in a few shapes."""
    import torch

    shipped = json.loads(text)
    if scheme:
        shipped["config_groups"] = {scheme: shipped["config_groups"][scheme]}
        # As it is imported it makes tables, which must not be on the meta device.
        importlib.import_module("compressed_tensors.compressors")
    # compressed-tensors draws a progress bar for each layer.
    with torch.device("meta"), contextlib.redirect_stderr(io.StringIO()):
        return _PARTS[method_of(shipped)](shipped, rows, columns, dtype)


def _of_compressed_tensors(shipped: Shipped, rows: int, columns: int, dtype: Any) -> Tensors:
    import torch
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    groups = {name: g | {"targets": ["Linear"]} for name, g in shipped["config_groups"].items()}
    given: Shipped = {k: shipped[k] for k in ("format", "quantization_status") if k in shipped}
    config = QuantizationConfig.model_validate({**given, "config_groups": groups})
    model = torch.nn.Sequential(torch.nn.Linear(columns, rows, bias=False, dtype=dtype))
    apply_quantization_config(model, config, run_compressed=False)
    ModelCompressor(quantization_config=config).compress_model(model)
    parts = {name: tensor.data for name, tensor in model[0].state_dict().items()}
    if "weight_shape" in parts:  # whose values are read
        parts["weight_shape"] = torch.tensor([rows, columns], device="cpu")
    return parts


def _of_fp8(shipped: Shipped, rows: int, columns: int, _: Any) -> Tensors:
    from transformers.integrations.finegrained_fp8 import FP8Linear

    block, scheme = shipped.get("weight_block_size"), shipped.get("activation_scheme", "dynamic")
    layer = FP8Linear(columns, rows, block_size=block, activation_scheme=scheme)
    return {name: tensor.data for name, tensor in layer.state_dict().items()}


def _of_awq(shipped: Shipped, rows: int, columns: int, dtype: Any) -> Tensors:
    """AutoAWQ's "gemm" form, which packs along the outputs."""
    import torch

    if (version := str(shipped.get("version", "gemm")).lower()) != "gemm":
        raise ValueError(f"the layout of AWQ's {version} version is not known here, only gemm's")
    words, groups = _words(rows, shipped), _groups(columns, shipped)
    return {
        "qweight": torch.empty(columns, words, dtype=torch.int32),
        "qzeros": torch.empty(groups, words, dtype=torch.int32),
        "scales": torch.empty(groups, rows, dtype=dtype),
    }


def _of_gptq(shipped: Shipped, rows: int, columns: int, dtype: Any) -> Tensors:
    """AutoGPTQ's form, which packs the weights along the inputs."""
    import torch

    groups = _groups(columns, shipped)
    return {
        "qweight": torch.empty(_words(columns, shipped), rows, dtype=torch.int32),
        "qzeros": torch.empty(groups, _words(rows, shipped), dtype=torch.int32),
        "scales": torch.empty(groups, rows, dtype=dtype),
        "g_idx": torch.empty(columns, dtype=torch.int32),
    }


def _words(values: int, shipped: Shipped) -> int:
    return -(-values * int(shipped["bits"]) // 32)


def _groups(columns: int, shipped: Shipped) -> int:
    size = int(shipped.get("group_size", -1))
    return -(-columns // size) if size > 0 else 1


def _with_packed_experts(tensors: Tensors) -> Tensors:
    """gpt-oss's form. transformers builds these only after it has fetched a kernel from the hub."""
    import torch

    for name in [n for n in tensors if n.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        scales = experts, outputs, inputs // _VALUES_PER_SCALE
        for part, shape in (("scales", scales), ("blocks", (*scales, _BYTES_PER_SCALE))):
            tensors[f"{name}_{part}"] = torch.empty(shape, dtype=torch.uint8, device="meta")
    return tensors


_PARTS: dict[str, Callable[[Shipped, int, int, Any], Tensors]] = {
    "compressed-tensors": _of_compressed_tensors,
    "fp8": _of_fp8,
    "awq": _of_awq,
    "gptq": _of_gptq,
}
