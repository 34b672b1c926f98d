"""Load a model through transformers' own `from_pretrained`, with or without its weights."""

from __future__ import annotations

import contextlib
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpumem.models import audit, hollow
from pytest_gpumem.models.configs import (
    HUB_OPTIONS,
    ModelSpec,
    has_checkpoint,
    load_config,
    meta_model,
    model_class_for,
    reaches,
)
from pytest_gpumem.models.extras import require
from pytest_gpumem.models.quants import (
    QUANTS,
    DtypeSpec,
    Precision,
    QuantSpec,
    check_quant,
    hollow_precision,
    is_bitsandbytes,
    name_of,
    resolve_precision,
)
from pytest_gpumem.models.shipped import method_of
from pytest_gpumem.startup import patches

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_PACKAGES = {
    "awq": ("gptqmodel",),
    "gptq": ("gptqmodel", "optimum"),
    "compressed-tensors": ("compressed_tensors",),
}


def load(
    model: ModelSpec,
    quant: QuantSpec = None,
    device_map: Any = "cuda",
    *,
    weights: bool | None = None,
    dtype: DtypeSpec = None,
    model_class: Any = None,
    allow_fallback: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Return `model` in evaluation mode, loaded in the same way, to the same peak, every time.

    A short name, a config or `weights=False` loads zeros from a hollow checkpoint. A hub name or a
    folder loads its real weights. `options` go to `from_pretrained`. If a library falls back to
    unquantized weights, this raises a `NotQuantizedError`, unless `allow_fallback` is set.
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
    is_hollow = weights is False or not has_checkpoint(model)
    hub = {name: value for name, value in options.items() if name in HUB_OPTIONS}
    config = load_config(model, **hub)
    if is_hollow and (fields := [name for name in options.keys() - hub if reaches(config, name)]):
        # from_pretrained would change these only after the checkpoint had been shaped.
        config = load_config(model, **hub, **{name: options.pop(name) for name in fields})
    precision = (hollow_precision if is_hollow else resolve_precision)(config, quant, dtype)
    if is_bitsandbytes(precision.quantization):
        require("bitsandbytes", purpose="int8 and 4-bit quantization")
    if precision.shipped and (packages := _PACKAGES.get(method_of(precision.shipped))):
        require(*packages, purpose=f"loading {name_of(quant, precision)} in transformers")
    _require_gpu(device_map)
    model_class = model_class or model_class_for(config)

    # Left on, use_kernels downloads kernels from the hub, and the figures depend on which arrive.
    options = {"use_kernels": False, "device_map": device_map, **options}
    if precision.quantization is not None:
        options["quantization_config"] = precision.quantization
    remote = {"trust_remote_code": True} if options.get("trust_remote_code") else {}
    is_quantized, expected = bool(precision.quantization or precision.shipped), None
    if is_hollow or is_quantized:
        skeleton = meta_model(config, precision.dtype, model_class, **remote)
        count = sum(parameter.numel() for parameter in skeleton.parameters())
    with _repeatable_loading():
        if is_hollow:
            options = {name: value for name, value in options.items() if name not in HUB_OPTIONS}
            loaded, expected = _load_hollow(
                config, precision, skeleton, model_class, options | remote
            )
        else:
            # A config that names no dtype leaves it to the checkpoint's tensors.
            chosen = precision.dtype if dtype not in (None, "auto") or quant in QUANTS else "auto"
            loaded = model_class.from_pretrained(model, dtype=chosen, **options)
            with contextlib.suppress(ValueError):  # its method's layout is not known here
                if precision.shipped:
                    as_saved = precision._replace(shipped=dict(precision.shipped))
                    expected = audit.unquantized(hollow.saved_tensors(skeleton, as_saved).items())
    if is_quantized:
        name = name_of(quant, precision)
        keeps_fp16 = getattr(precision.quantization, "llm_int8_has_fp16_weight", False)  # as asked
        if not (allow_fallback or keeps_fp16):
            audit.require_quantized(loaded, name, expected)
        audit.report(loaded, name, count)
        if precision.shipped:
            audit.watch_first_pass(loaded, name)
    return loaded


def _load_hollow(
    config: PreTrainedConfig,
    precision: Precision,
    skeleton: PreTrainedModel,
    model_class: Any,
    options: dict[str, Any],
) -> tuple[PreTrainedModel, Counter[str] | None]:
    """Also returns the weights that a shipped format leaves unquantized in its checkpoint."""
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpumem-hollow-"))
        saved = hollow.write(config, precision._replace(quantization=None), skeleton, Path(folder))
        model = model_class.from_pretrained(folder, config=config, dtype=precision.dtype, **options)
        if "disk" in getattr(model, "hf_device_map", {}).values():
            # Offloaded layers read the checkpoint at every pass.
            weakref.finalize(model, cleanup.pop_all().close)
    return model, audit.unquantized(saved.items()) if precision.shipped else None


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
