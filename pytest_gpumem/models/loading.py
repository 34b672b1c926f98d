"""Load a model through transformers' own `from_pretrained`, with or without its weights."""

from __future__ import annotations

import contextlib
import tempfile
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_gpumem.models.configs import (
    HUB_OPTIONS,
    ModelSpec,
    has_checkpoint,
    load_config,
    model_class_for,
)
from pytest_gpumem.models.extras import require
from pytest_gpumem.models.hollow import write_hollow_checkpoint
from pytest_gpumem.models.quantized import warn_of_unquantized_weights
from pytest_gpumem.models.quants import (
    QUANTS,
    DtypeSpec,
    QuantSpec,
    check_quant,
    is_bitsandbytes,
    plain_precision,
    resolve_precision,
)
from pytest_gpumem.startup import patches

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedModel


def load(
    model: ModelSpec,
    quant: QuantSpec = None,
    device_map: Any = "cuda",
    *,
    weights: bool | None = None,
    dtype: DtypeSpec = None,
    model_class: Any = None,
    **options: Any,
) -> PreTrainedModel:
    """Return `model` in evaluation mode, loaded in the same way, to the same peak, every time.

    A short name, a config or `weights=False` loads zeros from a hollow checkpoint. A hub name or a
    folder loads its real weights. `options` go to `from_pretrained`.
    """
    check_quant(quant)
    old_spelling = options.pop("torch_dtype", None)  # from_pretrained would let `dtype` hide it
    dtype = dtype or old_spelling
    if "quantization_config" in options:
        raise TypeError("pass the quantization config as quant=, not as quantization_config=")
    if weights and not has_checkpoint(model):
        raise ValueError(
            "a short name or a config has shapes and no weights; "
            "give a hub name or a folder, or leave out weights=True"
        )
    require("transformers", "accelerate", purpose="pytest_gpumem.models.load")
    hollow = weights is False or not has_checkpoint(model)
    hub = {name: value for name, value in options.items() if name in HUB_OPTIONS}
    config = load_config(model, **hub)
    if hollow and (fields := [name for name in options.keys() - hub if hasattr(config, name)]):
        # from_pretrained would change these only after the checkpoint had been shaped.
        config = load_config(model, **hub, **{name: options.pop(name) for name in fields})
    precision = (plain_precision if hollow else resolve_precision)(config, quant, dtype)
    if is_bitsandbytes(precision.quantization):
        require("bitsandbytes", purpose="int8 and 4-bit quantization")
    _require_gpu(device_map)
    model_class = model_class or model_class_for(config)

    # Left on, use_kernels downloads kernels from the hub, and the figures depend on which arrive.
    options = {"use_kernels": False, "device_map": device_map, **options}
    if precision.quantization is not None:
        options["quantization_config"] = precision.quantization
    with _repeatable_loading():
        if hollow:
            loaded = _load_hollow(config, precision.dtype, model_class, options)
        else:
            # A config that names no dtype leaves it to the checkpoint's tensors.
            chosen = precision.dtype if dtype not in (None, "auto") or quant in QUANTS else "auto"
            loaded = model_class.from_pretrained(model, dtype=chosen, **options)
    if is_bitsandbytes(precision.quantization):
        warn_of_unquantized_weights(loaded, loaded.get_memory_footprint())
    return loaded


def _load_hollow(
    config: PreTrainedConfig, dtype: torch.dtype, model_class: Any, options: dict[str, Any]
) -> PreTrainedModel:
    remote = {"trust_remote_code": True} if options.get("trust_remote_code") else {}
    options = {name: value for name, value in options.items() if name not in HUB_OPTIONS}
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpumem-hollow-"))
        write_hollow_checkpoint(config, folder, dtype=dtype, model_class=model_class, **remote)
        model = model_class.from_pretrained(folder, config=config, dtype=dtype, **remote, **options)
        if "disk" in getattr(model, "hf_device_map", {}).values():
            # Offloaded layers read the checkpoint at every pass.
            weakref.finalize(model, cleanup.pop_all().close)
    return model


def _require_gpu(device_map: Any) -> None:
    import torch

    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    on_host = all(device is None or str(device) in ("cpu", "meta", "disk") for device in devices)
    if not on_host and not torch.accelerator.is_available():
        raise RuntimeError(
            f"device_map={device_map!r} needs a GPU, and torch sees none; "
            "run pytest with --gpumem-simulate=a100-40gb, or pass device_map='cpu'"
        )


@contextlib.contextmanager
def _repeatable_loading() -> Iterator[None]:
    """Load on one thread: with several, chance decides how many weights are in flight."""
    patches.REPEATABLE_LOADING.set_variable("HF_DEACTIVATE_ASYNC_LOAD", "1")
    try:
        yield
    finally:
        patches.REPEATABLE_LOADING.undo()
