"""These need vLLM, which `make vllm` installs."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*.py"]


@pytest.fixture
def serve(llm):
    """Send `llm` one request, with any of vLLM's sampling options."""
    from vllm import SamplingParams

    def serve(tokens, **options):
        sampling = SamplingParams(max_tokens=2, detokenize=False, **options)
        [answer] = llm.generate({"prompt_token_ids": [7] * tokens}, sampling, use_tqdm=False)
        assert len(answer.outputs[0].token_ids) == 2

    return serve
