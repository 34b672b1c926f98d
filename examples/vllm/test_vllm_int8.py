"""Llama-Guard-3-8B in 8 bits (vllm-project/vllm#9516), on the real engine.

In that report, int8 layers kept tensors between passes, which vLLM took for non-torch memory.
"""

import pytest

from pytest_gpumem.servers import vllm

pytestmark = pytest.mark.gpumem(baseline=False)


@pytest.fixture(scope="module")
def llm():
    options = {"max_model_len": 8192, "enable_prefix_caching": False, "enforce_eager": True}
    with vllm.start("llama-guard-3-8b", quant="int8", **options) as llm:
        yield llm


def test_a_request_fits_the_profile(llm, serve, gpumem):
    with gpumem.phase("serve", estimate=vllm.estimate(llm), max_non_torch="64 MiB"):
        serve(4096)


def test_what_the_layers_keep_is_bounded(serve, gpumem):
    kept = gpumem.assert_no_leak(lambda: serve(2048), warmup=1, repeats=4)
    assert kept < 2**20  # today's bitsandbytes keeps only the indices of outlier columns
