"""Convolutions, whose workspaces the simulator models.

The VAE's `reserved` is simulated within 2% for decoding. For encoding it is 14% high, for no known
reason.

The bf16 Conv3d has an output above 2**31 elements. With cuDNN off the simulator gives 9.24 GiB,
against the real 9.26, so the real run seems not to have used cuDNN.

The backward pass is up to 1.1 MiB low at every size. That is probably scratch space for adding up
the weight's gradient, which follows no rule that these figures show, and is left out.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from functools import partial

import torch
from real_points import Point, start_afresh

from pytest_gpumem.data.sizes import GiB, MiB

# Qwen-Image's VAE in fp16, measured on an RTX 4090 with torch 2.7.1 under Windows, and posted by
# Pfannkuchensack in pull request 9305 of invoke-ai/InvokeAI. By height and width, in GiB:
# `max_memory_allocated()`, and the rise in `max_memory_reserved()`.
VAE = {
    "decode": {
        (512, 512): (1.274, 1.311),
        (768, 768): (2.563, 2.992),
        (832, 1248): (4.331, 5.211),
        (1024, 1024): (4.369, 5.254),
        (1088, 1920): (8.468, 10.408),
        (1280, 1280): (6.693, 8.188),
        (1536, 1024): (6.434, 7.857),
        (1536, 1536): (9.532, 11.736),
        (1792, 1792): (12.884, 15.949),
        (2048, 2048): (16.754, 20.799),
    },
    "encode": {
        (512, 512): (0.900, 0.711),
        (768, 768): (1.724, 1.594),
        (832, 1248): (2.854, 2.824),
        (1024, 1024): (2.879, 2.848),
        (1088, 1920): (5.498, 5.672),
        (1280, 1280): (4.364, 4.459),
        (1536, 1024): (4.199, 4.281),
        (1536, 1536): (6.179, 6.396),
    },
}

# Workspaces of forward passes with 3 x 3 kernels, in bytes, from workspace_profiles.json of
# FanBB2333/FakeGPU (MIT, commit 7d5cf83c). By type, batch, channels and side: on an RTX 3090 Ti,
# and on an RTX PRO 5000.
FORWARD = {
    (torch.bfloat16, 2, 64, 128): (8462848, 8462848),
    (torch.float32, 2, 64, 128): (8536576, 16925184),
    (torch.float32, 4, 128, 64): (8978944, 17367552),
}
# The plain-PyTorch rows of multi_token_attention in benchmark/data/all_benchmark_data.csv of
# linkedin/Liger-Kernel (BSD-2-Clause, commit ead96b61), from an RTX 3090. By length, the peak of a
# forward and backward pass in MiB. real_b200.py has the same from a B200.
BACKWARD = {32: 0.960, 64: 1.481, 128: 3.474, 256: 12.193, 512: 45.474, 1024: 178.974}


def forward_workspaces() -> Iterator[Point]:
    is_blackwell = torch.cuda.get_device_capability()[0] == 12
    for (dtype, batch, channels, side), published in FORWARD.items():
        start_afresh()
        new = partial(torch.empty, dtype=dtype, device="cuda")
        kept = [new(batch, channels, side, side), new(channels, channels, 3, 3)]
        kept.append(torch.conv2d(*kept, padding=1))
        stats = torch.cuda.memory_stats()
        workspace = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
        kept.clear()
        name = f"{dtype} {batch} x {channels} x {side} x {side}"
        yield Point(name, published[is_blackwell] / 1024, workspace / 1024, "KiB")


def backward_peaks() -> Iterator[Point]:
    for length, published in BACKWARD.items():
        start_afresh()
        yield Point(f"length {length}", published, round(_attend(length) / MiB, 3), "MiB")


def _attend(length: int) -> int:
    form = {"dtype": torch.bfloat16, "device": "cuda"}
    layer = torch.nn.Conv2d(4, 4, 3, padding=1, **form)
    scores = torch.randn(2, 4, length, length, requires_grad=True, **form)
    gradient = torch.randn_like(scores)

    def forward() -> torch.Tensor:
        past = torch.ones(length, length, dtype=torch.bool, device="cuda").tril()
        return layer(scores.masked_fill(~past, -1e9).softmax(-1)).masked_fill(~past, 0)

    for _ in range(2):  # the gradients are there from the second step
        forward().backward(gradient, retain_graph=True)
    return torch.cuda.max_memory_allocated()


def vae_allocated() -> Iterator[Point]:
    return (allocated for allocated, _ in _vae_points())


def vae_reserved() -> Iterator[Point]:
    return (reserved for _, reserved in _vae_points())


def _vae_points() -> Iterator[list[Point]]:
    from diffusers import AutoencoderKLQwenImage

    gc.freeze()  # collections are then quick
    for direction, sizes in VAE.items():
        for (height, width), published in sizes.items():
            start_afresh()
            simulated = _run_vae(AutoencoderKLQwenImage, direction, height, width)
            yield [
                Point(f"{direction} {height} x {width}", real, round(size / GiB, 3), "GiB")
                for real, size in zip(published, simulated, strict=True)
            ]


@torch.inference_mode()
def _run_vae(kind: type, direction: str, height: int, width: int) -> tuple[int, int]:
    with torch.device("meta"):
        vae = kind().half()
    vae.to_empty(device="cuda")
    channels, scale = (16, 8) if direction == "decode" else (3, 1)
    shape = (1, channels, 1, height // scale, width // scale)
    given = torch.randn(shape, device="cuda", dtype=torch.float16)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    if direction == "decode":
        vae.decode(given)
    else:
        vae.encode(given).latent_dist.mode()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved() - before


def large_conv3d() -> Iterator[Point]:
    """`max_memory_allocated()` from issues 128947, which gives only "17G", and 132300 of PyTorch.

    The second has an output of more than 2**31 elements. Its figure is that of torch's own
    convolution, which unfolds the input, and to which releases of the time fell back at that size.
    """
    peak = _conv3d(256, 64, (4, 1090, 1922), torch.float32, 0)
    yield Point("256 to 64 channels", 17, peak, "GiB")
    for name, enabled in (("3 to 128 channels", True), ("3 to 128 channels, without cuDNN", False)):
        with torch.backends.cudnn.flags(enabled=enabled):
            peak = _conv3d(3, 128, (24, 740, 1316), torch.bfloat16, 1)
        yield Point(name, 9.26, peak, "GiB")


@torch.no_grad()
def _conv3d(
    inputs: int, outputs: int, size: tuple[int, ...], dtype: torch.dtype, padding: int
) -> float:
    start_afresh()
    layer = torch.nn.Conv3d(inputs, outputs, 3, padding=padding, device="cuda", dtype=dtype)
    layer(torch.empty(1, inputs, *size, device="cuda", dtype=dtype))
    return round(torch.cuda.max_memory_allocated() / GiB, 2)
