"""Peaks that other people measured on a real B200, against those of a simulated one.

    python benchmarks/real_b200.py [--json]

The figures are plain-PyTorch rows of benchmark/data/all_benchmark_data_cutile.csv in
linkedin/Liger-Kernel (BSD-2-Clause, commit ead96b61), measured by its authors. Each is the median
of ten steps' `torch.cuda.max_memory_allocated()`, in MiB, rounded to float32.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from real_settings import keep_cublas_workspace

from pytest_gpumem import simulator
from pytest_gpumem.data.sizes import MiB

if simulator.active():
    raise SystemExit("real_b200.py starts its own simulation; run it outside one")
keep_cublas_workspace()
# Values change no figure, and computing them takes most of the time.
simulator.activate("b200", value_limit=0)

import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch.nn import functional  # noqa: E402

# The published figures hold cuBLAS workspaces of 32 MiB, torch 2.14's default on this card.
# That of torch 2.11 is 8.125 MiB.
if torch.__version__ < "2.14":
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

WIDTH, MLP_WIDTH, VOCABULARY = 4096, 14336, 128256
EPSILON = 1e-6
BF16 = torch.bfloat16

Forward = Callable[[], Tensor]
Step = Callable[[], object]


def _leaf(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def _take_cublas_workspaces() -> None:
    """Timings ran first in the published process, so both of autograd's threads had multiplied."""
    square = _leaf(8, 8)
    (square @ square).sum().backward()


def _rms_scaled(x: Tensor) -> Tensor:
    return x * (x.pow(2).mean(-1, keepdim=True) + EPSILON).rsqrt()


def layer_norm(tokens: int) -> Forward:
    x = _leaf(tokens, WIDTH)
    return partial(nn.LayerNorm(WIDTH, EPSILON, device="cuda", dtype=BF16), x)


def group_norm(tokens: int) -> Forward:
    x = _leaf(tokens // 512, WIDTH, 512)
    return partial(nn.GroupNorm(WIDTH // 4, WIDTH, EPSILON, device="cuda", dtype=BF16), x)


def add_rms_norm(tokens: int) -> Forward:
    x, residual = _leaf(tokens, WIDTH), _leaf(tokens, WIDTH)
    gain = _leaf(WIDTH, dtype=torch.float32)

    def both_outputs() -> tuple[Tensor, Tensor]:
        total = x.float() + residual.float()
        normed = _rms_scaled(total)
        return gain * normed.to(BF16), total.to(BF16)

    return lambda: both_outputs()[0]


def poly_norm(tokens: int) -> Forward:
    x = _leaf(tokens, WIDTH)
    mix, bias = _leaf(3, dtype=torch.float32), _leaf(dtype=torch.float32)

    def forward() -> Tensor:
        wide = x.float()
        powers = [wide**exponent for exponent in (3, 2, 1)]
        cubic, quadratic, linear = map(_rms_scaled, powers)
        return (mix[0] * cubic + mix[1] * quadratic + mix[2] * linear + bias).to(BF16)

    return forward


def dynamic_tanh(tokens: int, shifted: bool = False) -> Forward:
    x = _leaf(tokens, WIDTH)
    slope, gain = _leaf(1, dtype=torch.float32), _leaf(WIDTH, dtype=torch.float32)
    if not shifted:
        return lambda: gain * (x * slope).tanh()
    shift = _leaf(WIDTH, dtype=torch.float32)
    return lambda: gain * (x * slope).tanh() + shift


def softmax(tokens: int) -> Forward:
    return partial(_leaf(tokens, WIDTH).softmax, -1)


def sparsemax(tokens: int) -> Forward:
    x = _leaf(tokens, WIDTH)

    def forward() -> Tensor:
        ranked = x.sort(descending=True).values
        running = ranked.cumsum(-1)
        ranks = torch.arange(1, WIDTH + 1, device="cuda", dtype=BF16)
        bound = ranks * ranked + 1
        kept = bound > running
        count = kept.sum(-1, keepdim=True).clamp(min=1)
        total = (ranked * kept).sum(-1, keepdim=True)
        threshold = (total - 1) / count
        return (x - threshold).clamp(min=0)

    return forward


def rope(tokens: int) -> Forward:
    queries, keys = (_leaf(1, tokens, heads, 128).transpose(1, 2) for heads in (32, 8))
    # As in transformers, the angles come from a product, which may take a cuBLAS workspace.
    angles = (torch.ones(1, 64, 1, device="cuda") @ torch.ones(1, 1, tokens, device="cuda")).mT
    cos, sin = (wave(angles.repeat(1, 1, 2)).to(BF16) for wave in (torch.cos, torch.sin))

    def rotate(x: Tensor) -> Tensor:
        # Autograd undoes these last to first, so they keep the order that transformers has.
        aligned = x * cos
        front, back = x[..., :64], x[..., 64:]
        return aligned + torch.cat([-back, front], -1) * sin

    # The keys are rotated, and then left out of the backward pass.
    return lambda: (rotate(queries), rotate(keys))[0]


def gated_mlp(tokens: int, activation: Callable[[Tensor], Tensor], batch: int) -> Forward:
    _take_cublas_workspaces()
    x = _leaf(batch, tokens, WIDTH)
    gate, up, down = _leaf(MLP_WIDTH, WIDTH), _leaf(MLP_WIDTH, WIDTH), _leaf(WIDTH, MLP_WIDTH)
    linear = functional.linear
    return lambda: linear(activation(linear(x, gate)) * linear(x, up), down)


def cross_entropy(tokens: int) -> Forward:
    logits = _leaf(tokens, VOCABULARY, dtype=torch.float32)
    labels = torch.randint(VOCABULARY, (tokens,), device="cuda")
    return partial(functional.cross_entropy, logits, labels)


def kl_divergence(tokens: int) -> Forward:
    student = _leaf(tokens, VOCABULARY, dtype=torch.float32).log_softmax(-1)
    teacher = torch.randn_like(student).softmax(-1)
    return partial(functional.kl_div, student, teacher, reduction="batchmean")


def _jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    """Of log-probabilities, averaged over tokens."""
    teacher, student = teacher.float(), student.float()
    middle = student.exp().lerp(teacher.exp(), 0.5)

    def half(side: Tensor) -> Tensor:
        return functional.kl_div(middle.log(), side, reduction="none", log_target=True).sum(-1) / 2

    return ((half(teacher) + half(student)) / len(student)).sum()


def jensen_shannon(tokens: int) -> Forward:
    student = _leaf(tokens, VOCABULARY, dtype=torch.float32).log_softmax(-1)
    teacher = torch.randn_like(student).log_softmax(-1)
    return partial(_jensen_shannon, student, teacher)


def distillation(tokens: int) -> Forward:
    _take_cublas_workspaces()
    heads = _leaf(VOCABULARY, WIDTH), _leaf(VOCABULARY, WIDTH)
    states = _leaf(tokens, WIDTH), _leaf(tokens, WIDTH).detach()
    temperature = 1.0

    def forward() -> Tensor:
        logits = list(map(functional.linear, states, heads))
        student, teacher = ((side / temperature).log_softmax(-1) for side in logits)
        return _jensen_shannon(student, teacher).to(BF16)

    return forward


def full(forward: Forward) -> Step:
    def step() -> None:
        output = forward()
        output.backward(torch.randn_like(output), retain_graph=True)

    return step


def forward_only(forward: Forward) -> Step:
    return forward


def backward_only(forward: Forward) -> Step:
    output = forward()
    return partial(output.backward, torch.randn_like(output), retain_graph=True)


def convolved_attention(length: int) -> Forward:
    scores = _leaf(2, 4, length, length)
    convolution = nn.Conv2d(4, 4, 3, padding=1, device="cuda", dtype=BF16)

    def forward() -> Tensor:
        past = torch.ones(length, length, dtype=torch.bool, device="cuda").tril()
        low, zero = (torch.tensor(fill, device="cuda", dtype=BF16) for fill in (-1e9, 0))
        causal = scores.masked_fill(~past, low)
        return convolution(causal.softmax(-1)).masked_fill(~past, zero)

    return forward


def full_with_one_gradient(forward: Forward) -> Step:
    gradient = torch.randn_like(forward())
    return lambda: forward().backward(gradient, retain_graph=True)


class Series(NamedTuple):
    name: str
    """The CSV's `kernel_name`, then what tells its series apart."""
    workload: Callable[[int], Forward]
    figures: tuple[float, ...]
    mode: Callable[[Forward], Step] = full
    sizes: tuple[int, ...] = (1024, 2048, 4096, 8192)


_GELU = partial(functional.gelu, approximate="tanh")
_geglu = partial(gated_mlp, activation=_GELU, batch=1)
_swiglu = partial(gated_mlp, activation=functional.silu, batch=1)
# The untiled baselines of the tiled benchmarks, which differ from the above in their batch.
_geglu_of_two = partial(_geglu, batch=2)
_swiglu_of_two = partial(_swiglu, batch=2)

PUBLISHED = [
    Series("layer_norm", layer_norm, (40.0546875, 80.0625, 160.078125, 320.109375)),
    Series("group_norm", group_norm, (40.1640625, 80.28125, 160.515625, 320.984375)),
    Series("fused_add_rms_norm", add_rms_norm, (168.03515625, 336.0390625, 672.046875, 1344.0625)),
    Series("poly_norm", poly_norm, (256.013671875, 512.025390625, 1024.048828125, 2048.095703125)),
    Series(
        "dyt", dynamic_tanh, (128.04833984375, 256.04833984375, 512.04833984375, 960.0322265625)
    ),
    Series(
        "dyt beta",
        partial(dynamic_tanh, shifted=True),
        (128.07958984375, 256.07958984375, 512.07958984375, 960.0634765625),
    ),
    Series("softmax", softmax, (48, 96, 192, 384)),
    Series("sparsemax", sparsemax, (108.015625, 216.0234375, 432.0390625, 864.0703125)),
    Series("rope", rope, (90.5, 149, 266, 500)),
    Series("geglu", _geglu, (1056, 1264, 1680, 2560)),
    Series("swiglu", _swiglu, (1056, 1264, 1680, 2560)),
    Series("swiglu forward", _swiglu, (528, 656, 912, 1424), forward_only),
    Series("swiglu backward", _swiglu, (1056, 1264, 1680, 2560), backward_only),
    Series("tiled_geglu", _geglu_of_two, (1264, 1680, 2560, 4384)),
    Series("tiled_geglu forward", _geglu_of_two, (656, 912, 1424, 2448), forward_only),
    Series("tiled_geglu backward", _geglu_of_two, (1264, 1680, 2560, 4384), backward_only),
    Series("tiled_swiglu", _swiglu_of_two, (1264, 1680, 2560, 4384)),
    Series("tiled_swiglu forward", _swiglu_of_two, (656, 912, 1424, 2448), forward_only),
    Series("tiled_swiglu backward", _swiglu_of_two, (1264, 1680, 2560, 4384), backward_only),
    Series(
        "cross_entropy",
        cross_entropy,
        (2506.00927734375, 5010.01708984375, 10020.033203125, 20040.064453125),
    ),
    Series("kl_div", kl_divergence, (3514, 7014, 14028, 28056)),
    Series("jsd", jensen_shannon, (6526.0009765625, 13026.0009765625, 26052, 52104)),
    Series(
        "fused_linear_jsd", distillation, (10616.00390625, 17150.0078125, 30220.015625, 56368.03125)
    ),
    Series(
        "multi_token_attention",
        convolved_attention,
        (0.12890625, 1.94921875, 19.53662109375, 79.12939453125),
        full_with_one_gradient,
        sizes=(32, 64, 128, 256),
    ),
]


def _known_difference(name: str, size: int) -> str | None:
    """What is known of why the simulator does not reproduce a row."""
    if name == "multi_token_attention":
        return "probably cuDNN's workspace, which is marked as not modelled on this card"
    # These tensors fall up to 1 MiB short of a segment's size, and such a block is counted whole.
    # Cut from a larger segment, as the published process's timings left behind, it is not.
    if (name, size) in {
        ("cross_entropy", 1024),
        ("fused_linear_jsd", 1024),
        ("fused_linear_jsd", 2048),
    }:
        return "probably the blocks that earlier workloads left in the cache"
    if name == "rope" and torch.__version__ >= "2.12":
        return "equal on torch 2.11; by 2.14 an outer product takes no cuBLAS workspace"
    if name in {"fused_add_rms_norm", "poly_norm"} and torch.__version__ >= "2.16":
        return "equal up to torch 2.15; from 2.16 mean's backward divides before it expands"
    return None


def _peak(series: Series, size: int) -> float:
    torch.cuda.init()
    torch._C._cuda_clearCublasWorkspaces()
    # Collecting before every row would take longer than the rows do.
    if torch.cuda.memory_allocated():
        gc.collect()
    torch.cuda.empty_cache()
    if reserved := torch.cuda.memory_reserved():
        raise RuntimeError(f"an earlier workload still holds {reserved} bytes")
    step = series.mode(series.workload(size))
    peaks = []
    for _ in range(10):
        torch.cuda.reset_peak_memory_stats()
        step()
        peaks.append(torch.cuda.max_memory_allocated() / MiB)
    return torch.tensor(statistics.median(peaks), dtype=torch.float32).item()


class Row(NamedTuple):
    name: str
    real: float
    simulated: float
    known_difference: str | None


def rows() -> Iterator[Row]:
    for series in PUBLISHED:
        for size, figure in zip(series.sizes, series.figures, strict=True):
            why = _known_difference(series.name, size)
            yield Row(f"{series.name} {size}", figure, _peak(series, size), why)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print one row a line, as JSON")
    if parser.parse_args().json:
        for row in rows():
            print(json.dumps(row._asdict()), flush=True)
        return
    print(f"{'MiB':<32}{'real':>12}{'simulated':>12}{'difference':>12}")
    for name, real, simulated, known_difference in rows():
        difference = "equal" if simulated == real else f"{simulated - real:+.4f}"
        line = f"{name:<32}{real:>12.4f}{simulated:>12.4f}{difference:>12}"
        print(f"{line}  {known_difference}" if known_difference else line, flush=True)


if __name__ == "__main__":
    main()
