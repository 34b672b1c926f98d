"""Which of today's models and quantizations run, under transformers and under vLLM.

    python benchmarks/matrix.py RESULTS.json [--engine vllm] [--model NAME] [--quant NAME]
    python benchmarks/matrix.py RESULTS.json --write docs/matrix.md

The page that it writes gives the method. vLLM needs an environment of its own, so cells are added
to RESULTS.json as they end, and one that is there already is not run again.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path

from matrix_page import page

from pytest_gpumem.hardware.findings import Stopped
from pytest_gpumem.hardware.lab import Lab, open_lab
from pytest_gpumem.models import shipped

MODELS = [
    *("llama-3.2-1b", "qwen3-8b", "qwen3-vl-8b", "gemma-3-12b", "whisper-large-v3"),
    *("mixtral-8x7b", "qwen3-30b-a3b", "gpt-oss-20b", "llama-4-scout", "deepseek-v3"),
]
QUANTS = ["bf16", *shipped.NAMES, "torchao-int4", "torchao-int8", "torchao-fp8"]
ENGINES = {"transformers": "h100-80gb", "vllm": "a100-80gb"}
CASE = Path(__file__).with_name("matrix_case.py")


def run_cell(lab: Lab, engine: str, model: str, quant: str) -> dict[str, object]:
    (lab.folder / "cell.json").write_text(json.dumps([model, quant]))
    try:
        run = lab.pytest(f"{CASE.name}::test_{engine}", "--tb=native", fresh=False)
    except Stopped as stop:
        return {"error": str(stop), "output": stop.finding.output}
    if run.error:
        return {"error": run.facts.get("cause") or run.error, "output": run.output}
    return {**run.facts, "notes": [note["code"] for note in run.test["coded_notes"]]}


def measure(path: Path, engine: str, models: list[str], quants: list[str]) -> None:
    with open_lab(dict(os.environ), ENGINES[engine]) as lab:
        (lab.folder / CASE.name).write_text(CASE.read_text())
        for model, quant in ((model, quant) for model in models for quant in quants):
            if (key := f"{engine} {model} {quant}") not in read(path):
                cell = run_cell(lab, engine, model, quant) | {"version": version(engine)}
                path.write_text(json.dumps(read(path) | {key: cell}, indent=1))
                print(key, cell.get("error") or cell["weights"], flush=True)


def read(path: Path) -> dict[str, dict]:
    return json.loads(path.read_text()) if path.exists() else {}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--engine", choices=ENGINES, default="transformers")
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--quant", choices=QUANTS, action="append")
    parser.add_argument("--write", type=Path, metavar="PAGE")
    options = parser.parse_args()
    if options.write:
        options.write.write_text(page(read(options.results), MODELS, QUANTS, list(ENGINES)))
    else:
        measure(options.results, options.engine, options.model or MODELS, options.quant or QUANTS)
    return 0


if __name__ == "__main__":
    sys.exit(main())
