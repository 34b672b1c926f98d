"""Qwen3-8B behind SGLang's server, with an FP8 cache."""

import pytest

from pytest_gpumem.servers import sglang

pytestmark = pytest.mark.gpumem(model="qwen3-8b")

LONGEST = 8192


@pytest.fixture(scope="module")
def server():
    options = {"context_length": LONGEST, "disable_radix_cache": True, "disable_cuda_graph": True}
    with sglang.start("qwen3-8b", kv_cache_dtype="fp8_e4m3", **options) as server:
        yield server


def test_a_chat(server, gpumem):
    with gpumem.phase("serve", estimate=sglang.estimate(server)):
        messages = [{"role": "user", "content": "Tell me more. " * 300}]
        answer = server.post("/v1/chat/completions", messages=messages, max_tokens=2)
    assert answer["usage"]["prompt_tokens"] > 4000


@pytest.mark.gpumem(baseline=False)
def test_any_request(server, gpumem):
    def generate(tokens, scored, top_logprobs_num, **sampling):
        server.generate(
            input_ids=[7] * tokens,
            sampling_params={"max_new_tokens": 2, **sampling},
            return_logprob=scored is not None,
            logprob_start_len=0 if scored == "prompt" else -1,
            top_logprobs_num=top_logprobs_num,
        )

    gpumem.search(
        generate,
        estimate=sglang.estimate(server),
        runs=30,
        tokens=range(1, LONGEST - 10),
        n=[1, 8],
        top_k=[-1, 50],
        top_p=[1.0, 0.9],
        repetition_penalty=[1.0, 1.2],
        scored=[None, "answer", "prompt"],
        top_logprobs_num=[0, 20],
    )
