"""An int8 KV cache that costs memory (QwenLM/Qwen#820).

Known, by nvidia-smi on A100-40GB: with 1 token in and 2,048 out, Qwen-1.8B took 4,585 MiB with an
int8 cache against 5,199 without. With 10,000 in and 1 out it took 14,081 against 12,717.
Reconstructed: the cache and its fault, since no cause was found, and the model, which is the Qwen2
architecture with the same shapes. This program has the report's symptom, not its figures.
"""

import pytest
import torch
from transformers import Cache, DynamicLayer

from pytest_gpumem import models

pytestmark = pytest.mark.gpumem(model="qwen-1.8b", quant="bf16")
FAULTY = [pytest.mark.xfail(strict=True), pytest.mark.gpumem(baseline=False)]


class Int8Layer(DynamicLayer):
    """Stores int8 codes and their scales, and expands them for one layer at a time."""

    def update(self, keys, values, *args, **kwargs):
        new = torch.stack([keys, values])
        scales = new.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
        return self.expand(*super().update((new / scales).round().to(torch.int8), scales)).unbind()

    def expand(self, codes, scales):
        return codes * scales


class FaultyInt8Layer(Int8Layer):
    """Saves time by expanding the prompt only once, and so holds it twice."""

    prompt = None

    def expand(self, codes, scales):
        if self.prompt is None:
            self.prompt = codes * scales  # the fault
        done = self.prompt.shape[-2]
        return torch.cat([self.prompt, codes[..., done:, :] * scales[..., done:, :]], dim=-2)


def ones(tokens):
    return torch.ones(1, tokens, dtype=torch.long, device="cuda")


@pytest.fixture(scope="module")
def llm():
    return models.load("qwen-1.8b", "bf16")


@pytest.mark.parametrize("version", [pytest.param("faulty", marks=FAULTY), "mended"])
@torch.no_grad()
def test_int8_cache_saves_memory(version, llm, gpumem):
    layers = {"bf16": DynamicLayer, "int8": FaultyInt8Layer if version == "faulty" else Int8Layer}

    def generate(cache, request):
        prompt, output = {"long output": (1, 2048), "long prompt": (10_000, 1)}[request]
        cache = Cache(layer_class_to_replicate=layers[cache])
        llm(ones(prompt), past_key_values=cache, logits_to_keep=1)
        if output > 1:  # the last step needs the most, so skip to it
            skipped = torch.zeros(1, 16, output - 2, 128, dtype=llm.dtype, device="cuda")
            for layer in cache.layers:
                layer.update(skipped, skipped)
            llm(ones(1), past_key_values=cache)

    sweep = gpumem.sweep(generate, cache=["bf16", "int8"], request=["long output", "long prompt"])
    sweep.assert_below("cache", "int8", "bf16")
