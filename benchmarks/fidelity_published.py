"""Peaks that other people measured on real GPUs, and the workloads that produced them.

Every figure is `torch.cuda.max_memory_allocated()`, in bytes, on an otherwise empty device.
"""

from __future__ import annotations

import gc
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
from torch import nn

from pytest_gpumem.data.sizes import GiB, KiB


@dataclass(frozen=True)
class Published:
    gpu: str
    workload: Callable[[int], int]
    size: int
    figure: int

    @property
    def name(self) -> str:
        return f"{self.workload.__name__} {self.size}"

    @property
    def rounding(self) -> int:
        """Liger-Kernel's figures passed through float32, which is exact only up to 8 GiB."""
        return 2 * KiB if self.figure > 8 * GiB else 0

    def measure(self) -> int:
        empty_device()
        return self.workload(self.size)


def empty_device() -> None:
    torch.cuda.init()
    torch._C._cuda_clearCublasWorkspaces()
    if torch.cuda.memory_allocated():
        gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _median_peak(step: Callable[[], object]) -> int:
    """As Liger-Kernel measures: the peak is reset before each step, and gradients are kept."""
    peaks = []
    for _ in range(10):
        torch.cuda.reset_peak_memory_stats()
        step()
        peaks.append(torch.cuda.max_memory_allocated())
    return statistics.median_low(peaks)


def cross_entropy(vocabulary: int) -> int:
    logits = torch.randn(16384, vocabulary, device="cuda", requires_grad=True)
    targets = torch.randint(vocabulary, (16384,), device="cuda")
    return _median_peak(lambda: nn.functional.cross_entropy(logits, targets).backward())


def layer_norm(width: int) -> int:
    norm, _unused = (nn.LayerNorm(width).cuda() for _ in range(2))
    x = torch.randn(4096, width, device="cuda", requires_grad=True)
    dy = torch.randn_like(x)
    return _median_peak(lambda: norm(x).backward(dy, retain_graph=True))


def gated_mlp(tokens: int) -> int:
    # The forward and the backward thread each had their cuBLAS workspace beforehand.
    warm_up = torch.ones(8, 8, device="cuda", requires_grad=True)
    (warm_up @ warm_up).sum().backward()
    del warm_up
    x = torch.randn(8, tokens, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    shapes = [(4096, 11008), (4096, 11008), (11008, 4096)]
    layers = nn.ModuleList(nn.Linear(*shape, bias=False, device="cuda") for shape in shapes)
    gate, up, down = layers.to(torch.bfloat16)

    def step() -> None:
        y = down(nn.functional.gelu(gate(x), approximate="tanh") * up(x))
        y.backward(torch.randn_like(y), retain_graph=True)

    return _median_peak(step)


def cublas_workspace(width: int) -> int:
    """Not a peak: what is still allocated once a layer has been applied and dropped."""
    nn.Linear(width, width).cuda()(torch.ones(width, device="cuda"))
    return torch.cuda.memory_allocated()


def qwen_generation(prompt_tokens: int, new_tokens: int = 2048) -> int:
    from pytest_gpumem.models import load

    # The published run's transformers had no such warm-up, which packs the weights into one
    # segment. Without it some get blocks too tight to split, and `allocated` counts those whole.
    with mock.patch("transformers.modeling_utils.caching_allocator_warmup"):
        model = load("qwen2.5-0.5b", "bf16")
    prompt = torch.ones(1, prompt_tokens, dtype=torch.long, device="cuda")
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        do_sample=False,
        pad_token_id=0,
    )
    return torch.cuda.max_memory_allocated()


def _rows(gpu: str, workload: Callable[[int], int], figures: dict[int, int]) -> list[Published]:
    return [Published(gpu, workload, size, figure) for size, figure in figures.items()]


EXACT = [
    # The plain-PyTorch rows of all_benchmark_data.csv in linkedin/Liger-Kernel (BSD-2-Clause,
    # commit b5672a15), measured by its authors on an A100-SXM4-80GB.
    *_rows(
        "a100-80gb",
        cross_entropy,
        {4096: 1_342_309_376, 8192: 2_684_486_656, 16384: 5_368_841_216, 131072: 42_949_804_032},
    ),
    *_rows("a100-80gb", layer_norm, {1024: 83_951_616, 4096: 335_708_160, 16384: 1_342_734_336}),
    *_rows(
        "a100-80gb",
        gated_mlp,
        {1024: 2_089_025_536, 2048: 3_619_946_496, 4096: 6_681_788_416, 8192: 12_805_472_256},
    ),
    # Reported in pytorch/pytorch issue 95668.
    Published("a10g", cublas_workspace, 1, 8_519_680),
]

# The speed benchmark of QwenLM/Qwen2.5, given to 0.01 GiB. It used torch 2.3.1, transformers 4.46
# and FlashAttention 2, so today's libraries should come near and need not match.
WHOLE_MODELS = _rows(
    "a100-80gb",
    qwen_generation,
    {
        prompt: round(peak * GiB)
        for prompt, peak in {1: 0.97, 6144: 1.23, 14336: 1.60, 30720: 2.34}.items()
    },
)
