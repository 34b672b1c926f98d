"""One cell of matrix.py's table, as a test."""

import json
import re
from pathlib import Path

import pytest
import torch

from pytest_gpumem import models
from pytest_gpumem.models.audit import stored_bytes
from pytest_gpumem.servers import vllm

LAYERS, TOKENS = 4, 256
pytestmark = pytest.mark.gpumem(baseline=False)


@pytest.fixture
def cell():
    model, quant = json.loads(Path("cell.json").read_text())
    return models.load_config(model, num_hidden_layers=LAYERS), quant


@torch.no_grad()
def test_transformers(cell, facts):
    model = models.load(*cell)
    facts["weights"] = stored_bytes([*model.named_parameters(), *model.named_buffers()])
    ids = torch.ones(1, TOKENS, dtype=torch.long, device="cuda")
    if model.config.is_encoder_decoder:
        audio = torch.zeros(1, model.config.num_mel_bins, 3000, dtype=model.dtype, device="cuda")
        model(input_features=audio, decoder_input_ids=ids)
    else:
        model(input_ids=ids)


def test_vllm(cell, facts, capfd):
    options = {"enforce_eager": True, "max_model_len": 448, "max_num_seqs": 4}
    try:
        with vllm.start(*cell, max_num_batched_tokens=2048, **options) as llm:
            from vllm import SamplingParams

            sampling = SamplingParams(max_tokens=2, detokenize=False)
            prompt = {"prompt_token_ids": [7] * TOKENS}
            if cell[0].is_encoder_decoder:
                sound = {
                    "prompt": "",
                    "multi_modal_data": {"audio": (torch.zeros(16_000).numpy(), 16_000)},
                }
                prompt = {"encoder_prompt": sound, "decoder_prompt": prompt}
            llm.generate(prompt, sampling, use_tqdm=False)
    finally:
        log = "".join(capfd.readouterr())
        # The engine's own process has the cause, and this one only "initialization failed".
        facts["cause"] = (re.findall(r"\] ([\w.]+(?:Error|Exception)\b.*)", log) or [None])[-1]
    facts["weights"] = int(float(re.findall(r"Model loading took ([\d.]+) GiB", log)[-1]) * 2**30)
