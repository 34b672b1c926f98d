"""Hollow checkpoints that are already quantized, and weights that stay as they are."""

import json
import warnings

import pytest
import torch
import transformers
from checkpoints import layout

from pytest_gpumem import models


@pytest.mark.parametrize(
    ("model_type", "quant"),
    [("llama", "int8"), ("llama", "nf4"), ("gpt2", "int8"), ("gpt2", "fp4"), ("opt", "nf4-double")],
)
def test_a_quantized_checkpoint_is_what_save_pretrained_writes(
    tiny, measure, tmp_path, model_type, quant
):
    config = tiny(model_type, tie_word_embeddings=True)
    models.load(config, quant).save_pretrained(tmp_path / "real")
    models.write_hollow_checkpoint(config, tmp_path / "hollow", quant=quant)
    assert layout(tmp_path / "hollow") == layout(tmp_path / "real")

    _, *real = measure(lambda: models.load(tmp_path / "real"))
    llm, *hollow = measure(lambda: models.load(tmp_path / "hollow"))
    assert hollow == real
    with torch.no_grad():
        assert not llm(torch.ones(1, 3, dtype=torch.long, device="cuda")).logits.any()


@pytest.mark.parametrize("quant", ["int8", "nf4-double"])
def test_a_full_size_quantized_checkpoint_takes_no_disk(tmp_path, quant):
    models.write_hollow_checkpoint("llama-guard-3-8b", tmp_path, quant=quant)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    weights = models.weight_bytes("llama-guard-3-8b", quant)
    assert index["metadata"]["total_size"] == pytest.approx(weights, rel=1e-4)
    assert sum(path.stat().st_blocks * 512 for path in tmp_path.iterdir()) < 2**24


def test_a_layout_that_shapes_do_not_give_is_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match="cannot write a checkpoint under FineGrainedFP8Config"):
        models.write_hollow_checkpoint(tiny(), tmp_path, quant=transformers.FineGrainedFP8Config())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("function", [models.weight_bytes, models.load])
def test_fused_experts_are_named_as_unquantized(tiny, function):
    with pytest.warns(models.UnquantizedWeightsWarning) as caught:
        function(tiny("mixtral", num_key_value_heads=2), "nf4")
    [warning] = [each for each in caught if each.category is models.UnquantizedWeightsWarning]
    assert warning.filename == __file__
    assert str(warning.message) == (
        "3.00 MiB of this MixtralForCausalLM's weights stay unquantized: "
        "model.layers.*.mlp.experts.gate_up_proj (2.00 MiB), "
        "model.layers.*.mlp.experts.down_proj (1.00 MiB), model.layers.*.mlp.gate.weight (4.00 KiB)"
    )


@pytest.mark.parametrize(
    ("model_type", "quant"), [("llama", "nf4"), ("gpt2", "int8"), ("mixtral", "bf16")]
)
def test_embeddings_norms_and_plain_models_bring_no_warning(tiny, model_type, quant):
    with warnings.catch_warnings():
        warnings.simplefilter("error", models.UnquantizedWeightsWarning)
        config = tiny(model_type, num_key_value_heads=2)
        assert (
            models.weight_bytes(config, quant) >= models.load(config, quant).get_memory_footprint()
        )
