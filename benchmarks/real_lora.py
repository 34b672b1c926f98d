"""LoRA and QLoRA fine-tuning, with rank 32, gradient checkpointing and AdamW.

The figures are from data/measurements/t4-sweep-2026-09-15.json in Anassbzdd/fitcheck (MIT, commit
686cf0d), measured by its author on a T4 with torch 2.14.0, transformers 5.17.0 and peft 0.20.0.

SmolLM2's are equal with those releases too. Qwen's shortfall is with those releases; the real run's
own two loads of one model differ by 1.9 MiB.
"""

# ruff: noqa: E402
from __future__ import annotations

import contextlib
import gc
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

# The real runs did not have this package, from which transformers would take other kernels.
sys.modules["kernels"] = None  # type: ignore[assignment]

import peft
import torch
import transformers
from real_points import Point, start_afresh
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.models import write_hollow_checkpoint

TOKENS = 1024
STAGES = ("loaded", "forward peak", "backward peak", "optimizer peak")
# MiB at each of the stages, by the kind of attention and of weights.
Published = dict[tuple[str, str], tuple[float, ...]]
SMOLLM: Published = {
    ("eager", "nf4"): (1296.4658203125, 3793.33447265625, 5297.271484375, 2336.74755859375),
    ("eager", "fp16"): (3312.1923828125, 5784.81103515625, 6536.748046875, 3936.47412109375),
    ("sdpa", "nf4"): (1296.4658203125, 3777.33447265625, 5281.271484375, 2336.74755859375),
    ("sdpa", "fp16"): (3312.1923828125, 5776.81103515625, 6528.748046875, 3936.47412109375),
}
QWEN: Published = {
    ("eager", "nf4"): (1643.8681640625, 4474.57275390625, 6838.541015625, 3007.02490234375),
    ("eager", "fp16"): (2978.52734375, 6223.84130859375, 7405.8095703125, 3735.79345703125),
    ("sdpa", "nf4"): (1641.9931640625, 4463.69775390625, 6827.666015625, 3005.14990234375),
    ("sdpa", "fp16"): (2978.52734375, 6219.84130859375, 7401.8095703125, 3735.79345703125),
}

_attend = torch.nn.functional.scaled_dot_product_attention


def smollm() -> Iterator[Point]:
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 49152}
    return _points(transformers.LlamaConfig, shape, 4, SMOLLM)


def qwen() -> Iterator[Point]:
    shape = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
    shape |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151936}
    return _points(transformers.Qwen2Config, shape, 2, QWEN)


def _points(kind: Any, shape: dict[str, int], batch: int, published: Published) -> Iterator[Point]:
    gc.freeze()  # collections are then quick
    for (attention, weights), figures in published.items():
        start_afresh()
        config = kind(**shape, tie_word_embeddings=True, dtype="bfloat16")
        simulated = _fine_tune(config, batch, attention, weights)
        for stage, real, size in zip(STAGES, figures, simulated, strict=True):
            yield Point(f"{weights}, {attention}: {stage}", real, size / MiB, "MiB")


def _fine_tune(config: Any, batch: int, attention: str, weights: str) -> list[int]:
    model = _in_nf4(config, attention) if weights == "nf4" else _in_fp16(config, attention)
    model.config.use_cache = False
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapters = peft.LoraConfig(r=32, lora_alpha=64, task_type="CAUSAL_LM", target_modules=targets)
    model = peft.get_peft_model(model, adapters)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model.enable_input_require_grads()
    model.train()
    loaded = torch.cuda.memory_allocated()

    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    tokens = torch.randint(100, (batch, TOKENS), device="cuda")
    with _efficient_attention() if attention == "sdpa" else contextlib.nullcontext():
        steps = [_peaks_of_step(model, optimizer, tokens) for _ in range(3)]
    return [loaded, *steps[-1]]


def _peaks_of_step(model: Any, optimizer: torch.optim.Optimizer, tokens: Tensor) -> list[int]:
    optimizer.zero_grad()
    _take_peak()
    output = model(input_ids=tokens, labels=tokens)
    forward = _take_peak()
    output.loss.backward()
    backward = _take_peak()
    optimizer.step()
    return [forward, backward, _take_peak()]


def _take_peak() -> int:
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def _in_nf4(config: Any, attention: str) -> Any:
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float16
    )
    with tempfile.TemporaryDirectory() as folder:
        write_hollow_checkpoint(config, folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float16,
            attn_implementation=attention,
            device_map={"": 0},
            quantization_config=quantization,
            use_kernels=False,
        )
    return peft.prepare_model_for_kbit_training(model)


def _in_fp16(config: Any, attention: str) -> Any:
    """The allocations of loading on the CPU and calling `cuda()`, without the RAM."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float16, attn_implementation=attention
        )
    moved: dict[Tensor, Tensor] = {}  # the tied embedding comes up twice

    def move(tensor: Tensor) -> Tensor:
        if tensor not in moved:
            moved[tensor] = torch.empty_like(tensor, device="cuda")
        return moved[tensor]

    model._apply(move)
    model.tie_weights()
    return model


@contextlib.contextmanager
def _efficient_attention() -> Iterator[None]:
    """The one fused kernel that a T4 has. It needs a key and a value for every query head."""

    def attend(query: Tensor, *shared: Tensor, enable_gqa: bool = False, **options: Any) -> Tensor:
        if (copies := query.size(1) // shared[0].size(1)) > 1:
            shared = tuple(tensor.repeat_interleave(copies, 1) for tensor in shared)
        return _attend(query, *shared, **options)

    replaced = mock.patch("torch.nn.functional.scaled_dot_product_attention", attend)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), replaced:
        yield
