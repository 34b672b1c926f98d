"""Writes matrix.py's results as a page of the manual."""

from __future__ import annotations

import re
import warnings

from pytest_gpumem import models
from pytest_gpumem.data.sizes import GiB
from pytest_gpumem.report import markup

LAYERS = 4
INTRODUCTION = """\
# What runs

[`benchmarks/matrix.py`](../benchmarks/matrix.py) writes this page. Each cell loads the first four
layers of [a hollow model](models.md), and runs a prompt of 256 tokens. It gives the GiB that the
loaded weights take, or what refuses. All figures are simulated: transformers {transformers} ran on
an H100, and vLLM {vllm} on an A100, eagerly, with [the kernels that need no
compiler](serving.md#kernels). For a whole model's size, use [`fit`](models.md#will-it-fit).
"""
MARKS = """\
† The first forward pass unpacks the weights to 16 bits. ‡ The experts stay unquantized. Both get a
warning and a note.
"""
REFUSALS = {
    "gptqmodel": ("needs gptqmodel", "That package was not installed. The error names it."),
    "torchao": ("needs torchao", "That package was not installed beside vLLM."),
    "hub kernel": ("kernels-community/", "transformers needs a kernel from the hub, and names it."),
    "fallback": (
        "NotQuantizedError",
        "transformers unpacks the experts, or vLLM quantizes no layer: `NotQuantizedError`.",
    ),
    "conversion": ("automatic conversion", "transformers fails to merge such experts."),
    "dtype": ("same dtype", "compressed-tensors unpacks to bf16, and this model is in fp16."),
    "layout": ("experts fused", "This plugin does not know how such experts are laid out."),
    "kernel error": (
        "not implemented for 'Char'|Invalid thread config",
        "vLLM's own kernel rejects this input.",
    ),
}
"""By name: how its error is recognised, and what it means."""


def page(cells: dict[str, dict], names: list[str], quants: list[str], engines: list[str]) -> str:
    rows, used = [], {}
    for model in names:
        for engine in engines:
            texts = []
            for quant in quants:
                cell = cells[f"{engine} {model} {quant}"]
                if error := cell.get("error"):
                    name, meaning = _refusal(error)
                    used[name] = meaning
                texts.append(name if error else _figure(cell, model, quant))
            rows.append(markup.row([f"`{model}`", engine.replace("vllm", "vLLM"), *texts]))
    versions = {key.split()[0]: cell["version"] for key, cell in cells.items()}
    table = [markup.header(["Model", "Under", *quants], text_columns=2), *rows]
    legend = [markup.header(["Refusal", "Cause"], text_columns=2)]
    legend += map(markup.row, sorted(used.items()))
    parts = [INTRODUCTION.format(**versions), "\n".join(table) + "\n", MARKS, "\n".join(legend)]
    return "\n".join(parts) + "\n"


def _refusal(error: str) -> tuple[str, str]:
    for name, (sign, meaning) in REFUSALS.items():
        if re.search(sign, error):
            return name, meaning
    raise SystemExit(f"find the cause of this error, and add it to REFUSALS: {error}")


def _figure(cell: dict, model: str, quant: str) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models.weight_bytes(models.load_config(model, num_hidden_layers=LAYERS), quant)
    leaves_experts = any("experts" in str(each.message) for each in caught)
    marks = "†" * ("decompressed" in cell["notes"]) + "‡" * leaves_experts
    return f"{cell['weights'] / GiB:.2f}{marks}"
