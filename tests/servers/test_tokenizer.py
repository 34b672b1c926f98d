"""The stand-in tokenizer and processors, as transformers loads them."""

import numpy as np
import pytest
from transformers import AutoProcessor, AutoTokenizer

from pytest_gpumem import models
from pytest_gpumem.servers.tokenizer import write_tokenizer


def written(model, folder):
    config = models.load_config(model)
    config.save_pretrained(folder)
    write_tokenizer(model, config, folder)
    return config


def test_text_takes_a_token_for_each_byte_and_every_id_has_a_token(tmp_path):
    config = written("llama-3-8b", tmp_path)
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path), " naïve 🙂\n"
    ids = tokenizer.encode(text)
    assert (len(ids), tokenizer.decode(ids)) == (len(text.encode()), text)
    assert (len(tokenizer), tokenizer.eos_token_id) == (config.vocab_size, config.eos_token_id)
    chat = [{"role": "user", "content": text}]
    assert text in tokenizer.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(
    ("model", "tokens"),
    [("gemma-3-12b", 256), ("qwen3-vl-8b", 21 * 21), ("llama-4-scout", 5 * 144)],
)
def test_an_image_takes_the_models_own_tokens(tmp_path, model, tokens):
    config = written(model, tmp_path)
    processor = AutoProcessor.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]
    prompt = processor.apply_chat_template(chat, tokenize=False)
    [ids] = processor(text=prompt, images=np.zeros((672, 672, 3), np.uint8))["input_ids"]
    assert list(ids).count(config.image_token_id) == tokens


def test_sound_has_the_shape_that_whisper_takes(tmp_path):
    config = written("whisper-large-v3", tmp_path)
    features = AutoProcessor.from_pretrained(tmp_path)(np.zeros(16_000), sampling_rate=16_000)
    shape = config.num_mel_bins, 2 * config.max_source_positions
    assert features["input_features"][0].shape == shape


def test_a_folder_keeps_its_own_tokenizer(tmp_path):
    config = written("opt-350m", own := tmp_path / "own")
    (own / "chat_template.jinja").write_text("its own")
    (own / "model.safetensors").touch()
    (copy := tmp_path / "copy").mkdir()
    write_tokenizer(own, config, copy)
    assert (copy / "chat_template.jinja").read_text() == "its own"
    assert not (copy / "model.safetensors").exists()


def test_too_small_a_vocabulary_is_refused(tmp_path):
    written({"model_type": "llama", "vocab_size": 257}, tmp_path)
    with pytest.raises(ValueError, match="vocabulary of 256 is too small"):
        written({"model_type": "llama", "vocab_size": 256}, tmp_path)
