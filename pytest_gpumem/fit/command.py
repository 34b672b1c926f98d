"""The command's options, and its table."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from typing import Any, get_args

from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.fit.question import Answer, Question, Training
from pytest_gpumem.report.markup import one_line

_COLUMNS = {
    "quant": "string",
    "gpu": "string",
    "weights": "Int64",
    "total": "Int64",
    "room": "Int64",
    "fits": "boolean",
    "note": "string",
}
_VERDICTS = {True: "yes", False: "no", None: "refused"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a short name such as qwen3-8b, a hub name or a folder")
    add("--quant", type=_names, default=["none"], metavar="A,B", help="default: the model's own")
    add("--gpu", type=_names, required=True, metavar="X,Y", help="such as l4,h100-80gb:2")
    add("--tokens", type=_count, default=2048, metavar="N", help="in each sequence (default: 2048)")
    add("--batch", type=_count, default=1, metavar="N", help="how many sequences (default: 1)")
    add("--train", choices=get_args(Training), help="train with AdamW, in place of generating")


def ask(options: argparse.Namespace) -> list[Answer]:
    """Every name is checked before the first slow step."""
    from pytest_gpumem.fit.ask import answers
    from pytest_gpumem.models.configs import has_checkpoint, load_config
    from pytest_gpumem.models.extras import require
    from pytest_gpumem.models.quants import check_quant
    from pytest_gpumem.simulator.catalogue import parse_spec

    for quant in options.quant:
        check_quant(quant)
    for gpu in options.gpu:
        parse_spec(gpu)
    require("transformers", "accelerate", purpose="pytest-gpumem fit")
    model: Any = options.model
    if has_checkpoint(model):  # only its config is read, and only here, where the network is on
        model = load_config(model).to_dict()
    sizes = options.tokens, options.batch, options.train
    questions = [Question(model, quant, *sizes) for quant in options.quant]
    found = [answer for gpu in options.gpu for answer in answers(questions, gpu, _progress)]
    return sorted(found, key=lambda answer: options.quant.index(answer.quant))


def as_text(answers: list[Answer]) -> str:
    notes = list(dict.fromkeys(answer.note for answer in answers if answer.note))
    rows = [list(_COLUMNS), *(list(_cells(answer, notes)) for answer in answers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [">" if kind == "Int64" else "<" for kind in _COLUMNS.values()]
    lines = ["  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows]
    lines += [f"[{n}] {one_line(note)}" for n, note in enumerate(notes, 1)]
    return "\n".join([*lines, "These figures are simulated.", ""])


def as_csv(answers: list[Answer]) -> str:
    from pytest_gpumem.report import frame

    return frame.to_csv(frame.table([answer._asdict() for answer in answers], _COLUMNS))


def _cells(answer: Answer, notes: list[str]) -> Iterator[str]:
    yield from map(one_line, (answer.quant, answer.gpu))
    for size in (answer.weights, answer.total, answer.room):
        yield "-" if size is None else format_size(size)
    yield _VERDICTS[answer.fits]
    yield f"[{notes.index(answer.note) + 1}]" if answer.note else ""


def _progress(step: str) -> None:
    print(f"simulating {one_line(step)}", file=sys.stderr, flush=True)


def _names(text: str) -> list[str]:
    if not (names := list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))):
        raise argparse.ArgumentTypeError("give at least one name")
    return names


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= 2**24):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**24:,}")
    return int(text)
