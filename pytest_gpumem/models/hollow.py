"""Checkpoints of the right shapes whose data is a hole in a sparse file: every weight is zero."""

from __future__ import annotations

import json
import os
import struct
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpumem.data.sizes import GiB, Size, parse_size
from pytest_gpumem.models.bitsandbytes_layout import quantized_layers, saved_quantized
from pytest_gpumem.models.configs import ModelSpec, load_config, meta_model, set_dtype
from pytest_gpumem.models.layouts import Tensors, plain_tensors, shipped_tensors
from pytest_gpumem.models.quants import (
    DtypeSpec,
    Precision,
    QuantSpec,
    hollow_precision,
    is_bitsandbytes,
)

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedModel

_SAFETENSORS_DTYPES = {
    "torch.float64": "F64",
    "torch.float32": "F32",
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.float8_e8m0fnu": "F8_E8M0",
    "torch.int64": "I64",
    "torch.int32": "I32",
    "torch.int16": "I16",
    "torch.int8": "I8",
    "torch.uint8": "U8",
    "torch.bool": "BOOL",
}


def write_hollow_checkpoint(
    model: ModelSpec,
    folder: str | os.PathLike[str],
    *,
    quant: QuantSpec = None,
    dtype: DtypeSpec = None,
    model_class: Any = None,
    shard_size: Size = 2 * GiB,
    **options: Any,
) -> Path:
    """Write a checkpoint that `from_pretrained` reads, and that takes almost no disk.

    `folder` must be new or empty. Shards stay small because Linux refuses to map one file larger
    than RAM. With a `quant` other than a dtype, it is saved as already quantized. `options` go to
    `load_config`.
    """
    folder, limit = Path(folder), parse_size(shard_size)
    if folder.is_dir() and any(folder.iterdir()):
        raise FileExistsError(
            f"{folder} is not empty, and zeros must not replace real weights; give a new folder"
        )
    config = load_config(model, **options)
    precision = hollow_precision(config, quant, dtype)
    if precision.quantization and not is_bitsandbytes(precision.quantization):
        raise ValueError(
            f"cannot write a checkpoint under {type(precision.quantization).__name__}, which "
            "quantizes while loading; write a plain one, and give that config to the loader"
        )
    remote = {name: options[name] for name in ("trust_remote_code",) if name in options}
    write(
        config, precision, meta_model(config, precision.dtype, model_class, **remote), folder, limit
    )
    return folder


def write(
    config: PreTrainedConfig,
    precision: Precision,
    skeleton: PreTrainedModel,
    folder: Path,
    limit: int = 2 * GiB,
) -> Tensors:
    """`config` gains the dtype and the quantization. Returns what the checkpoint holds."""
    tensors = saved_tensors(skeleton, precision)
    set_dtype(config, precision.dtype)
    if saved := precision.shipped or precision.quantization:
        config.quantization_config = saved
    config.save_pretrained(folder)

    shards = _shard(tensors, limit)
    files = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_shard(folder / name, shard)
        files.update(dict.fromkeys(shard, name))
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    return tensors


def saved_tensors(skeleton: PreTrainedModel, precision: Precision) -> Tensors:
    if precision.shipped:
        return shipped_tensors(skeleton, precision.shipped)
    quantized = {
        f"{name}.{part}": tensor
        for name, layer in quantized_layers(skeleton, precision.quantization)
        for part, tensor in saved_quantized(layer, precision.quantization).items()
    }
    return plain_tensors(skeleton, quantized)


def _shard(tensors: dict[str, torch.Tensor], limit: int) -> list[dict[str, torch.Tensor]]:
    shards: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def _write_shard(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    # The few tensors with data come first, so that the rest is one hole. Then the widest elements,
    # so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: (item[1].is_meta, -item[1].element_size()))
    for name, tensor in ordered:
        header[name] = {
            "dtype": _SAFETENSORS_DTYPES[str(tensor.dtype)],
            "shape": list(tensor.shape),
            "data_offsets": [end, end + tensor.nbytes],
        }
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
        file.writelines(tensor.numpy().tobytes() for _, tensor in ordered if not tensor.is_meta)
