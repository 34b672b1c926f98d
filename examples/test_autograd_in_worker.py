"""A 4 GB model fills a 40 GB card (bentoml/OpenLLM#275).

Known: Llama-2-7b in 4 bits ran out of memory with 36.93 GiB allocated, in a worker thread of a
server's runner process.
Reconstructed: the cause. The trace suggests that autograd was on while decoding. `no_grad` holds
for one thread only, and each step's graph then stays alive through the KV cache.

A baseline would only record the bad figure. A ceiling and growth per step each catch it within ten
steps.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, StaticCache

from pytest_gpumem import models

pytestmark = pytest.mark.gpumem(model="llama-2-7b", quant="nf4")
FAULTY = [pytest.mark.xfail(strict=True), pytest.mark.gpumem(baseline=False)]


def faulty(llm, tokens, cache):
    return llm(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)  # the fault


@torch.no_grad()
def mended(llm, tokens, cache):
    return llm(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)


STEPS = {"faulty": faulty, "mended": mended}


@torch.no_grad()  # looks safe, but does not reach the worker
def run_server(version):
    llm, cache = models.load("llama-2-7b", "nf4"), DynamicCache()
    tokens = torch.ones(1, 512, dtype=torch.long, device="cuda")
    with ThreadPoolExecutor(1) as worker:
        for _ in range(5):
            tokens = worker.submit(STEPS[version], llm, tokens, cache).result()


@pytest.mark.parametrize("version", [pytest.param("faulty", marks=FAULTY), "mended"])
def test_runner_process_needs_little_more_than_the_weights(version, gpumem):
    with gpumem.phase("serve", max_peak=models.weight_bytes("llama-2-7b", "nf4") * 5 // 4):
        subprocess.run([sys.executable, __file__, version], check=True)


@pytest.fixture(scope="module")
def llm():
    return models.load("llama-2-7b", "nf4")


@pytest.mark.parametrize("version", [pytest.param("faulty", marks=FAULTY), "mended"])
@torch.no_grad()
def test_decoding_does_not_grow(version, llm, gpumem):
    cache = StaticCache(llm.config, max_cache_len=64)  # allocated once, so any growth is a leak
    token = torch.ones(1, 1, dtype=torch.long, device="cuda")
    with ThreadPoolExecutor(1) as worker:
        gpumem.assert_no_leak(lambda: worker.submit(STEPS[version], llm, token, cache).result())


if __name__ == "__main__":
    run_server(sys.argv[1])
