"""One version of a baseline file, as the lines of each test.

Most tests are the same in two versions. Comparing their bytes spares parsing them.
"""

from __future__ import annotations

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem.baselines import lines
from pytest_gpumem.baselines.checkout import Checkout
from pytest_gpumem.baselines.layout import OF_OLDER_FORMATS
from pytest_gpumem.baselines.migrate import migrate
from pytest_gpumem.data import jsonfile
from pytest_gpumem.history.repository import split

_BEFORE_NAME, _AFTER_NAME = b'{"test": ', b', "section": '
_START = re.compile(rb'\{"test": "(?:[ !#-\[\]-~]+(?![ !#-\[\]-~])|\\["\\bfnrt]|\\u[0-9a-f]{4})*"')

Tests = dict[bytes, list[bytes]]
"""Lines of format 3, by how they start, which is with their test's id."""


class Stored(NamedTuple):
    """A test's lines in one version of one file."""

    stem: str
    """The file's path, with no suffix."""
    nodeid: str
    lines: list[bytes]


def tests_in(data: bytes, path: str, when: str, top: Path) -> Tests:
    """`when` names the version for an error, as in " at 1a2b3c4". `top` is the repository's."""
    if not data:
        return {}
    if path.endswith(OF_OLDER_FORMATS):
        return _of_older_format(data, path, when, top)
    tests = _by_start(data)
    if not all(map(_is_as_written, tests)):
        # Another tool has saved it, or it is damaged.
        return _as_written(lines.parse(data, path + when, split(path)[1]))
    return tests


def nodeid_at(start: bytes) -> str:
    return str(json.loads(start.removeprefix(_BEFORE_NAME).decode()))


def parse(tests: Iterable[Stored], when: str) -> dict[tuple[str, str], lines.Document]:
    """The entries of each, by its stem and id."""
    by_stem: defaultdict[str, dict[str, list[bytes]]] = defaultdict(dict)
    for test in tests:
        by_stem[test.stem][test.nodeid] = test.lines
    found: defaultdict[tuple[str, str], lines.Document] = defaultdict(dict)
    for stem, by_test in by_stem.items():
        text = b"\n".join(line for each in by_test.values() for line in each)
        try:
            document = lines.parse(text, f"{stem}.jsonl{when}", split(stem)[1])
        except jsonfile.DamagedFile as error:  # it has counted only the lines that it was given
            raise jsonfile.DamagedFile(re.sub(r", line \d+", "", str(error), count=1)) from None
        for key, entry in document.items():
            found[stem, key.nodeid][key] = entry
    return found


def traces_in(data: bytes, path: str, nodeids: set[str], top: Path) -> lines.Document:
    """From a file of traces, or from one of an older format, which had them beside the figures."""
    file = split(path)[1]
    if path.endswith(OF_OLDER_FORMATS):
        return migrate(data, path, file, _checkout(top).portable)
    tests = tests_in(data, path, "", top)
    starts = (_BEFORE_NAME + json.dumps(nodeid).encode() for nodeid in nodeids)
    return lines.parse(b"\n".join(line for at in starts for line in tests.get(at, ())), path, file)


def _by_start(data: bytes) -> Tests:
    tests: Tests = {}
    for line in data.splitlines():
        tests.setdefault(line.partition(_AFTER_NAME)[0], []).append(line)
    return tests


@functools.lru_cache(maxsize=20_000)
def _is_as_written(start: bytes) -> bool:
    return bool(_START.fullmatch(start))


def _as_written(document: lines.Document) -> Tests:
    return _by_start(lines.render(document)[0].encode())


def _of_older_format(data: bytes, path: str, when: str, top: Path) -> Tests:
    """A test at a time, so that each is migrated once for as long as it stays the same."""
    stored = jsonfile.check_format(jsonfile.parse(data, path + when), path + when, 2)
    tests = stored.get("tests")
    # Ids that differ only in a URL's secrets are numbered, so those have to be read together.
    is_divisible = isinstance(tests, dict) and not any("://" in nodeid for nodeid in tests)
    parts = [{"tests": {nodeid: tests[nodeid]}} for nodeid in tests] if is_divisible else [{}]  # type: ignore[index, union-attr]
    found: Tests = {}
    try:
        for part in parts:
            found |= _migrated(json.dumps(stored | part), path, top)
    except jsonfile.DamagedFile as error:
        raise jsonfile.DamagedFile(str(error).replace(path, path + when, 1)) from None
    return found


@functools.lru_cache(maxsize=20_000)
def _migrated(text: str, path: str, top: Path) -> Tests:
    return _as_written(migrate(text.encode(), path, split(path)[1], _checkout(top).portable))


_checkout = functools.cache(Checkout.at)
