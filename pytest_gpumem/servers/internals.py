"""Reading what an engine does not make public."""

from __future__ import annotations

import importlib.metadata
import operator
import pkgutil
from typing import Any, NamedTuple


class UnknownLayoutError(RuntimeError):
    """This release of an engine keeps something elsewhere than the known ones do."""


class Internals(NamedTuple):
    name: str
    known_releases: str

    def read(self, owner: object, path: str) -> Any:
        """The attribute at a dotted `path`."""
        try:
            return operator.attrgetter(path)(owner)
        except AttributeError as error:
            raise self._unknown(f"{type(owner).__name__}.{path}") from error

    def find(self, name: str) -> Any:
        """What a dotted `name` stands for, imported if need be."""
        try:
            return pkgutil.resolve_name(name)
        except (AttributeError, ImportError) as error:
            raise self._unknown(name) from error

    def _unknown(self, what: str) -> UnknownLayoutError:
        return UnknownLayoutError(
            f"{self.name} {importlib.metadata.version(self.name.lower())} has no {what}. "
            f"pytest-gpumem knows the internals of {self.name} {self.known_releases}: install "
            "such a release, or upgrade pytest-gpumem."
        )


VLLM = Internals("vLLM", "0.33 and 0.36")
SGLANG = Internals("SGLang", "0.5.23")
