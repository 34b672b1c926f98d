"""Training libraries on the simulator, for the table in docs/training.md.

    pytest benchmarks/training_libraries.py --gpumem-simulate=a100-40gb -v

A library that is not installed is skipped. Nothing is downloaded: the models are small and random.
"""

import os

import pytest
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

WORDS = 512
pytestmark = pytest.mark.gpumem(baseline=False)
one_of_eight = pytest.mark.gpumem(world_size=8, rank=3)


def llama(**options):
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **shape, **options))


def loss_of(model):
    tokens = torch.arange(64, device="cuda").view(1, -1)
    return model(tokens, labels=tokens, use_cache=False).loss


def assert_is_untrained(loss):
    """A model that knows nothing gives every word the same chance."""
    assert float(loss) == pytest.approx(torch.tensor(WORDS).log().item(), rel=0.1)


def take_steps(model, optimizer):
    for _ in range(2):
        (loss := loss_of(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_is_untrained(loss.detach())


@pytest.mark.parametrize("ranks", ["one card", pytest.param("one of 8", marks=one_of_eight)])
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl(method, ranks, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(n): n for n in range(WORDS)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="2")
    row = {"prompt": "5 6 7 ", "chosen": "8 9 ", "rejected": "10 11 "}
    rows = [row if method == "DPO" else {"text": "5 6 7 8 9 "}] * 64
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "save_strategy": "no"}
    trainer = getattr(trl, f"{method}Trainer")(
        model=llama(),
        **({"ref_model": llama()} if method == "DPO" else {}),
        args=getattr(trl, f"{method}Config")(str(tmp_path), report_to=[], **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    assert trainer.train().training_loss > 0
    assert trainer.args.world_size == (8 if dist.is_initialized() else 1)


@one_of_eight
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed(stage, tmp_path):
    deepspeed, model = pytest.importorskip("deepspeed"), llama()
    zero = {"stage": stage, "reduce_bucket_size": 2**20, "allgather_bucket_size": 2**20}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    assert_is_untrained(loss_of(engine).detach())
    for _ in range(2):
        engine.backward(loss_of(engine))
        engine.step()
    engine.save_checkpoint(tmp_path)
    assert list(tmp_path.rglob("*optim_states.pt"))
    engine.destroy()


@pytest.mark.gpumem(world_size=16, rank=5)
@pytest.mark.parametrize("experts", [None, 8])
def test_megatron_core(experts):
    if not hasattr(torch.jit, "script"):
        pytest.skip("Megatron-Core 0.16 imports torch.jit.script, which this torch lacks")
    pytest.importorskip("megatron.core")
    from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # undefined without Transformer Engine
    sizes = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 4}
    if experts:
        sizes |= {"tensor_model_parallel_size": 1, "expert_model_parallel_size": 4}
    parallel_state.initialize_model_parallel(**sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=128,
        num_attention_heads=4,
        pipeline_dtype=torch.float32,
        add_bias_linear=False,
        num_moe_experts=experts,
        moe_token_dispatcher_type="alltoall",
        **sizes,
    )
    layer = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=experts)
    stage = GPTModel(config, layer, WORDS, 64, pre_process=False, post_process=False).cuda()
    sharding = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    stage = distributed.DistributedDataParallel(config, sharding, stage)
    settings = optimizer.OptimizerConfig(lr=1e-3, use_distributed_optimizer=True)
    adam = optimizer.get_megatron_optimizer(settings, [stage])
    get_forward_backward_func()(
        forward_step_func=lambda _, model: (model(None, None, None), None),
        data_iterator=None,
        model=stage,
        num_microbatches=4,
        seq_length=64,
        micro_batch_size=1,
    )
    stage.finish_grad_sync()
    succeeded, *_ = adam.step()
    assert succeeded


@one_of_eight
@pytest.mark.parametrize("offload", [False, True])
def test_fsdp2(offload):
    from torch.distributed import fsdp

    model = llama()
    policy = fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, offload_policy=policy)
    take_steps(model, torch.optim.AdamW(model.parameters(), lr=1e-5))


def test_liger():
    liger, model = pytest.importorskip("liger_kernel.transformers"), llama().cuda()
    plain = loss_of(model).item()
    liger.apply_liger_kernel_to_llama(model=model, rope=False)
    assert loss_of(model.train()).item() == pytest.approx(plain, rel=1e-4)
    take_steps(model, torch.optim.AdamW(model.parameters(), lr=1e-5))


def test_torchao():
    optim, model = pytest.importorskip("torchao.optim"), llama().cuda()
    weights = [model.lm_head.weight]  # each new shape is compiled
    take_steps(model, adam := optim.AdamW8bit(weights, lr=1e-5))
    assert adam.state[weights[0]]["exp_avg"].codes.dtype == torch.uint8


def test_flex_attention():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    heads = [torch.randn(1, 2, 128, 64, device="cuda", requires_grad=True) for _ in range(3)]
    causal = create_block_mask(lambda b, h, query, key: query >= key, None, None, 128, 128)
    outputs = (
        torch.compile(flex_attention)(*heads, block_mask=causal),
        torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True),
    )
    ours, right = ([each, *torch.autograd.grad(each.sum(), heads)] for each in outputs)
    torch.testing.assert_close(ours, right, atol=1e-3, rtol=1e-3)
