import pytest
import torch
import transformers
from support import checks_failed

from pytest_gpumem import models

ARCHITECTURES = {
    "llama": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "gpt2": {},  # Conv1D layers, whose weights are transposed
    "opt": {"ffn_dim": 250, "word_embed_proj_dim": 64},
    "mixtral": {"num_key_value_heads": 2},  # experts, which bitsandbytes leaves alone
    "gemma2": {"head_dim": 16, "sliding_window": 8},
    "t5": {"d_ff": 128, "d_kv": 8},  # some layers stay in fp32
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_weights_are_right_to_the_byte(tiny, measure, model_type):
    config = tiny(model_type, **ARCHITECTURES[model_type])
    models.load(config, "nf4-double")  # bitsandbytes keeps a table from its first use
    quants = ["fp16", "int8", "nf4-double"]  # test_shipped.py has the other libraries' formats
    quants += ["fp32", "bf16", "nf4", "fp4"] * (model_type == "llama")
    for quant in quants:
        _, held, _ = measure(lambda quant=quant: models.load(config, quant))
        assert models.weight_bytes(config, quant) == held, quant


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_8bit": True, "llm_int8_skip_modules": ["mlp", "q_proj", "lm_head"]},
        {"load_in_8bit": True, "llm_int8_has_fp16_weight": True},
        {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
    ],
)
def test_weights_under_a_users_bitsandbytes_config(tiny, measure, options):
    config, quant = tiny(dtype="float16"), transformers.BitsAndBytesConfig(**options)
    assert models.weight_bytes(config, quant) == measure(lambda: models.load(config, quant))[1]


# In billions.
PARAMETERS = {
    "deepseek-v3": 671.13,  # 671.03, and its routers are in fp32
    "gemma-3-12b": 12.19,
    "gpt-oss-20b": 20.91,
    "llama-3.2-1b": 1.24,
    "llama-4-scout": 108.64,
    "mixtral-8x7b": 46.7,
    "qwen3-30b-a3b": 30.53,
    "qwen3-8b": 8.19,
    "qwen3-vl-8b": 8.77,
    "whisper-large-v3": 1.54,
    "llama-2-7b": 6.74,
    "llama-3-70b": 70.55,
    "llama-3-8b": 8.03,
    "llama-guard-3-8b": 8.03,
    "opt-350m": 0.33,
    "qwen-1.8b": 1.84,
    "qwen2.5-0.5b": 0.49,
}


def test_shipped_shapes_have_their_models_sizes():
    sizes = {name: round(models.weight_bytes(name) / 2e9, 2) for name in models.known_models()}
    assert sizes == PARAMETERS


def test_changed_fields_reach_those_derived_from_them():
    config = models.load_config("qwen-1.8b", num_hidden_layers=2)
    assert len(config.layer_types) == 2
    assert len(models.load_config(config, num_hidden_layers=3).layer_types) == 3
    assert models.load_config("llama-2-7b", hidden_size=1024).head_dim == 32


@pytest.mark.parametrize("model_type", [name for name in ARCHITECTURES if name != "t5"])
def test_cache_and_logits_are_what_a_pass_returns(tiny, measure, model_type):
    config = tiny(model_type, dtype="float32", **ARCHITECTURES[model_type])
    llm = models.load(config, experts_implementation="eager")
    with torch.no_grad():
        out = llm(torch.ones(3, 20, dtype=torch.long, device="cuda"))
    assert models.logits_bytes(config, 20, batch=3) == out.logits.nbytes
    with torch.no_grad():  # with which a sliding layer lets go of the prompt
        llm(torch.ones(3, 1, dtype=torch.long, device="cuda"), past_key_values=out.past_key_values)
    freed = -measure(out.past_key_values.layers.clear)[1]
    assert models.kv_cache_bytes(config, 21, batch=3) == freed


def test_a_recurrent_models_state_does_not_grow_with_the_prompt(tiny):
    short, long = (models.kv_cache_bytes(tiny("mamba"), tokens) for tokens in (4, 8))
    assert short == long > 0


def test_full_size_figures():
    assert models.kv_cache_bytes("llama-3-8b", 8192) == 2 * 32 * 8 * 128 * 8192 * 2
    assert models.kv_cache_bytes("opt-350m", 0) == 0
    assert models.logits_bytes("llama-3-8b", 8192, dtype="fp32") == 8192 * 128_256 * 4


def test_estimates_plug_into_the_gate(suite):
    suite.write(
        """
        from pytest_gpumem import models

        SMALL = models.load_config("llama-2-7b", num_hidden_layers=1)

        @pytest.mark.gpumem(estimate=models.weight_bytes, max_undershoot="15%")
        @pytest.mark.parametrize("quant", ["nf4"])
        @pytest.mark.parametrize("model", [SMALL], ids=["small"])
        @pytest.mark.parametrize("loaded_as", ["nf4", "fp16"])
        def test_load(loaded_as, model, quant):
            models.load(model, loaded_as)
        """
    )
    run = suite.run()
    assert checks_failed(run.tests["test_load[nf4-small-nf4]"]) == []
    assert checks_failed(run.tests["test_load[fp16-small-nf4]"]) == ["estimate"]


@pytest.mark.parametrize("tokens", [-1, 1.5, "8", True, None])
@pytest.mark.parametrize("estimate", [models.kv_cache_bytes, models.logits_bytes])
def test_a_bad_count_is_refused(estimate, tokens):
    with pytest.raises(ValueError, match="tokens must be a whole number"):
        estimate("opt-350m", tokens)


def test_what_cannot_be_worked_out_is_refused(tiny):
    with pytest.raises(ValueError, match="unknown quantization 'int4'"):
        models.weight_bytes("opt-350m", "int4")
    with pytest.raises(ValueError, match="cannot estimate weights under FineGrainedFP8Config"):
        models.weight_bytes("opt-350m", transformers.FineGrainedFP8Config())
    with pytest.raises(ValueError, match="cannot work out the cache of T5"):
        models.kv_cache_bytes(tiny("t5"), 8)
    with pytest.raises(ValueError, match="no vocabulary"):
        models.logits_bytes({"model_type": "vit"}, 8)
    with pytest.raises(ValueError, match="no field 'num_layers'"):
        models.load_config("llama-2-7b", num_layers=2)


def test_a_sliding_window_bounds_the_cache():
    config = models.load_config("gemma-3-12b", num_hidden_layers=6)  # five slide, and one does not
    each = 2 * 8 * 256 * 2
    windows = 5 * 8  # each sliding layer keeps its window's size in a tensor
    assert models.kv_cache_bytes(config, 1000) == 6 * 1000 * each + windows
    assert models.kv_cache_bytes(config, 8192) == (5 * 1024 + 8192) * each + windows


def test_latent_attention_is_counted_as_servers_keep_it():
    # "70 KB a token", in Zhao et al., "Insights into DeepSeek-V3" (2025), table 1.
    assert models.kv_cache_bytes("deepseek-v3", 1, latent=True) == 70_272


@pytest.mark.parametrize(("cache_quant", "bits"), [("fp8", 8), ("int8", 8.5), ("int4", 4.5)])
def test_a_quantized_cache_counts_its_scales(cache_quant, bits):
    plain = models.kv_cache_bytes("llama-3.2-1b", 64)
    assert models.kv_cache_bytes("llama-3.2-1b", 64, cache_quant=cache_quant) == plain * bits / 16
