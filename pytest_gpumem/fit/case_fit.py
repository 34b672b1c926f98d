"""The work that `pytest-gpumem fit` measures: a load, then one request or two training steps."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pytest
import torch

from pytest_gpumem import models
from pytest_gpumem.data.sizes import TiB
from pytest_gpumem.fit.question import QUESTION_FILE, Question, Training
from pytest_gpumem.hardware.cases.observer import Facts
from pytest_gpumem.models.extras import require

_LORA_RANK = 16


@pytest.mark.gpumem(baseline=False, gpus=torch.cuda.device_count())
def test_fit(facts: Facts) -> None:
    question = Question(**json.loads(Path(QUESTION_FILE).read_text()))
    facts["weights"] = models.weight_bytes(question.model, question.quant)
    model = _load(question)
    inputs = _inputs(model, question.batch, question.tokens)
    if question.train:
        _train(model, inputs, question.train)
    elif model.can_generate() and not model.config.is_encoder_decoder:
        model.generate(**inputs, min_new_tokens=2, max_new_tokens=2, do_sample=False)
    else:
        with torch.no_grad():
            model(**inputs)


def _load(question: Question) -> Any:
    if (count := torch.cuda.device_count()) == 1:
        return models.load(question.model, question.quant)
    # With a true limit, what does not fit would go to the host, and seem to fit.
    unlimited = dict.fromkeys(range(count), 1024 * TiB)
    return models.load(question.model, question.quant, "balanced", max_memory=unlimited)


def _inputs(model: Any, batch: int, tokens: int) -> dict[str, torch.Tensor]:
    ids, config = torch.ones(batch, tokens, dtype=torch.long, device=model.device), model.config
    if not config.is_encoder_decoder:
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.main_input_name != "input_features":
        return {"input_ids": ids, "decoder_input_ids": ids}
    if tokens > config.max_target_positions:
        raise ValueError(f"this model takes at most {config.max_target_positions} tokens")
    frames = 2 * config.max_source_positions  # Whisper's convolutions halve them
    audio = torch.zeros(batch, config.num_mel_bins, frames, dtype=model.dtype, device=model.device)
    return {"input_features": audio, "decoder_input_ids": ids}


def _train(model: Any, inputs: dict[str, torch.Tensor], kind: Training) -> None:
    if kind == "lora":
        require("peft", purpose="--train=lora")
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=_LORA_RANK, target_modules="all-linear")
        )
    elif getattr(model, "is_quantized", False):
        raise ValueError("quantized weights cannot be trained; use --train=lora")
    model.train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    labels = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    for _ in range(2):  # only the second holds the optimizer's state beside the activations
        model(**inputs, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
