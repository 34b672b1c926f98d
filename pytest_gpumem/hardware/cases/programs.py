"""What the fidelity workloads run. Each builds what it needs, and drops it on return."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_gpumem.hardware.workloads import Workload
from pytest_gpumem.models import load


def prepare(workload: Workload) -> Callable[[], None]:
    """The workload's program, ready to be measured."""
    for module in workload.needs:
        import_module(module)
    program = partial(globals()[workload.program], **workload.arguments)
    if workload.warm_up:
        program()  # compiling and autotuning allocate, unless their caches are warm
    torch.manual_seed(0)
    return program


def _tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(1000, (batch, length), device="cuda")


def _layout(channels_last: bool) -> Any:
    return torch.channels_last if channels_last else torch.contiguous_format


def _layers() -> nn.Module:
    with torch.device("cuda"):
        return nn.Sequential(
            nn.LayerNorm(1024), nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)
        )


def _optimizer(name: str, model: nn.Module, **options: Any) -> Any:
    home = import_module("bitsandbytes.optim") if name.endswith("8bit") else torch.optim
    return getattr(home, name)(model.parameters(), lr=1e-5, **options)


def _two_steps(optimizer: Any, loss: Callable[[], torch.Tensor], autocast: bool = False) -> None:
    """The second step is the first to meet the optimizer's state."""
    # A small scale, since an overflow would skip the step, and with it that state.
    scaler = torch.GradScaler(enabled=autocast, init_scale=1.0)
    for _ in range(2):
        with torch.autocast("cuda", torch.float16, enabled=autocast):
            value = loss()
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def attention(backend: str) -> None:
    query, key, value = (
        torch.randn(2, 16, 2048, 64, device="cuda", dtype=torch.float16, requires_grad=True)
        for _ in range(3)
    )
    with sdpa_kernel(getattr(SDPBackend, backend)):
        out = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    out.sum().backward()


def convolve(half: bool = False, channels_last: bool = False) -> None:
    form: dict[str, Any] = {
        "dtype": torch.half if half else torch.float,
        "memory_format": _layout(channels_last),
    }
    with torch.device("cuda"):
        layers = nn.Sequential(nn.Conv2d(64, 128, 3), nn.BatchNorm2d(128), nn.Conv2d(128, 64, 3))
        images = torch.randn(16, 64, 112, 112)
    layers.to(**form)(images.to(**form)).mean().backward()


def train_layers(optimizer: str, **options: Any) -> None:
    model, batch = _layers(), torch.randn(64, 1024, device="cuda")
    _two_steps(_optimizer(optimizer, model, **options), lambda: model(batch).square().mean())


def compiled() -> None:
    batch = torch.randn(4096, 1024, device="cuda")
    torch.compile(_layers(), fullgraph=True)(batch).square().mean().backward()


def sort_and_scan() -> None:
    """These take scratch space whose size CUB works out from the device's properties."""
    scores = torch.randn(64, 152_000, device="cuda")
    scores.sort().values.cumsum(-1).topk(50)
    scores.flatten().sort().values.cumsum(0).sum()


@torch.no_grad()
def score(model: str, quant: str, length: int = 1024, **options: Any) -> None:
    load(model, quant, **options)(_tokens(1, length))


def generate(model: str, quant: str, batch: int = 1, **generation: Any) -> None:
    prompt = _tokens(batch, 256)
    load(model, quant).generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=4,
        max_new_tokens=4,
        pad_token_id=0,
        **{"do_sample": False, **generation},
    )


@torch.no_grad()
def encode(model_type: str, **inputs: tuple[int, int]) -> None:
    from transformers import AutoConfig, AutoModel

    model = AutoModel.from_config(AutoConfig.for_model(model_type)).cuda().eval()
    model(**{name: _tokens(*shape) for name, shape in inputs.items()})


def train_text(
    optimizer: str = "AdamW",
    quant: str = "fp32",
    autocast: bool = False,
    checkpointing: bool = False,
    **options: Any,
) -> None:
    model = load("opt-350m", quant, num_hidden_layers=4).train()
    if checkpointing:
        # transformers has renamed it.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)()
    batch = _tokens(2, 512)
    _two_steps(
        _optimizer(optimizer, model, **options),
        lambda: model(batch, labels=batch, use_cache=False).loss,
        autocast,
    )


def backward_through(quant: str) -> None:
    """The path of adapter training: gradients flow through frozen, quantized layers."""
    model = load("llama-2-7b", quant, num_hidden_layers=4).requires_grad_(False)
    embeddings = torch.randn(1, 512, 4096, device="cuda", dtype=model.dtype, requires_grad=True)
    model(inputs_embeds=embeddings, use_cache=False).logits.float().mean().backward()


def _vision_model(name: str) -> Any:
    models = import_module("torchvision.models")
    with torch.device("cuda"):
        return models.get_model(name, weights=None)


@torch.no_grad()
def classify(model: str, channels_last: bool = False) -> None:
    layout = _layout(channels_last)
    images = torch.randn(16, 3, 224, 224, device="cuda").to(memory_format=layout)
    _vision_model(model).eval().to(memory_format=layout)(images)


def train_vision(model: str, autocast: bool = False) -> None:
    network, images = _vision_model(model), torch.randn(16, 3, 224, 224, device="cuda")
    labels = _tokens(1, 16)[0]
    _two_steps(
        _optimizer("SGD", network, momentum=0.9, fused=autocast),
        lambda: nn.functional.cross_entropy(network(images), labels),
        autocast,
    )
