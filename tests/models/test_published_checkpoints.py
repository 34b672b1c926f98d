"""Hollow checkpoints against what others have published about the real ones, to the byte."""

import json

from pytest_gpumem import models


def written(folder, model, quant, **options):
    """The index's total_size, and each tensor's entry in its shard's header."""
    models.write_hollow_checkpoint(model, folder, quant=quant, **options)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    headers = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            headers |= json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return index["metadata"]["total_size"], {name: headers[name] for name in index["weight_map"]}


def under(prefix, tensors):
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def test_gpt_oss_20b_in_mxfp4(tmp_path):
    # github.com/rickymagal/Clocher, models/gpt-oss-20b/model.ie.json, commit a870cb68ba59
    size, tensors = written(tmp_path, "gpt-oss-20b", "mxfp4")
    assert (size, len(tensors)) == (13_761_264_768, 459)
    experts = under("model.layers.0.mlp.experts.", tensors)
    assert {name: (t["dtype"], t["shape"]) for name, t in experts.items()} == {
        "gate_up_proj_blocks": ("U8", [32, 5760, 90, 16]),
        "gate_up_proj_scales": ("U8", [32, 5760, 90]),
        "gate_up_proj_bias": ("BF16", [32, 5760]),
        "down_proj_blocks": ("U8", [32, 2880, 90, 16]),
        "down_proj_scales": ("U8", [32, 2880, 90]),
        "down_proj_bias": ("BF16", [32, 2880]),
    }


def test_qwen3_8b_in_awq(tmp_path):
    # github.com/tutu04538/vllm-from-scratch, docs/step119_alignment.md, commit 929fb1ffcdf9, adds
    # up the real tensors once loaded. An index has been quoted with 2 MiB more than they hold.
    assert written(tmp_path, "qwen3-8b", "awq")[0] == 6_098_479_104


def test_deepseek_v3_in_awq_but_for_its_routers(tmp_path):
    # github.com/kvcache-ai/sglang_awq, model.safetensors.index.json, commit 1e697f11a5da. Groups
    # of 64 and routers in 16 bits are inferred from its total, which leaves out its extra layer 61.
    awq = {"quant_method": "awq", "bits": 4, "group_size": 64}
    config = models.load_config("deepseek-v3").to_dict() | {"quantization_config": awq}
    size, tensors = written(tmp_path, config, "awq")
    router = under("model.layers.3.mlp.gate.", tensors)
    assert router.keys() == {"weight", "e_score_correction_bias"}
    assert {t["dtype"] for t in router.values()} == {"F32"}  # as transformers keeps them
    assert size - 58 * 256 * (7168 + 1) * 2 == 364_589_799_936
    for layer in ("mlp.experts.255.up_proj", "mlp.shared_experts.up_proj", "self_attn.kv_b_proj"):
        assert under(f"model.layers.3.{layer}.", tensors).keys() == {"qweight", "qzeros", "scales"}


def test_qwen2_5_7b_in_gptq(tmp_path):
    # github.com/new-TonyWang/vllm, docs/design/weight-update/model-reload-results.md,
    # commit 8acd0f7fd36c
    widths = {"hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064}
    counts = {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    size, tensors = written(tmp_path, {"model_type": "qwen2", **widths, **counts}, "gptq")
    assert (size, len(tensors)) == (5_575_277_568, 927)
    # github.com/QwenLM/Qwen/issues/775 names the parts, for an earlier Qwen.
    parts = under("model.layers.0.mlp.up_proj.", tensors)
    assert parts.keys() == {"qweight", "qzeros", "scales", "g_idx"}


def test_qwen3_30b_a3b_in_fp8_with_the_rest_in_fp32(tmp_path):
    # The same file of new-TonyWang/vllm. That the rest is in fp32 is inferred from its total.
    size, tensors = written(tmp_path, "qwen3-30b-a3b", "fp8", dtype="fp32")
    assert (size, len(tensors)) == (32_444_792_832, 37_491)


def test_qwen3_8b_in_fp8_but_for_its_scales(tmp_path):
    # github.com/aien-dev/omega-bridge, native/renda8b/README.md and checkpoint.om,
    # commit 806ef588f154. The real scales are in bf16, and ours in fp32 as transformers keeps them.
    size, tensors = written(tmp_path, "qwen3-8b", "fp8")
    scales = [t["shape"] for t in tensors.values() if t["dtype"] == "F32"]
    assert (size - 2 * sum(r * c for r, c in scales), len(tensors)) == (9_436_551_168, 651)
    parts = under("model.layers.0.mlp.down_proj.", tensors)
    assert {name: (t["dtype"], t["shape"]) for name, t in parts.items()} == {
        "weight": ("F8_E4M3", [4096, 12288]),
        "weight_scale_inv": ("F32", [32, 96]),
    }
