"""Which file holds a test's baseline: <model>/<quant>/<gpu>.json."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

SIMULATED = "-simulated"

_MAX_NAME_LENGTH = 120
# All but plain characters; hyphens that could be read as part of a "--"; dots that would hide
# the folder, leave it, or be dropped by Windows.
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+/-]|(?<=[-/])-|-(?=[-/])|^\.|\.\Z")


class BaselineFile(NamedTuple):
    """Everything that picks a file."""

    model: str | None
    module: str | None  # only for tests with no model
    quant: str
    gpu: str

    @classmethod
    def of(cls, nodeid: str, model: str | None, quant: str | None, gpu: str) -> BaselineFile:
        return cls(model, None if model else module_of(nodeid), quant or "none", gpu)

    @property
    def path(self) -> str:
        """Relative to the baselines folder, and never outside it."""
        return self._path()

    @functools.cache  # noqa: B019 - asked for every test, and a run has few files
    def _path(self) -> str:
        if self.model:
            # The escaped dot keeps a model apart from a module of the same name.
            owner = re.sub(r"\.(?=py\Z)", "%2E", _safe(self.model))
        else:
            owner = _safe(self.module or "_")
        return "/".join(map(_shorten, (owner, _safe(self.quant), _safe(self.gpu)))) + ".json"


class Key(NamedTuple):
    """Everything that picks an entry within its file."""

    nodeid: str
    cards: str


def module_of(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def gpu_name(card_names: Iterable[str], simulated: bool) -> str:
    """The file stem for the cards that a test used."""
    return "+".join(sorted(set(map(_kind_of, card_names)))) + (SIMULATED if simulated else "")


@functools.cache
def _kind_of(card_name: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", card_name.lower()).strip("-")


def _safe(name: str) -> str:
    """A different safe name for every `name`; a slash becomes "--", as in Hugging Face's cache."""
    return _UNSAFE.sub(lambda match: _escape(match[0]), name).replace("/", "--")


def _shorten(name: str) -> str:
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"{name[: _MAX_NAME_LENGTH - len(digest) - 1]}~{digest}"


def _escape(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode("utf-8", "surrogatepass"))
