"""The request that vLLM's profile never tried (vllm-project/vllm#5067), on the real engine.

0.33 still has the model runner of that report, which scores a whole prompt at once.
"""

import importlib.metadata

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.servers import vllm

LONGEST = 8190
OLD = importlib.metadata.version("vllm").startswith("0.33.")
FAULTY = pytest.mark.xfail(OLD, reason="vllm-project/vllm#5067", strict=True)

pytestmark = pytest.mark.gpumem(baseline=False)


@pytest.fixture(scope="module")
def llm():
    with pytest.MonkeyPatch.context() as patch:
        if OLD:
            patch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
        # Half the card stays free, since running out of memory would end the engine.
        options = {"gpu_memory_utilization": 0.5, "enable_prefix_caching": False}
        with vllm.start("llama-3-8b", enforce_eager=True, **options) as llm:
            yield llm


def test_a_plain_request(llm, serve, gpumem):
    with gpumem.phase("serve", estimate=vllm.estimate(llm)):
        serve(4096)


def test_the_longest_plain_request(llm, serve, gpumem, known_shortfall):
    with gpumem.phase("serve", estimate=vllm.estimate(llm), max_undershoot=known_shortfall):
        serve(LONGEST)


@pytest.mark.skipif(not (OLD and simulator.active()), reason="about 0.33 on a simulated card")
def test_the_shortfall_is_exact(llm, serve, gpumem, known_shortfall):
    """With it, the profile is what a full batch needs and not a byte more."""
    per_token = 2 * 3 * (4096 + 14336)  # three hidden states, and the MLP's gate, up and product
    assert vllm.estimate(llm).peak + known_shortfall == 8192 * per_token
    with gpumem.phase("serve", estimate=8192 * per_token) as request:
        serve(LONGEST)
    index = 4
    assert request.devices[0].peak_without_workspaces == LONGEST * per_token + index


@FAULTY
def test_prompt_logprobs(llm, serve, gpumem, known_shortfall):
    with gpumem.phase("serve", estimate=vllm.estimate(llm), max_undershoot=known_shortfall):
        serve(LONGEST, prompt_logprobs=1)


@FAULTY
def test_any_request(llm, serve, gpumem, known_shortfall):
    # 0.36 keeps a split prompt's scores on the card while the next full batch runs.
    scores_of_one_batch = 8192 * 24
    gpumem.search(
        serve,
        estimate=vllm.estimate(llm),
        max_undershoot=known_shortfall if OLD else scores_of_one_batch,
        runs=20,
        tokens=range(1, LONGEST + 1),
        n=[1, 4],
        temperature=[1.0, 0.5],
        top_k=[0, 50],
        top_p=[1.0, 0.9],
        repetition_penalty=[1.0, 1.2],
        logprobs=[None, 20],
        prompt_logprobs=[None, 1],
    )
