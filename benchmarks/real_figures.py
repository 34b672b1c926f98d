"""Whole workloads whose memory other people measured on real GPUs, run on a simulated one.

    python benchmarks/real_figures.py WORKLOAD [--json]

attention           20 points on an H100
compiled-attention  the same 20 under torch.compile
lora                LoRA and QLoRA of SmolLM2-1.7B on a T4, 16 points; needs peft
lora-qwen           the same of Qwen2.5-1.5B
vae                 an image VAE on an RTX 4090, 18 points; needs diffusers
vae-reserved        what the allocator reserved for those
conv3d              two very large convolutions on an A100
conv-forward        the workspaces of three convolutions on an RTX 3090 Ti
conv-forward-12     the same on an RTX PRO 5000, whose capability is 12.0
conv-backward       a convolution of four channels, forward and backward, on an RTX 3090, 6 points
"""

from __future__ import annotations

import argparse
import importlib
import json
import os

from real_settings import keep_cublas_workspace

from pytest_gpumem import simulator

# The card, then the module and the function that give the points.
WORKLOADS = {
    "attention": ("h100-80gb", "real_attention", "eager"),
    "compiled-attention": ("h100-80gb", "real_attention", "compiled"),
    "lora": ("t4", "real_lora", "smollm"),
    "lora-qwen": ("t4", "real_lora", "qwen"),
    "vae": ("rtx-4090", "real_convolutions", "vae_allocated"),
    "vae-reserved": ("rtx-4090", "real_convolutions", "vae_reserved"),
    "conv3d": ("a100-80gb", "real_convolutions", "large_conv3d"),
    "conv-forward": ("rtx-3090", "real_convolutions", "forward_workspaces"),
    "conv-forward-12": ("rtx-pro-6000", "real_convolutions", "forward_workspaces"),
    "conv-backward": ("rtx-3090", "real_convolutions", "backward_peaks"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--json", action="store_true", help="print one point a line, as JSON")
    options = parser.parse_args()
    if simulator.active():
        parser.error("this starts its own simulation; run it outside one")
    gpu, module, function = WORKLOADS[options.workload]
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = os.environ["TQDM_DISABLE"] = "1"
    keep_cublas_workspace()
    # Values change no figure, and computing them takes most of the time.
    simulator.activate(gpu, value_limit=0)

    if not options.json:
        print(f"{'':<40}{'real':>16}{f'simulated {gpu}':>24}{'difference':>12}")
    for point in getattr(importlib.import_module(module), function)():
        if options.json:
            print(json.dumps(point._asdict()), flush=True)
            continue
        error = point.simulated / point.real - 1
        figures = f"{point.real:>12.3f} {point.unit}{point.simulated:>20.3f} {point.unit}"
        print(f"{point.name:<40}{figures}{f'{error:+.2%}' if error else 'equal':>12}", flush=True)


if __name__ == "__main__":
    main()
