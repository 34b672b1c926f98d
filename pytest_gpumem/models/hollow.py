"""Checkpoints of the right shapes whose data is a hole in a sparse file: every weight is zero."""

from __future__ import annotations

import json
import os
import struct
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpumem.data.sizes import GiB, Size, parse_size
from pytest_gpumem.models.configs import ModelSpec, load_config, meta_model
from pytest_gpumem.models.quantized import quantized_layers, saved_quantized
from pytest_gpumem.models.quants import DtypeSpec, QuantSpec, bitsandbytes_precision

if TYPE_CHECKING:
    import torch
    from transformers import BitsAndBytesConfig, PreTrainedModel

_SAFETENSORS_DTYPES = {
    "torch.float64": "F64",
    "torch.float32": "F32",
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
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
    than RAM. With an int8 or 4-bit `quant`, it is saved as already quantized. `options` go to
    `load_config`.
    """
    folder, limit = Path(folder), parse_size(shard_size)
    if folder.is_dir() and any(folder.iterdir()):
        raise FileExistsError(
            f"{folder} is not empty, and zeros must not replace real weights; give a new folder"
        )
    config = load_config(model, **options)
    config.dtype, quantization = bitsandbytes_precision(config, quant, dtype, "write a checkpoint")
    remote = {name: options[name] for name in ("trust_remote_code",) if name in options}
    tensors = _saved_tensors(meta_model(config, config.dtype, model_class, **remote), quantization)
    if quantization:
        config.quantization_config = quantization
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
    return folder


def _saved_tensors(
    model: PreTrainedModel, quantization: BitsAndBytesConfig | None
) -> dict[str, torch.Tensor]:
    """What `save_pretrained` would write."""
    from transformers.core_model_loading import revert_weight_conversion

    # transformers unties two weights, or loads both, if the checkpoint holds both.
    tied = model.all_tied_weights_keys
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    for name, layer in quantized_layers(model, quantization):
        saved = saved_quantized(layer, quantization)
        state |= {f"{name}.{part}": tensor for part, tensor in saved.items()}
    # Experts are saved one by one and merged on the GPU, which shows in the load's peak.
    return dict(revert_weight_conversion(model, state))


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
        file.writelines(bytes(tensor.tolist()) for _, tensor in ordered if not tensor.is_meta)
