"""Convolutions, whose workspaces the simulator models.

The VAE's `reserved` is simulated within 2% for decoding. For encoding it is 14% high, for no known
reason.

The bf16 Conv3d has an output above 2**31 elements. With cuDNN off the simulator gives 9.24 GiB,
against the real 9.26, so the real run seems not to have used cuDNN.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator

import torch
from real_points import Point, start_afresh

from pytest_gpumem.data.sizes import GiB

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
