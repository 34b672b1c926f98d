"""Checkpoints that publishers ship quantized, and fallbacks that must not take their names."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from checkpoints import layout
from support import UPDATE, codes

from pytest_gpumem import models, simulator
from pytest_gpumem.models import shipped

pytestmark = pytest.mark.filterwarnings("ignore::pytest_gpumem.models.UnquantizedWeightsWarning")

PRESETS = {
    "fp8-dynamic": "FP8_DYNAMIC",
    "w4a16": "W4A16",
    "w8a8": "W8A8",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4",
}
"""compressed-tensors' own name for each format."""


def compress(config, preset, folder):
    """Write a real checkpoint, by the calls that llm-compressor makes."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    scheme = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, scheme)
    for name, parameter in model.named_parameters():
        if name.endswith(("scale", "zero_point")):  # in place of a calibration
            parameter.data.fill_(name.endswith("scale"))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize("quant", PRESETS)
def test_a_hollow_checkpoint_is_what_compressed_tensors_writes(tiny, measure, tmp_path, quant):
    compress(models.load_config(tiny()), PRESETS[quant], tmp_path / "real")
    models.write_hollow_checkpoint(tiny(), tmp_path / "hollow", quant=quant)
    assert layout(tmp_path / "hollow") == layout(tmp_path / "real")

    options = {"quant": quant, "allow_fallback": True}
    _, *real = measure(lambda: models.load(tmp_path / "real", **options))
    _, *hollow = measure(lambda: models.load(tmp_path / "hollow", **options))
    assert hollow == real


@pytest.mark.simulated
def test_a_hollow_checkpoint_in_fp8_is_what_transformers_writes(suite, tiny):
    dense = tiny(hidden_size=256, intermediate_size=512)
    suite.write(f"""
        import safetensors.torch, transformers
        from pytest_gpumem import models

        def layout(folder):
            [file] = folder.glob("*.safetensors")
            return {{n: (t.dtype, t.shape) for n, t in safetensors.torch.load_file(file).items()}}

        @pytest.mark.parametrize("model_type", ["llama", "mixtral"])
        def test_it(gpumem, tmp_path, model_type):
            config = {dense} | {{"model_type": model_type, "num_key_value_heads": 2}}
            with gpumem.phase("real") as real:
                quantized = models.load(config, transformers.FineGrainedFP8Config(), dtype="bf16")
            models.write_hollow_checkpoint(config, tmp_path / "hollow", quant="fp8")
            with gpumem.phase("hollow") as hollow:
                KEPT.append(models.load(tmp_path / "hollow", "fp8"))
            assert hollow.residual == real.residual == models.weight_bytes(config, "fp8")
            # transformers saves experts' scales fused, and publishers one by one.
            if model_type == "llama":
                quantized.save_pretrained(tmp_path / "real")
                assert layout(tmp_path / "hollow") == layout(tmp_path / "real")
    """)
    suite.run_fresh("--gpumem-simulate=h100-80gb").assert_outcomes(passed=2)


@pytest.mark.parametrize("quant", ["w4a16", "w8a8", "torchao-int8", "torchao-int4"])
def test_weight_bytes_is_what_loading_leaves(tiny, measure, quant):
    _, left, _ = measure(lambda: models.load(tiny(), quant))
    assert left == models.weight_bytes(tiny(), quant)


@pytest.mark.parametrize("quant", shipped.NAMES)
def test_a_checkpoints_own_config_needs_no_name(tiny, tmp_path, quant):
    models.write_hollow_checkpoint(tiny(), tmp_path, quant=quant)
    assert shipped.name_of(models.load_config(tmp_path).quantization_config) == quant
    assert models.weight_bytes(tmp_path) == models.weight_bytes(tiny(), quant)
    assert models.weight_bytes(tmp_path, "bf16") == models.weight_bytes(tiny(), "bf16")
    with pytest.raises(ValueError, match="already quantized, and not as nf4"):
        models.load(tmp_path, "nf4")


def test_real_weights_that_are_not_quantized_get_no_quantized_name(tiny, tmp_path):
    models.write_hollow_checkpoint(tiny(), tmp_path)
    with pytest.raises(ValueError, match="awq names a checkpoint that is already quantized"):
        models.load(tmp_path, "awq")


@pytest.mark.simulated  # an A100, which has no FP8
@pytest.mark.parametrize(("model_type", "quant"), [("llama", "fp8"), ("mixtral", "w4a16")])
def test_a_fallback_is_refused_unless_it_is_allowed(tiny, model_type, quant):
    config = tiny(model_type, num_key_value_heads=2)
    with pytest.raises(models.NotQuantizedError, match=r"model\.layers\.\*\.mlp"):
        models.load(config, quant)
    llm = models.load(config, quant, allow_fallback=True)
    assert max(llm.model.layers[0].mlp.parameters(), key=torch.numel).dtype == torch.bfloat16


@pytest.mark.skipif(bool(importlib.util.find_spec("gptqmodel")), reason="it is installed")
@pytest.mark.parametrize("quant", ["awq", "gptq"])
def test_a_missing_package_is_named(tiny, quant):
    with pytest.raises(ModuleNotFoundError, match="pip install gptqmodel"):
        models.load(tiny(), quant)


def test_torchao_names_the_experts_that_it_leaves(tiny):
    with pytest.warns(models.UnquantizedWeightsWarning, match="experts.gate_up_proj"):
        models.load(tiny("mixtral", num_key_value_heads=2), "torchao-int8")


def test_results_have_the_bits_and_a_first_pass_that_decompresses(suite, tiny):
    suite.write(f"""
        from pytest_gpumem import models

        @pytest.mark.parametrize("quant", ["w4a16", "nf4", "bf16"])
        def test_it(gpumem, quant):
            models.load({tiny(vocab_size=4)}, quant)(torch.ones(1, 2, dtype=int, device="cuda"))
    """)
    notes = {
        test["quant"]: {note["code"]: note["fields"] for note in test["coded_notes"]}
        for test in suite.run().tests.values()
    }
    assert 4 < notes["w4a16"]["quantized"]["bits"] < 4.3
    assert 4.5 < notes["nf4"]["quantized"]["bits"] < 5
    assert [quant for quant in notes if "decompressed" in notes[quant]] == ["w4a16"]
    assert "quantized" not in notes["bf16"]


@pytest.mark.parametrize("model", ["gemma-3-12b", "qwen3-vl-8b", "whisper-large-v3"])
def test_overrides_reach_every_part_of_a_model(tmp_path, model):
    models.write_hollow_checkpoint(model, tmp_path, dtype="fp16", num_hidden_layers=1)
    assert {dtype for dtype, _ in layout(tmp_path).values()} == {"F16"}
    names = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert any(".layers.0." in name for name in names)
    assert not any(".layers.1." in name for name in names)


@pytest.mark.parametrize(("model", "quant"), [("gpt-oss-20b", "w4a16"), ("llama-4-scout", "awq")])
def test_fused_experts_whose_layout_is_unknown_are_refused(model, quant):
    with pytest.raises(ValueError, match=f"experts fused, and their layout in {quant}"):
        models.weight_bytes(models.load_config(model, num_hidden_layers=1), quant)


def test_every_estimate_works_with_no_gpu(tiny):
    program = (
        "from pytest_gpumem import models\n"
        f"print(*(models.weight_bytes({tiny()}, quant) for quant in models.QUANTS))"
    )
    env = simulator.without_simulation(os.environ) | {"CUDA_VISIBLE_DEVICES": ""}
    sizes = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert sizes.split() == [str(models.weight_bytes(tiny(), quant)) for quant in models.QUANTS]


@pytest.mark.parametrize("scope", ["function", "module"])
def test_losing_a_quantization_fails_though_the_peak_does_not_rise(suite, tiny, monkeypatch, scope):
    suite.write(f"""
        import os
        from pytest_gpumem import models

        @pytest.fixture(scope={scope!r})
        def model():
            alloc(100)
            models.load({tiny()}, os.environ["QUANT"])

        def test_it(gpumem, model): alloc(1)
    """)
    monkeypatch.setenv("QUANT", "nf4")
    suite.run(UPDATE)
    found = {}
    for quant in ("nf4", "w4a16", "w8a8", "bf16"):
        monkeypatch.setenv("QUANT", quant)
        found[quant] = codes(suite.run()).get("test_it")
    lost = ["lost_quantization"]
    assert found == {"nf4": None, "w4a16": None, "w8a8": lost, "bf16": lost}
    suite.run(UPDATE)
    assert suite.run().ret == 0


def test_a_test_that_finds_its_model_loaded_has_lost_nothing(suite, tiny):
    source = f"""
        import functools
        from pytest_gpumem import models

        @functools.cache
        def model(): return models.load({tiny()}, "w4a16")

        def test_{{}}(gpumem): model(), alloc(1)
        def test_{{}}(gpumem): model(), alloc(1)
    """
    suite.write(source.replace("{}", "a", 1).replace("{}", "b"))
    suite.run(UPDATE)
    suite.write(source.replace("{}", "b", 1).replace("{}", "a"))
    assert suite.run().ret == 0


@pytest.mark.simulated
def test_a_fallback_of_the_experts_is_refused_beside_large_embeddings(tiny):
    with pytest.raises(models.NotQuantizedError):
        models.load(tiny("mixtral", num_key_value_heads=2, vocab_size=1 << 17), "w4a16")
