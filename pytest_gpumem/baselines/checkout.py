"""Keeps secrets and the place of a checkout out of its baselines, which other machines read too."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from pytest_gpumem.data.secrets import without_secrets

if TYPE_CHECKING:  # every run imports this module, to look for baselines
    from pytest_gpumem.data.results import Result, SectionData

ROOTDIR: Final = "ROOTDIR"

_STARTS = r"(?<![\w.~])"
# pytest joins parameters with a hyphen, but in "/app-data/model" it continues the folder's name.
_ENDS = r"(?![\w.+@]|-[^/\\\]]*[^/\\\]-][/\\])"


def repository_of(folder: Path) -> Path | None:
    return next((f for f in (folder, *folder.parents) if os.path.lexists(f / ".git")), None)


class Checkout:
    def __init__(self, paths: Mapping[str, str] | None = None) -> None:
        self.paths = dict(paths or {})
        """Each spelling of a folder of the checkout, and what baselines call that folder."""
        longest_first = sorted(self.paths, key=len, reverse=True)
        any_of = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._pattern = re.compile(f"{_STARTS}(?:{any_of}){_ENDS}")

    @classmethod
    def at(cls, root: Path) -> Checkout:
        """pytest's root directory, and the folders above it within its git repository."""
        paths: dict[str, str] = {}
        for start in (root, root.resolve()):
            folders = [start, *start.parents[:-1]] if start.parents else []
            depth = len(start.relative_to(repository_of(start) or start).parts)
            for steps_up, folder in enumerate(folders[: depth + 1]):
                in_an_id = str(folder).encode("unicode_escape").decode()
                paths |= dict.fromkeys((str(folder), in_an_id), ROOTDIR + "/.." * steps_up)
        return cls(paths)

    @classmethod
    def of_run(cls, environment: Mapping[str, Any]) -> Checkout:
        """The inverse of `facts`. Where several runs' results were joined, each fact is a list."""
        paths = {}
        facts = [fact for fact in environment.items() if fact[0].startswith(ROOTDIR)]
        for name, value in facts:
            if isinstance(value, list):
                facts += [(name, each) for each in value]
            elif isinstance(value, str) and value:
                paths[value] = name
        return cls(paths)

    def facts(self, results: list[Result]) -> dict[str, list[str]]:
        """What a results file must say for `accept` to record these on another machine."""
        facts: dict[str, list[str]] = {}
        if any(self.portable_result(r) != r | {"nodeid": r["baseline_id"]} for r in results):
            for path, name in self.paths.items():
                facts.setdefault(name, []).append(path)
        return facts

    def portable(self, text: str) -> str:
        return self._pattern.sub(lambda match: self.paths[match[0]], without_secrets(text))

    def portable_result(self, result: Result) -> Result:
        """With the names under which it is stored."""

        def named(sections: list[SectionData]) -> list[SectionData]:
            return [{**section, "name": self.portable(section["name"])} for section in sections]

        return {
            **result,
            "nodeid": self.portable(result["baseline_id"]),
            "model": result["model"] and self.portable(result["model"]),
            "quant": result["quant"] and self.portable(result["quant"]),
            "phases": named(result["phases"]),
            "fixtures": named(result["fixtures"]),
        }
