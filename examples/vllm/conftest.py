"""These need vLLM, which `make vllm` installs."""

import importlib.metadata
import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*.py"]


@pytest.fixture
def known_shortfall():
    """What 0.33's profile lacks for any prompt of full length, on a simulated A100.

    It is the profile run's peak less all that the run keeps. But the Triton sampler makes its
    buffer and two tables after that peak, so their blocks are taken from a sum they were never in.
    """
    buffer, table = 64 * 2**20, 1024  # 52.84 MiB in a freed activation's block, and 800 B rounded
    return buffer + 2 * table if importlib.metadata.version("vllm").startswith("0.33.") else 0


@pytest.fixture
def serve(llm):
    """Send `llm` one request, with any of vLLM's sampling options."""
    from vllm import SamplingParams

    def serve(tokens, **options):
        sampling = SamplingParams(max_tokens=2, detokenize=False, **options)
        [answer] = llm.generate({"prompt_token_ids": [7] * tokens}, sampling, use_tqdm=False)
        assert len(answer.outputs[0].token_ids) == 2

    return serve
