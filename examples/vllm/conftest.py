"""These need vLLM, which `make vllm` installs."""

import importlib.metadata
import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*.py"]


@pytest.fixture
def known_shortfall():
    """0.33 takes all that its profile run keeps from that run's peak.

    The sampler's buffer is made after the peak, so the profile is short by that buffer's block.
    """
    return "64 MiB" if importlib.metadata.version("vllm").startswith("0.33.") else 0


@pytest.fixture
def serve(llm):
    """Send `llm` one request, with any of vLLM's sampling options."""
    from vllm import SamplingParams

    def serve(tokens, **options):
        sampling = SamplingParams(max_tokens=2, detokenize=False, **options)
        [answer] = llm.generate({"prompt_token_ids": [7] * tokens}, sampling, use_tqdm=False)
        assert len(answer.outputs[0].token_ids) == 2

    return serve
