"""Which libraries of kernels vLLM can have, and which kernels it chose."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from pytest_gpumem.servers.environment import withholds_compilers
from pytest_gpumem.servers.internals import VLLM
from pytest_gpumem.startup import patches, when_imported

_FLASHINFER = "vllm.utils.flashinfer"
_PLATFORM = "vllm.platforms.cuda"
_OPTIONAL = "vllm.utils.import_utils"
_OF_KERNELS = (
    "vllm.model_executor.kernels.",
    "vllm.model_executor.layers.fused_moe.modular_kernel",
)


def lacking() -> list[str]:
    """Those that this run withholds, and that a deployment may have."""
    if withholds_compilers():
        return ["FlashInfer", "DeepGEMM", "Humming"]
    # From Hopper on, vLLM would choose kernels that FlashInfer then fails to download.
    return ["FlashInfer"] * (not find_spec("flashinfer_cubin") and _is_hopper_or_later())


def variables() -> dict[str, str]:
    """For a simulated card. It cannot work out the tokens that FlashInfer's sampler picks."""
    return {"VLLM_USE_FLASHINFER_SAMPLER": "0"} | (
        {"VLLM_USE_DEEP_GEMM": "0"} if withholds_compilers() else {}
    )


def withhold() -> None:
    """In each of vLLM's processes."""
    if "FlashInfer" in (names := lacking()):
        when_imported(_FLASHINFER, _hide_flashinfer, until=patches.VLLM_RUNNING)
        when_imported(_PLATFORM, _hide_flashinfers_attention, until=patches.VLLM_RUNNING)
    if "Humming" in names:
        when_imported(_OPTIONAL, _hide_humming, until=patches.VLLM_RUNNING)


def chosen(worker: Any) -> list[str]:
    """In a worker: the kernels of its model's attention, quantized layers and experts."""
    names: dict[str, None] = {}
    for layer in VLLM.read(worker, "get_model")().modules():
        if backend := getattr(layer, "get_attn_backend", None):
            names[f"attention {backend().get_name()}"] = None
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        for part in getattr(method, "__dict__", {}).values():
            if type(part).__module__.startswith(_OF_KERNELS):
                names[type(getattr(part, "fused_experts", part)).__name__] = None
    return list(names)


def _hide_flashinfer() -> None:
    module = sys.modules[_FLASHINFER]
    patches.VLLM_RUNNING.wrap(module, "_flashinfer_nvcc_path", lambda _: None)
    patches.VLLM_RUNNING.wrap(module, "has_flashinfer_cubin", lambda _: False)
    for name, function in vars(module).items():  # it has already asked itself, as it was imported
        if name.startswith("has_") and hasattr(function, "cache_clear"):
            function.cache_clear()
            patches.VLLM_RUNNING.on_undo(function.cache_clear)


def _hide_flashinfers_attention() -> None:
    """vLLM takes that wherever it can be imported. A user can still ask for it by name."""

    def others(priorities: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
        return [each for each in priorities(*args, **kwargs) if "FLASHINFER" not in each.name]

    patches.VLLM_RUNNING.wrap(sys.modules[_PLATFORM], "_get_backend_priorities", others)


def _hide_humming() -> None:
    patches.VLLM_RUNNING.wrap(
        sys.modules[_OPTIONAL], "_has_module", lambda has, name: name != "humming" and has(name)
    )


def _is_hopper_or_later() -> bool:
    """Asking torch would start CUDA, and vLLM could then no longer fork."""
    import pynvml

    pynvml.nvmlInit()
    try:
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return any(pynvml.nvmlDeviceGetCudaComputeCapability(card)[0] >= 9 for card in cards)
    finally:
        pynvml.nvmlShutdown()
