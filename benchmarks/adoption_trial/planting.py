"""Edits a library's source for the length of one run."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from adoption_trial.regressions import Regression


@contextlib.contextmanager
def edited(
    package: Path, planted: Sequence[Regression] = (), probed: Sequence[Regression] = ()
) -> Iterator[dict[str, list[str]]]:
    """Plants some regressions, and reports to the witness when the place of others is reached.

    Yields each planted one's own lines, as `file:number`.
    """
    restore(package)
    try:
        for regression in probed:
            _rewrite(package / regression.file, _with_probe, regression)
        for regression in planted:
            _rewrite(package / regression.file, _with_regression, regression)
        yield {each.name: _lines_of(package, each) for each in planted}
    finally:
        restore(package)


def restore(package: Path) -> None:
    """Also undoes the edits of a run that was killed."""
    for original in package.rglob("*.unedited"):
        original.replace(original.with_suffix(".py"))


def _rewrite(path: Path, edit, regression: Regression) -> None:
    text = path.read_text()
    if not (original := path.with_suffix(".unedited")).exists():
        path.replace(original)
    path.write_text(edit(text, regression))


def _with_probe(text: str, regression: Regression) -> str:
    number, lines = _line_number(text, regression.function, regression.old), text.split("\n")
    line = lines[number - 1]
    indent = line[: len(line) - len(line.lstrip())]
    witness = "__import__('adoption_trial.witness').witness"
    lines.insert(number - 1, f"{indent}{witness}.reach({regression.name!r})")
    return "\n".join(lines)


def _with_regression(text: str, regression: Regression) -> str:
    start = _offset(text, regression.function, regression.old)
    rest = text[start + len(regression.old) :]
    return f"{text[:start]}{_new_text(regression)}{rest}\n{regression.at_module_level}\n"


def _new_text(regression: Regression) -> str:
    return regression.new.replace("{}", regression.old)


def _lines_of(package: Path, regression: Regression) -> list[str]:
    text = (package / regression.file).read_text()
    numbers = [_line_number(text, regression.function, _new_text(regression))]
    if regression.at_module_level:
        numbers.append(text.split("\n").index(regression.at_module_level) + 1)
    return [f"{regression.file}:{number}" for number in numbers]


def _line_number(text: str, function: str, wanted: str) -> int:
    return text.count("\n", 0, _offset(text, function, wanted)) + 1


def _offset(text: str, function: str, wanted: str) -> int:
    node = ast.parse(text)
    for name in function.split("."):
        node = next(each for each in node.body if getattr(each, "name", None) == name)
    lines = text.split("\n")
    start, end = (len("\n".join(lines[:number])) for number in (node.lineno, node.end_lineno))
    if (count := text.count(wanted, start, end + 1)) != 1:
        raise LookupError(f"{function} has {wanted!r} {count} times, and must have it once")
    return text.index(wanted, start)
