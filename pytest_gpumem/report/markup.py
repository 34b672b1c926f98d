"""GitHub Markdown in which outside text stays text, kept within a job summary's size."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

# GitHub drops a step's whole summary from 1 MiB up. This leaves room for the step's other output.
MAX_SIZE = 900_000

_LONGEST_SPAN = 400
_LONGEST_BLOCK = 8000
# What breaks a line, steers a terminal or is not allowed in XML.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
# GitHub's runner obeys "::" at the start of a line, even after spaces, and "##[" anywhere.
_COMMAND = re.compile(r"(^\s*:|##)((?<=:):|(?<=#)\[)")


def one_line(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)


def log_line(text: str) -> str:
    """One line, in which a CI system finds no command."""
    line = one_line(text)
    return _COMMAND.sub(r"\1\\\2", line) if "::" in line or "##[" in line else line


def code(text: str) -> str:
    """Return a code span: escaped text would still become a link, a mention or an emoji."""
    text = _shortened(one_line(text), _LONGEST_SPAN)
    if not text.strip():
        return ""
    ticks = _ticks(text, at_least=1)
    padding = " " if "`" in text or text != text.strip() else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def block(text: str) -> str:
    text = _shortened(text, _LONGEST_BLOCK)
    ticks = _ticks(text, at_least=3)
    return f"{ticks}text\n{text}\n{ticks}"


def row(cells: Iterable[str]) -> str:
    # A pipe ends its cell even inside a code span.
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def header(names: Sequence[str], *, text_columns: int) -> str:
    """Return a table's head. Columns after the first `text_columns` are aligned as numbers."""
    rules = ["---" if index < text_columns else "--:" for index in range(len(names))]
    return f"{row(names)}\n{row(rules)}"


def fitting(parts: Iterable[str], budget: int, noun: str, count: int | None = None) -> list[str]:
    """Return as many of `parts` as fit in `budget` bytes, and a line that counts the rest.

    Given their `count`, it takes no more of `parts` than it needs.
    """
    if count is None:
        count = len(parts := list(parts))
    kept: list[str] = []
    for part in parts:
        budget -= size(part) + 1
        if budget < 100:
            return [*kept, f"\n{count - len(kept):,} more {noun} left out, to fit a job summary."]
        kept.append(part)
    return kept


def size(text: str) -> int:
    return len(text.encode("utf-8", "backslashreplace"))


def _ticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def some_of(names: list[str], shown: int = 3) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
