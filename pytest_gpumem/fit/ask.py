"""Answers questions by running a marked test, so that the figures are the gate's own."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pytest_gpumem import simulator
from pytest_gpumem.data.results import Result
from pytest_gpumem.data.sizes import MiB, TiB
from pytest_gpumem.fit.question import QUESTION_FILE, Answer, Question
from pytest_gpumem.hardware.findings import Stopped
from pytest_gpumem.hardware.lab import Run, open_lab
from pytest_gpumem.simulator.catalogue import parse_spec
from pytest_gpumem.simulator.values import events

Progress = Callable[[str], object]

_CASE = Path(__file__).with_name("case_fit.py")
_PATIENCE = 1800.0  # seconds for one question
_AMPLE_MEMORY = 4 * TiB
_WORTH_TELLING = ("decompressed", "simulator")
_OF_VALUES_ALONE = (events.VALUES_SKIPPED, events.READ_SKIPPED_VALUE, events.NOT_COMPUTED)
_MODULE_OF_ERROR = re.compile(r"^(\w+\.)+(?=\w+:)")


def answers(questions: Sequence[Question], gpu: str, progress: Progress) -> list[Answer]:
    """Work that does not fit runs again on the same card with more memory, to show its need."""
    card, count = parse_spec(gpu)
    spec = f"{Path(gpu).expanduser().absolute()}" if ".json" in gpu.lower() else gpu
    found = list(_ask(questions, spec, gpu, progress))
    if not (misses := [n for n, answer in enumerate(found) if answer.fits is False]):
        return found
    with tempfile.TemporaryDirectory() as folder:
        fields = {"memory": _AMPLE_MEMORY, "capability": "{}.{}".format(*card.capability)}
        (larger := Path(folder, "card.json")).write_text(
            json.dumps(dataclasses.asdict(card) | fields)
        )
        again = [questions[n] for n in misses]
        needs = _ask(again, f"{larger}:{count}", f"{gpu} with more memory", progress)
        for n, need in zip(misses, list(needs), strict=True):
            found[n] = need._replace(gpu=gpu, fits=False if need.fits else need.fits, room=None)
    return found


def _ask(
    questions: Sequence[Question], spec: str, gpu: str, progress: Progress
) -> Iterator[Answer]:
    with open_lab(simulator.without_simulation(os.environ), spec) as lab:
        lab.patience = _PATIENCE
        shutil.copy(_CASE, lab.folder)
        for question in questions:
            progress(f"{question.quant} on {gpu}")
            (lab.folder / QUESTION_FILE).write_text(json.dumps(question._asdict()))
            try:
                run = lab.pytest(_CASE.name, fresh=False)
                yield _answer(Answer(question.quant, gpu, weights=run.facts.get("weights")), run)
                if ((run.test["peak"] if run.error else run.test["residual"]) or 0) > MiB:
                    lab.close()  # or what it may have left would count against the next
            except Stopped as stop:
                yield Answer(question.quant, gpu, note=str(stop))


def _answer(blank: Answer, run: Run) -> Answer:
    test = run.test
    # transformers catches some of these errors, and raises another later.
    if run.error and test["failed_allocations"]:
        return blank._replace(fits=False)
    if run.error:
        return blank._replace(note=_MODULE_OF_ERROR.sub("", run.error))
    return blank._replace(
        fits=True,
        total=test["total"],
        room=min((card["room"] for card in test["cards"].values()), default=None),
        note="; ".join(_caveats(test)),
    )


def _caveats(test: Result) -> Iterator[str]:
    for note, text in zip(test["coded_notes"], test["notes"], strict=True):
        is_of_memory = note["code"] in _WORTH_TELLING and not text.startswith(_OF_VALUES_ALONE)
        if is_of_memory or (note["code"] == "quantized" and "experts" in text):
            yield text
    if test["gpus_used"] < (count := len(test["devices"])):
        yield f"transformers used only {test['gpus_used']} of the {count} cards"
