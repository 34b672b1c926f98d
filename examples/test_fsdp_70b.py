"""FSDP2 trains Llama-3-70B on 512 cards, and one process plays one of them.

The fault is a common one: only the decoder's layers are wrapped. The embedding and the output
layer then fall to the root, which gathers both for the whole step, and reduces both at once.
"""

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

from pytest_gpumem import models

FAULTY = [pytest.mark.xfail(strict=True), pytest.mark.gpumem(baseline=False)]
PRECISION = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


@pytest.mark.gpumem(model="llama-3-70b", world_size=512, max_peak="18 GiB")
@pytest.mark.parametrize("version", [pytest.param("faulty", marks=FAULTY), "mended"])
def test_training_fits_one_rank(version):
    with torch.device("meta"):
        config = models.load_config("llama-3-70b")
        llm = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    llm.gradient_checkpointing_enable()
    units = [llm.model.embed_tokens, *llm.model.layers, llm.lm_head]
    if version == "faulty":
        units = llm.model.layers
    for module in (*units, llm):
        fully_shard(module, mp_policy=PRECISION)
    llm.to_empty(device="cuda").train()

    optimizer = torch.optim.AdamW(llm.parameters(), fused=True)
    tokens = torch.ones(1, 4096, dtype=torch.long, device="cuda")
    for _ in range(2):  # the optimizer's state is there from the second step
        llm(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
