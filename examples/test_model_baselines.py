"""Baselines for four models in three precisions: load, prefill and decode.

The weights are zeros of the right shapes, so nothing is downloaded. The parameters named `model`
and `quant` decide where each baseline is filed: baselines/<model>/<quant>/.
"""

import pytest
import torch

from pytest_gpumem import models

HALF = {"llama-2-7b": "fp16", "llama-3-8b": "bf16", "qwen-1.8b": "bf16", "opt-350m": "fp16"}
PAIRS = [(model, quant) for model, half in HALF.items() for quant in (half, "int8", "nf4")]


@pytest.mark.gpumem(max_residual="1 MiB")
@pytest.mark.parametrize(("model", "quant"), PAIRS)
@torch.no_grad()
def test_serving(model, quant, gpumem):
    weights = models.weight_bytes(model, quant)
    # Quantizing holds one 16-bit matrix beside the finished ones, so the peak is a little higher.
    with gpumem.phase("load", estimate=weights, max_undershoot="5%") as load:
        llm = models.load(model, quant)
    assert load.residual == pytest.approx(weights, rel=0.01)

    with gpumem.phase("prefill"):
        out = llm(torch.ones(1, 512, dtype=torch.long, device="cuda"), logits_to_keep=1)

    with gpumem.phase("decode"):
        for _ in range(2):
            out = llm(out.logits.argmax(-1), past_key_values=out.past_key_values)
