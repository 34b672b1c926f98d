"""Read and write the JSON files that people commit, merge, edit and download."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_SIZE = 1 << 30
MAX_DEPTH = 64

_MERGE_MARKER = re.compile(r"(?<![^\r\n])(?:<{7}|={7}|>{7})")
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # files that were joined may each have had a BOM
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b")
_LFS_POINTER = "version https://git-lfs."
_STRING_OR_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|[-+.\w]+')
_UNFINISHED_VALUE = re.compile(r"\s*[-+.\w\\]*\s*")


class DamagedFile(Exception):
    """A file cannot be used. The message names it, the place and the cause."""


class ConflictedFile(DamagedFile):
    """A file has merge conflict markers."""


class _BadNumber(Exception):
    pass


def read(path: Path) -> object:
    """Return the document in the file at `path`."""
    return parse(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    try:
        _check_size(path.stat().st_size, str(path))
        return path.read_bytes()
    except FileNotFoundError:
        raise DamagedFile(f"{path}: no such file") from None
    except OSError as error:
        raise DamagedFile(f"{path}: cannot be read: {error.strerror or error}") from None


def parse(data: bytes, name: str) -> object:
    """Return the document in `data`, whatever its line ends or Unicode encoding."""
    with _decoding(data, name) as (decoder, text):
        return _not_too_deep(decoder.decode(text))


def parse_lines(data: bytes, name: str) -> list[tuple[int, object]]:
    """As `parse`, for JSON Lines: each value, with the number of the line on which it starts."""
    values, at, number = [], 0, 1
    with _decoding(data, name) as (decoder, text):
        while start := _NOT_BLANK.search(text, at):
            number += text.count("\n", at, start.start())
            try:
                value, at = decoder.raw_decode(text, start.start())
            except DamagedFile as error:
                raise DamagedFile(str(error).replace(name, f"{name}, line {number}", 1)) from None
            brackets = text.count("{", start.start(), at) + text.count("[", start.start(), at)
            values.append((number, _not_too_deep(value) if brackets > MAX_DEPTH else value))
            number += text.count("\n", start.start(), at)
    return values


@contextlib.contextmanager
def _decoding(data: bytes, name: str) -> Iterator[tuple[json.JSONDecoder, str]]:
    """Turns each way in which `data` can be wrong into a DamagedFile."""
    _check_size(len(data), name)

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        # json keeps the last of two equal keys, which would hide a bad merge.
        found = dict(pairs)
        if len(found) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise DamagedFile(f"{name}: the key {key!r} appears twice in one object; keep one")
        return found

    def number(word: str) -> float:
        if not math.isfinite(value := float(word)):
            raise _BadNumber(word)
        return value

    try:
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), "surrogatepass"))
        yield (
            json.JSONDecoder(object_pairs_hook=unique, parse_float=number, parse_constant=number),
            text,
        )
    except json.JSONDecodeError as error:
        if marker := _MERGE_MARKER.search(error.doc):
            place = f"{name}, line {_line(error.doc, marker.start())}"
            raise ConflictedFile(
                f"{place}: has merge conflict markers; resolve the conflict"
            ) from None
        raise DamagedFile(_explain(error, name)) from None
    except UnicodeDecodeError as error:
        raise DamagedFile(_explain_bytes(error, name)) from None
    except _BadNumber as error:
        word = error.args[0]
        at = next((m.start() for m in _STRING_OR_WORD.finditer(text) if m[0] == word), 0)
        raise DamagedFile(
            f"{name}, line {_line(text, at)}: {word[:40]} is not a finite number"
        ) from None
    except ValueError:
        raise DamagedFile(f"{name}: holds a number with thousands of digits") from None
    except RecursionError:
        raise DamagedFile(f"{name}: nested deeper than the limit of {MAX_DEPTH} levels") from None


def _not_too_deep(document: object) -> object:
    if _depth(document) > MAX_DEPTH:
        raise RecursionError
    return document


def check_format(document: object, name: str, newest: int) -> dict[str, Any]:
    """Return `document` if it is an object whose "format" this version can read."""
    if not isinstance(document, dict) or "format" not in document:
        raise DamagedFile(
            f'{name}: not a pytest-gpumem file, which is a JSON object with a "format" key'
        )
    found = document["format"]
    if type(found) not in (int, float) or found % 1 or found < 1:
        raise DamagedFile(
            f'{name}: "format" must be a whole number from 1, not {json.dumps(found)[:40]}'
        )
    if found > newest:
        raise DamagedFile(
            f'{name}: "format" is {found}, and this version reads up to {newest}; '
            "upgrade pytest-gpumem"
        )
    return document


def write_atomically(path: Path, text: str) -> None:
    """Replace the file at `path` whole, or raise OSError and leave it as it was."""
    data = text.encode("utf-8", "backslashreplace")
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # a pipe or /dev/stdout, which a rename would destroy
        return
    target = Path(os.path.realpath(path))  # a symbolic link stays one
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not tempfile, whose files only their owner can read.
    temporary = target.with_name(f".gpumem-{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _check_size(size: int, name: str) -> None:
    if size > MAX_SIZE:
        raise DamagedFile(f"{name}: {size:,} bytes is above the limit of {MAX_SIZE:,}")


def _line(text: str, position: int) -> int:
    return len(re.split(r"\r\n?|\n", text[:position]))


def _explain_bytes(error: UnicodeDecodeError, name: str) -> str:
    if error.object.startswith(_ARCHIVES):
        return f"{name}: is a compressed archive; unpack it first"
    before = error.object[: error.start].decode(error.encoding, "replace")
    cause = f"is not {error.encoding.upper()} text; save it as UTF-8"
    if error.end == len(error.object):
        cause = "is cut short"
    return f"{name}, line {_line(before, len(before))}: the file {cause}"


def _explain(error: json.JSONDecodeError, name: str) -> str:
    text = error.doc
    if not text.strip():
        return f"{name}: the file is empty"
    if text.startswith(_LFS_POINTER):
        return f"{name}: is a Git LFS pointer; run `git lfs pull`"
    ran_out = error.msg.startswith("Unterminated string") or (
        error.msg != "Extra data" and _UNFINISHED_VALUE.fullmatch(text, error.pos)
    )
    if ran_out and text.lstrip().startswith(("{", "[")):
        return f"{name}, line {_line(text, error.pos)}: the file is cut short"
    place = f"{name}, line {error.lineno}, column {error.colno}"
    return f"{place}: not valid JSON: {_slip(text, error.pos) or error.msg}"


def _slip(text: str, position: int) -> str | None:
    """Name the slips of editing by hand, which json only reports as something it expected."""
    if text.startswith(("//", "/*", "#"), position):
        return "it allows no comments"
    if text.startswith("```", position):
        return "remove the Markdown fence around it"
    if text.startswith(("}", "]"), position) and text[:position].rstrip().endswith(","):
        return "remove the trailing comma before this bracket"
    return None


def _depth(document: object) -> int:
    depth = 0
    level = [document]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [
            child for item in level for child in (item.values() if isinstance(item, dict) else item)
        ]
    return depth
