"""Which file holds a test's baseline: <model>/<quant>/<gpu>.jsonl."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterable
from typing import Final, NamedTuple

SIMULATED: Final = "-simulated"
SUFFIX, OF_TRACES, OF_OLDER_FORMATS = ".jsonl", ".traces.jsonl", ".json"

_MAX_NAME_LENGTH = 120
# All but plain characters; hyphens that could be read as part of a "--"; dots that would hide
# the folder, leave it, or be dropped by Windows.
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+/-]|(?<=[-/])-|-(?=[-/])|^\.|\.\Z")
_LINE = re.compile(rb'(?=.*"test"\s*:)(?=.*"section"\s*:)(?=.*"(gpus|residual)"\s*:)', re.DOTALL)
_OLDER_FILE = re.compile(rb'"tests"\s*:\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{\s*"\d+ gpu')
ENOUGH_TO_TELL: Final = 8192


class Key(NamedTuple):
    """Everything that picks an entry."""

    file: str
    """As `file_of` gives it."""
    nodeid: str
    cards: str


def file_of(nodeid: str, model: str | None, quant: str | None, gpu: str) -> str:
    """With no suffix. It is relative to the baselines folder, and never outside it."""
    return _file_of(model, None if model else module_of(nodeid), quant or "none", gpu)


def looks_like_baselines(data: bytes) -> bool:
    """Of any format, even if damaged. It looks at `ENOUGH_TO_TELL` bytes."""
    start = data[:ENOUGH_TO_TELL].replace(b"\0", b"")  # UTF-16 has one beside each letter
    is_results = re.search(rb'"tests"\s*:\s*\[', start)
    return not is_results and bool(_LINE.match(start) or _OLDER_FILE.search(start))


def file_at(path: str) -> str:
    return re.sub(r"(\.traces)?\.jsonl?\Z", "", path)


def gpu_of(file: str) -> str:
    return file.rpartition("/")[2]


def module_of(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def gpu_name(card_names: Iterable[str], simulated: bool) -> str:
    """The file stem for the cards that a test used."""
    kinds = {re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-") for name in card_names}
    return "+".join(sorted(kinds)) + (SIMULATED if simulated else "")


@functools.cache
def _file_of(model: str | None, module: str | None, quant: str, gpu: str) -> str:
    # The escaped dot keeps a model apart from a module of the same name.
    owner = re.sub(r"\.(?=py\Z)", "%2E", _safe(model)) if model else _safe(module or "_")
    return "/".join(map(_shorten, (owner, _safe(quant), _safe(gpu))))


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
