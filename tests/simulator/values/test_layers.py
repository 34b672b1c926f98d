"""Layers give the CPU's outputs and gradients, whichever CUDA back end they take."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_gpumem.simulator.values import events

pytestmark = pytest.mark.fresh_process

BACK_ENDS = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]


def results(function, inputs, device, dtype):
    """The output and all gradients. On the CPU they are fp32, from the same rounded numbers."""
    precision = dtype if device == "cuda" else torch.float32
    leaves = [x.to(dtype).to(device, precision, copy=True).requires_grad_() for x in inputs]
    parameters = []
    if isinstance(function, nn.Module):
        function = copy.deepcopy(function).to(dtype).to(device, precision)
        parameters = list(function.parameters())
    output = function(*leaves)
    output = output[0] if isinstance(output, tuple) else output
    weights = torch.arange(output.numel()).sin().view(output.shape).to(dtype).to(output)
    grads = torch.autograd.grad(output, leaves + parameters, weights)
    return [tensor.detach().cpu().float() for tensor in (output, *grads)]


def assert_like_cpu(function, *shapes, dtype=torch.float32, notes=(), modelled=()):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    start = events.checkpoint()
    actual = results(function, inputs, "cuda", dtype)
    tolerance = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}[dtype]
    expected = results(function, inputs, "cpu", dtype)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert events.since(start).notes == (
        *(f"workspace modelled: {note}" for note in modelled),
        *(f"workspace not modelled: {note}" for note in notes),
    )


def attention(back_end, **options):
    def attend(*tensors):
        with sdpa_kernel(getattr(SDPBackend, back_end if tensors[0].is_cuda else "MATH")):
            return F.scaled_dot_product_attention(*tensors, **options)

    return attend


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_attention(back_end):
    check = {"dtype": torch.float16, "notes": ["attention (cuDNN)"] * ("CUDNN" in back_end)}
    query, key, few_heads = (2, 4, 40, 16), (2, 4, 24, 16), (2, 2, 24, 16)
    assert_like_cpu(attention(back_end, is_causal=True), query, query, query, **check)
    assert_like_cpu(attention(back_end, scale=0.1), query, key, key, **check)
    if back_end != "EFFICIENT_ATTENTION":
        assert_like_cpu(attention(back_end, enable_gqa=True), query, few_heads, few_heads, **check)
    if back_end in ("EFFICIENT_ATTENTION", "MATH"):
        assert_like_cpu(attention(back_end, is_causal=True), query, key, key, **check)
        assert_like_cpu(attention(back_end), query, key, key, (2, 1, 40, 24), **check)


def test_long_attention_is_computed_in_blocks():
    shape = (1, 2, 1600, 8)
    assert_like_cpu(attention("EFFICIENT_ATTENTION", is_causal=True), shape, shape, shape)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_attention_drops_the_same_weights_in_both_passes(back_end):
    query = torch.zeros(1, 1, 64, 64, dtype=torch.float16, device="cuda")
    identity = torch.eye(64).to(query)[None, None]
    value = identity.clone().requires_grad_()
    weights = attention(back_end, dropout_p=0.25)(query, query, value)
    weights.backward(identity)
    assert 0.2 < (weights == 0).float().mean() < 0.3
    assert weights.max().item() == pytest.approx(1 / 64 / 0.75, rel=1e-2)
    assert torch.equal(value.grad, weights.mT)


@pytest.mark.parametrize("kind", ["flash", "efficient"])
def test_attention_over_packed_sequences(kind):
    def attend(query, key, value):
        if not query.is_cuda:
            parts = zip(
                *(x.transpose(0, 1).split([4, 7], 1) for x in (query, key, value)), strict=True
            )
            outputs = [F.scaled_dot_product_attention(*part, is_causal=True) for part in parts]
            return torch.cat(outputs, 1).transpose(0, 1)
        starts = torch.tensor([0, 4, 11], dtype=torch.int32, device="cuda")
        if kind == "flash":
            return torch.ops.aten._flash_attention_forward(
                query, key, value, starts, starts, 7, 7, 0.0, True, False
            )
        return torch.ops.aten._efficient_attention_forward(
            query[None], key[None], value[None], None, starts, starts, 7, 7, 0.0, 1, True
        )[0][0]

    assert_like_cpu(attend, *[(11, 2, 16)] * 3, dtype=torch.float16)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_convolutions(dtype):
    note, check = ["convolution (cuDNN)"], {"dtype": getattr(torch, dtype)}
    last = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    assert_like_cpu(last, (2, 3, 6, 6), **check, notes=note)
    check |= {"modelled": note, "notes": note if dtype == "float32" else ()}  # its backward pass
    assert_like_cpu(nn.Conv1d(4, 6, 3, stride=2, groups=2), (2, 4, 9), **check)
    assert_like_cpu(nn.ConvTranspose3d(2, 3, 2, 2, output_padding=1), (1, 2, 3, 3, 3), **check)


def test_convolutions_that_use_no_cudnn_are_not_marked():
    assert_like_cpu(nn.Conv2d(4, 8, 3, groups=4), (2, 4, 6, 6))
    with torch.backends.cudnn.flags(enabled=False):
        assert_like_cpu(nn.Conv2d(3, 4, 3), (2, 3, 6, 6))


def test_batch_norm_and_its_running_statistics():
    assert_like_cpu(nn.BatchNorm2d(3), (4, 3, 5, 5), notes=["batch_norm (cuDNN)"])
    assert_like_cpu(nn.BatchNorm2d(3).eval(), (4, 3, 5, 5))
    batch, on_cpu, on_gpu = torch.randn(4, 3, 5, 5), nn.BatchNorm2d(3), nn.BatchNorm2d(3).cuda()
    on_cpu(batch), on_gpu(batch.cuda())
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), check_device=False)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_norms_and_softmax(dtype):
    for layer in (nn.LayerNorm(16), nn.RMSNorm(16, eps=1e-5), nn.GroupNorm(2, 4), nn.LogSoftmax(2)):
        assert_like_cpu(layer, (3, 4, 16), dtype=getattr(torch, dtype))


def test_half_precision_products_in_either_layout():
    left, right = (3, 1100), (1100, 600)
    check = {"dtype": torch.float16}
    assert_like_cpu(lambda a, b: a @ b, left, right, **check)
    assert_like_cpu(lambda a, b: a @ b.T, left, right[::-1], **check)
    assert_like_cpu(lambda c, a, b: c.addmm(a, b, beta=2, alpha=0.5), (600,), left, right, **check)


@pytest.mark.parametrize("cudnn", [True, False])
def test_recurrent_layers(cudnn):
    layers = [
        nn.LSTM(5, 6, 2, bidirectional=True),
        nn.LSTM(5, 6, 2, proj_size=3, batch_first=True),
        nn.GRU(5, 6, 2, bias=False),
        nn.RNN(5, 6, nonlinearity="relu"),
    ]
    with torch.backends.cudnn.flags(enabled=cudnn):
        for layer in layers:
            assert_like_cpu(layer, (4, 3, 5), notes=["rnn (cuDNN)"] * cudnn)


def test_recurrent_dropout_is_fresh_each_call_and_matches_its_backward_pass():
    layer = nn.RNN(32, 32, 2, nonlinearity="relu", bias=False, dropout=0.5).cuda()
    for name, weight in layer.named_parameters():
        nn.init.eye_(weight) if "_ih_" in name else nn.init.zeros_(weight)
    ones = torch.ones(1, 4, 32, device="cuda", requires_grad=True)
    first, second = layer(ones)[0], layer(ones)[0]
    first.sum().backward()
    assert first.unique().tolist() == [0, 2]
    assert not torch.equal(first, second)
    assert torch.equal(ones.grad, first)


def test_ctc_loss_wherever_its_targets_and_lengths_are():
    def loss(scores, dtype, targets_follow, lengths_follow, reduction):
        def place(numbers, follows):
            return torch.tensor(numbers, dtype=dtype, device=scores.device if follows else "cpu")

        targets = place([1, 2, 3, 2, 2, 4], targets_follow)
        lengths = place([10, 10], lengths_follow), place([3, 3], lengths_follow)
        return F.ctc_loss(scores.log_softmax(2), targets, *lengths, reduction=reduction)

    either = (False, True)
    for case in itertools.product((torch.int32, torch.int64), either, either, ("sum", "mean")):
        dtype, _, lengths_follow, reduction = case
        function, cudnn = (lambda x, case=case: loss(x, *case)), dtype == torch.int32
        # Here torch itself divides cuDNN's result by lengths that it has left on the CPU.
        if cudnn and reduction == "mean" and not lengths_follow:
            continue
        assert_like_cpu(function, (10, 2, 5), notes=["ctc_loss (cuDNN)"] * cudnn)


@pytest.mark.fresh_process(TORCH_CUDNN_V8_API_DISABLED="1")
def test_cudnns_older_convolutions_are_refused_by_name():
    with pytest.raises(RuntimeError, match=r"cudnn\w+ is not supported on pytest-gpumem"):
        nn.Conv2d(3, 4, 3).cuda()(torch.ones(1, 3, 6, 6, device="cuda"))


def test_encoder_fast_path_on_a_padded_batch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, batch_first=True), 2).eval()
    batch, padding = torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[2], [4]])
    with torch.no_grad():
        expected = encoder(batch, src_key_padding_mask=padding)
        actual = encoder.cuda()(batch.cuda(), src_key_padding_mask=padding.cuda())
    torch.testing.assert_close(actual.cpu(), expected)


def test_closed_libraries_are_named_and_compiled_operators_are_not_marked():
    assert_like_cpu(
        lambda x: torch.fft.rfft(x).abs(), (3, 8), notes=["fft_c2c (cuFFT)", "fft_r2c (cuFFT)"]
    )
    assert_like_cpu(torch.linalg.svdvals, (4, 4), notes=["linalg_svd (cuSOLVER)"])
    assert_like_cpu(lambda x: x.tanh().mul(0.9).erfinv().prod(0), (3, 4))


def test_autocast_with_a_gradient_scaler_and_fused_optimizers():
    def train(device, make_optimizer):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).to(device)
        batch, labels = torch.randn(6, 8).to(device), torch.arange(6, device=device) % 4
        on_gpu = device == "cuda"
        optimizer = make_optimizer(model.parameters(), lr=0.02, fused=on_gpu)
        scaler = torch.amp.GradScaler(init_scale=256, enabled=on_gpu)
        for _ in range(4):
            with torch.autocast("cuda", enabled=on_gpu):
                loss = F.cross_entropy(model(batch), labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model(batch).detach().cpu()

    start = events.checkpoint()
    for optimizer in (torch.optim.AdamW, torch.optim.SGD):
        torch.testing.assert_close(
            train("cuda", optimizer), train("cpu", optimizer), rtol=0, atol=5e-3
        )
    assert events.since(start).notes == ()


def test_sparse_gradients():
    tables = [
        nn.Embedding.from_pretrained(torch.ones(6, 2, device=d), freeze=False, sparse=True)
        for d in ("cpu", "cuda")
    ]
    start = events.checkpoint()
    for table in tables:
        table(torch.tensor([1, 1, 3], device=table.weight.device)).sum().backward()
        table.weight.data.add_(table.weight.grad.coalesce(), alpha=-0.25)
    assert torch.equal(tables[1].weight.cpu(), tables[0].weight)
    assert "workspace not modelled: coalesce (sparse)" in events.since(start).notes
