import gc
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

from pytest_gpumem import models, simulator


def query_layer(llm):
    return llm.model.layers[0].self_attn.q_proj


@pytest.fixture
def real_checkpoint(tiny, tmp_path):
    """A folder of random bf16 weights, and its embedding table."""
    llm = transformers.LlamaForCausalLM(models.load_config(tiny())).to(torch.bfloat16)
    llm.save_pretrained(tmp_path / "real")
    return tmp_path / "real", llm.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("quant", "stored"),
    [
        (None, torch.bfloat16),
        ("none", torch.bfloat16),
        ("fp32", torch.float32),
        ("fp16", torch.float16),
        ("bf16", torch.bfloat16),
        ("int8", torch.int8),
        ("nf4", torch.uint8),
        ("fp4", torch.uint8),
        ("nf4-double", torch.uint8),
    ],
)
def test_each_quantization_loads_and_generates(tiny, quant, stored):
    llm = models.load(tiny(dtype="bfloat16"), quant)
    weight = query_layer(llm).weight
    assert (weight.dtype, weight.device.type, llm.training) == (stored, "cuda", False)
    if stored == torch.uint8:
        assert weight.quant_state.quant_type == quant[:3]
        assert weight.quant_state.nested == (quant == "nf4-double")
    tokens = llm.generate(torch.ones(1, 3, dtype=torch.long, device="cuda"), max_new_tokens=2)
    assert tokens.tolist() == [[1, 1, 1, 0, 0]]  # every logit is zero, and the first wins


def test_dtype_sets_what_is_not_quantized(tiny):
    llm = models.load(tiny(), "nf4", dtype="bf16")
    assert llm.lm_head.weight.dtype == query_layer(llm).compute_dtype == torch.bfloat16


def test_a_quantization_config_is_passed_on(tiny):
    quant = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["q_proj"])
    llm = models.load(tiny(dtype="float16"), quant)
    assert query_layer(llm).weight.dtype == torch.float16
    assert llm.model.layers[0].self_attn.k_proj.weight.dtype == torch.int8


@pytest.mark.parametrize("quant", ["fp16", "int8", "nf4"])
@pytest.mark.parametrize("tied", [True, False])
def test_tied_weights_stay_tied(tiny, quant, tied):
    llm = models.load(tiny(tie_word_embeddings=tied), quant)
    assert (llm.lm_head.weight is llm.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("quant", ["fp16", "nf4"])
def test_the_peak_is_the_same_whatever_is_cached(tiny, measure, quant):
    # transformers warms up the allocator with one block, whose size depends on the cache.
    config = tiny("mixtral", num_key_value_heads=2, num_hidden_layers=4)
    peaks = set()
    for cached in (0, 1 << 19, 1 << 30):
        torch.cuda.empty_cache()
        torch.empty(cached, dtype=torch.uint8, device="cuda")
        peaks.add(measure(lambda: models.load(config, quant))[2])
    assert len(peaks) == 1


def test_weights_arrive_on_one_thread_so_that_no_race_moves_the_peak(tiny, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "0")
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *_: pytest.fail("used a thread"))
    assert models.load(tiny(), "fp16").device.type == "cuda"
    assert os.environ["HF_DEACTIVATE_ASYNC_LOAD"] == "0"


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@pytest.mark.parametrize("quant", ["bf16", "nf4"])
def test_hollow_and_real_weights_need_the_same_memory(tiny, measure, tmp_path, model_type, quant):
    config = models.load_config(tiny(model_type, num_key_value_heads=2, tie_word_embeddings=True))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    real = measure(lambda: models.load(tmp_path, quant))[1:]
    assert measure(lambda: models.load(tmp_path, quant, weights=False))[1:] == real


def test_a_folder_gives_its_real_weights_unless_told_not_to(real_checkpoint):
    folder, embeddings = real_checkpoint
    assert torch.equal(models.load(folder).model.embed_tokens.weight.cpu(), embeddings)
    hollow = models.load(str(folder), weights=False).model.embed_tokens.weight
    assert hollow.shape == embeddings.shape
    assert not hollow.any()


def test_a_hub_name_needs_only_its_config(tiny, tmp_path, monkeypatch):
    # huggingface_hub 1.x calls home for its telemetry, even under local_files_only.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    models.load_config(tiny()).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    llm = models.load("someone/tiny", weights=False, cache_dir=tmp_path, local_files_only=True)
    assert llm.lm_head.weight.shape == (512, 128)


def test_a_short_name_can_be_cut_down():
    llm = models.load("Llama-2-7b", "nf4", num_hidden_layers=1, attn_implementation="eager")
    assert len(llm.model.layers) == 1
    assert llm.lm_head.weight.shape == (32000, 4096)
    assert llm.config._attn_implementation == "eager"


def test_the_class_follows_the_config_or_the_user(tiny):
    def loaded(config, **options):
        return type(models.load(config, **options)).__name__

    assert loaded(tiny("t5", d_ff=64, d_kv=8)) == "T5ForConditionalGeneration"
    assert loaded(tiny("bert", architectures=["BertForMaskedLM"])) == "BertForMaskedLM"
    whisper = {"model_type": "whisper", "encoder_layers": 1, "decoder_layers": 1, "d_model": 12}
    assert loaded(whisper) == "WhisperForConditionalGeneration"
    llava = {
        "model_type": "llava",
        "text_config": tiny(),
        "vision_config": tiny("clip_vision_model"),
    }
    assert loaded(llava) == "LlavaForConditionalGeneration"
    assert loaded(tiny("vit")) == "ViTModel"
    assert loaded(tiny(), model_class=transformers.AutoModel) == "LlamaModel"


def test_a_device_map_spreads_the_model(tiny, two_gpus):
    llm = models.load(tiny(num_hidden_layers=8), "nf4", device_map="auto")
    assert len({weight.device for weight in llm.parameters()}) >= 2


def test_loading_leaves_nothing_behind(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("HF_DEACTIVATE_ASYNC_LOAD", raising=False)
    config = models.load_config(tiny())
    before = config.to_dict()
    models.load(config, "nf4")
    with pytest.raises(ValueError, match="device_map"):
        models.load(config, device_map="nowhere")
    assert config.to_dict() == before
    assert not list(tmp_path.glob("gpumem-*"))
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_the_checkpoint_lives_as_long_as_layers_are_offloaded_to_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    llm = models.load(tiny(), device_map={"model": 0, "lm_head": "disk"})
    with torch.no_grad():
        assert llm(torch.ones(1, 3, dtype=torch.long, device="cuda")).logits.shape == (1, 3, 512)
    del llm
    gc.collect()
    assert not list(tmp_path.glob("gpumem-*"))


def test_a_hollow_checkpoint_is_sharded_complete_and_takes_no_disk(tmp_path):
    models.write_hollow_checkpoint("llama-2-7b", tmp_path)
    shards = [path.stat() for path in tmp_path.glob("*.safetensors")]
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 2 * 6_738_415_616
    assert max(shard.st_size for shard in shards) < 2**31 + 2**20
    assert sum(shard.st_blocks * 512 for shard in shards) < 2**24


def test_from_pretrained_finds_every_weight_in_small_shards(tiny, tmp_path):
    models.write_hollow_checkpoint(tiny(), tmp_path, shard_size="100 KiB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    _, problems = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True, use_kernels=False
    )
    assert not any(problems.values())


def test_zeros_never_replace_real_weights(real_checkpoint):
    folder, _ = real_checkpoint
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(FileExistsError, match="give a new folder"):
        models.write_hollow_checkpoint(folder, folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ("opt-350m", {"quant": "int4"}, ValueError, "unknown quantization 'int4'.*nf4, fp4"),
        ("opt-350m", {"quant": 4}, ValueError, "unknown quantization 4"),
        ("opt-350m", {"quant": {"load_in_4bit": True}}, ValueError, "unknown quantization"),
        ("opt-350m", {"quant": "fp16", "dtype": "bf16"}, ValueError, "give only one"),
        ("opt-350m", {"dtype": "int8"}, ValueError, "unknown dtype 'int8'"),
        ("opt-350m", {"quantization_config": {}}, TypeError, "as quant="),
        ("opt-350m", {"weights": True}, ValueError, "shapes and no weights"),
        ("./llama2-7b", {}, OSError, "Did you mean 'llama-2-7b'"),
        (Path("someone/model"), {}, FileNotFoundError, "no such folder"),
        ({"hidden_size": 8}, {}, ValueError, "model_type is None"),
        ({"model_type": "lama"}, {}, ValueError, "model_type is 'lama'"),
        (7, {}, TypeError, "cannot take a model from int"),
    ],
)
def test_bad_input_is_named(model, options, error, message):
    with pytest.raises(error, match=message):
        models.load(model, **options)


def test_a_quantized_checkpoints_layout_is_not_guessed(tiny):
    config = tiny(quantization_config={"quant_method": "hqq", "bits": 4})
    with pytest.raises(ValueError, match="hqq, whose layout is not known"):
        models.load(config)
    assert query_layer(models.load(config, "int8")).weight.dtype == torch.int8


def test_a_quantized_checkpoint_is_never_loaded_under_another_name(real_checkpoint, tmp_path):
    models.load(real_checkpoint[0], "nf4").save_pretrained(saved := tmp_path / "nf4")
    for other in ("int8", "fp4", "nf4-double"):
        with pytest.raises(ValueError, match=f"already quantized, and not as {other};"):
            models.load(saved, other)
    with pytest.warns(UserWarning, match="from the model will be used"):
        assert query_layer(models.load(saved, "nf4")).weight.quant_state.quant_type == "nf4"
    assert query_layer(models.load(saved)).weight.quant_state.quant_type == "nf4"
    assert query_layer(models.load(saved, "int8", weights=False)).weight.dtype == torch.int8


def test_the_old_name_of_dtype_is_not_ignored(real_checkpoint):
    assert models.load(real_checkpoint[0], torch_dtype=torch.float16).dtype == torch.float16


@pytest.mark.parametrize("package", ["transformers", "accelerate", "bitsandbytes"])
def test_a_missing_extra_is_named(tiny, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    message = f"needs {package}; run: pip install {package}$"
    with pytest.raises(ModuleNotFoundError, match=message):
        models.load(tiny(), "nf4")


def test_only_quantizing_needs_bitsandbytes(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert models.load(tiny(), "fp16").dtype == torch.float16


WITHOUT_A_GPU = """
import sys
from pytest_gpumem import models, simulator
assert not {"torch", "transformers"} & set(sys.modules)
print(models.weight_bytes("opt-350m", "int8"), "bitsandbytes" in sys.modules)
print(models.load("opt-350m", device_map="cpu", num_hidden_layers=1).device)
models.load("opt-350m")
"""


def test_without_a_gpu_estimates_work_and_load_points_to_the_simulator():
    env = simulator.without_simulation(os.environ) | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_GPU], env=env, capture_output=True, text=True
    )
    assert run.stdout.split() == [str(models.weight_bytes("opt-350m", "int8")), "False", "cpu"]
    assert "--gpumem-simulate" in run.stderr.splitlines()[-1]
