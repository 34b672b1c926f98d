"""The fidelity workloads: programs whose peaks a real card and its simulation should agree on.

Each names a function of cases/programs.py. None downloads anything; the largest needs 14 GiB.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_gpumem.hardware.findings import Finding, describe, gated_figures, ok_if
from pytest_gpumem.hardware.lab import Lab
from pytest_gpumem.hardware.steps import Step


@dataclass(frozen=True)
class Workload:
    name: str
    program: str
    arguments: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    capability: tuple[int, int] = (0, 0)
    warm_up: bool = False

    @property
    def id(self) -> str:
        return re.sub(r"\W+", "-", self.name)

    def measure(self, lab: Lab) -> Finding:
        run = lab.passing(f"case_workloads.py::test_workload[{self.id}]", fresh=False)
        phase = run.phase("workload")
        figures = gated_figures(phase)
        facts = {"reserved_bytes": phase["reserved"], "non_torch_bytes": phase["non_torch"]}
        notes = list(dict.fromkeys([*phase["notes"], *run.test["notes"]]))
        return Finding(ok_if(phase["peak"]), describe(figures), figures, facts, notes)

    def as_step(self) -> Step:
        meaning = "This kind of program cannot be measured here."
        return Step(self.name, self.measure, meaning, self.needs, essential=False)


def _plain(name: str, program: str, **arguments: Any) -> Workload:
    return Workload(name, program, arguments)


def _text(name: str, program: str, **arguments: Any) -> Workload:
    return Workload(name, program, arguments, ("transformers", "accelerate"))


def _vision(name: str, program: str, **arguments: Any) -> Workload:
    return Workload(name, program, arguments, ("torchvision",))


def _quantized(name: str, program: str, **arguments: Any) -> Workload:
    needs = ("transformers", "accelerate", "bitsandbytes")
    return Workload(f"quantized: {name}", program, arguments, needs)


def _from_ampere(workload: Workload) -> Workload:
    return replace(workload, capability=(8, 0))


_OPT, _QWEN, _LLAMA = "opt-350m", "qwen2.5-0.5b", "llama-2-7b"

# One of each kind comes first, since a slow machine runs out of time before the last.
WORKLOADS = [
    _from_ampere(_plain("attention: flash", "attention", backend="FLASH_ATTENTION")),
    _plain("attention: efficient", "attention", backend="EFFICIENT_ATTENTION"),
    _plain("attention: math", "attention", backend="MATH"),
    _from_ampere(_plain("attention: cuDNN", "attention", backend="CUDNN_ATTENTION")),
    _plain("convolution: fp32", "convolve"),
    _plain("convolution: fp16, channels last", "convolve", half=True, channels_last=True),
    _plain("optimizer: SGD", "train_layers", optimizer="SGD", momentum=0.9),
    _plain("optimizer: AdamW", "train_layers", optimizer="AdamW"),
    _plain("optimizer: fused AdamW", "train_layers", optimizer="AdamW", fused=True),
    _plain("sort and scan", "sort_and_scan"),
    _text("transformers: opt-350m, greedy, batch 8", "generate", model=_OPT, quant="fp16", batch=8),
    Workload("compiled: layers and backward", "compiled", needs=("triton",), warm_up=True),
    _text("transformers: opt-350m fp32, score", "score", model=_OPT, quant="fp32"),
    _text("transformers: opt-350m, 4 beams", "generate", model=_OPT, quant="fp16", num_beams=4),
    _text(
        "transformers: qwen2.5-0.5b bf16, score 8k", "score", model=_QWEN, quant="bf16", length=8192
    ),
    _text(
        "transformers: qwen2.5-0.5b, eager attention",
        "score",
        model=_QWEN,
        quant="fp16",
        attn_implementation="eager",
    ),
    _text(
        "transformers: qwen2.5-0.5b, top-p sampling",
        "generate",
        model=_QWEN,
        quant="fp16",
        do_sample=True,
        top_p=0.9,
    ),
    _text("transformers: bert-base", "encode", model_type="bert", input_ids=(8, 512)),
    _text(
        "transformers: t5-small",
        "encode",
        model_type="t5",
        input_ids=(4, 256),
        decoder_input_ids=(4, 64),
    ),
    _text("training: opt, SGD", "train_text", optimizer="SGD"),
    _text("training: opt, AdamW", "train_text"),
    _text("training: opt, fused AdamW", "train_text", fused=True),
    _text("training: opt, autocast", "train_text", fused=True, autocast=True),
    _text("training: opt, bf16", "train_text", quant="bf16"),
    _text("training: opt, checkpointing", "train_text", checkpointing=True),
    _vision("vision: resnet18", "classify", model="resnet18"),
    _vision("vision: resnet50", "classify", model="resnet50"),
    _vision("vision: resnet50, channels last", "classify", model="resnet50", channels_last=True),
    _vision("vision: mobilenet_v3_large", "classify", model="mobilenet_v3_large"),
    _vision("vision: convnext_tiny", "classify", model="convnext_tiny"),
    _vision("vision: vit_b_16", "classify", model="vit_b_16"),
    _vision("training: resnet18", "train_vision", model="resnet18"),
    _vision("training: resnet50, autocast", "train_vision", model="resnet50", autocast=True),
    _vision("training: vit_b_16", "train_vision", model="vit_b_16"),
    _text("transformers: llama-2-7b fp16, score", "score", model=_LLAMA, quant="fp16"),
    _quantized("opt-350m int8, greedy", "generate", model=_OPT, quant="int8"),
    _quantized("qwen2.5-0.5b nf4, greedy", "generate", model=_QWEN, quant="nf4"),
    _quantized("backward through int8", "backward_through", quant="int8"),
    _quantized("backward through nf4", "backward_through", quant="nf4"),
    _quantized("opt, 8-bit AdamW", "train_text", optimizer="AdamW8bit"),
    _quantized("llama-2-7b int8, score", "score", model=_LLAMA, quant="int8"),
    _quantized("llama-2-7b nf4, score", "score", model=_LLAMA, quant="nf4"),
]
