"""Qwen3-8B behind `vllm serve`, with FP8 weights and an FP8 cache."""

import pytest

from pytest_gpumem.servers import vllm

pytestmark = pytest.mark.gpumem(model="qwen3-8b")

LONGEST = 8192


@pytest.fixture(scope="module")
def server():
    options = {"max_model_len": LONGEST, "max_num_seqs": 64, "enable_prefix_caching": False}
    with vllm.serve(
        "qwen3-8b", quant="fp8", kv_cache_dtype="fp8", enforce_eager=True, **options
    ) as server:
        yield server


def test_a_chat(server, gpumem):
    with gpumem.phase("serve", estimate=vllm.estimate(server)):
        messages = [{"role": "user", "content": "Tell me more. " * 300}]
        answer = server.post("/v1/chat/completions", messages=messages, max_tokens=2)
    assert answer["usage"]["prompt_tokens"] > 4000


@pytest.mark.gpumem(baseline=False)
def test_any_request(server, gpumem):
    def complete(tokens, **options):
        server.post("/v1/completions", prompt=[7] * tokens, max_tokens=2, **options)

    gpumem.search(
        complete,
        estimate=vllm.estimate(server),
        # What this search found: see the server guide. Without this line, it fails and names it.
        max_undershoot="48 MiB",
        runs=30,
        tokens=range(1, LONGEST - 1),
        n=[1, 8],
        top_k=[0, 50],
        top_p=[1.0, 0.9],
        repetition_penalty=[1.0, 1.2],
        logprobs=[None, 20],
        prompt_logprobs=[None, 1],
    )
