"""One baseline for each model and quantization. To gate another, add its name to a list.

The HTML report shows them as a grid: pass --gpumem-html=report.html.
"""

import pytest
import torch

from pytest_gpumem import models

MODELS = ["llama-3.2-1b", "qwen3-8b", "gemma-3-12b"]
QUANTS = ["bf16", "nf4", "w4a16", "torchao-int4"]


# transformers has no kernel for w4a16, and unpacks it in the first pass. The baselines show that.
@pytest.mark.filterwarnings("ignore:the first forward pass decompressed")
@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("model", MODELS)
@torch.no_grad()
def test_a_request(model, quant, gpumem):
    with gpumem.phase("load"):
        llm = models.load(model, quant)
    with gpumem.phase("prefill"):
        llm(torch.ones(1, 512, dtype=torch.long, device="cuda"), logits_to_keep=1)
