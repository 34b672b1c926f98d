"""Llama-3-8B over two cards, each rank held to its own profile."""

import pytest

from pytest_gpumem.servers import vllm

pytestmark = pytest.mark.gpumem(baseline=False, gpus=2)


@pytest.fixture(scope="module")
def llm():
    options = {"enable_prefix_caching": False, "enforce_eager": True}
    with vllm.start("llama-3-8b", tensor_parallel_size=2, **options) as llm:
        yield llm


@pytest.mark.parametrize("tokens", [16, 8190])
def test_each_rank_fits_its_profile(llm, serve, gpumem, known_shortfall, tokens):
    estimate = vllm.estimate(llm)
    assert set(estimate.devices) == {0, 1}
    with gpumem.phase(
        "serve", estimate=estimate, max_undershoot=known_shortfall, max_imbalance=1.1
    ):
        serve(tokens)
