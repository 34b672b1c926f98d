"""What `fit` is asked, and what it answers."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

Training = Literal["full", "lora"]

QUESTION_FILE = "question.json"


class Question(NamedTuple):
    model: str | dict[str, Any]
    """A short name, or the contents of a config.json."""
    quant: str
    tokens: int
    batch: int = 1
    train: Training | None = None


class Answer(NamedTuple):
    quant: str
    gpu: str
    fits: bool | None = None
    """None if the work could not be run, and `note` then says why."""
    weights: int | None = None
    """By `weight_bytes`, on all cards together. The next two are of the fullest card."""
    total: int | None = None
    room: int | None = None
    note: str = ""
