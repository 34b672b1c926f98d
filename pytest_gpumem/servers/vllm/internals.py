"""Reading what vLLM does not make public."""

from __future__ import annotations

import importlib.metadata
import operator
from typing import Any

TESTED = "0.33 and 0.35"


class UnknownLayoutError(RuntimeError):
    """This release of vLLM keeps something elsewhere than the tested ones do."""


def read(owner: object, path: str) -> Any:
    """The attribute at a dotted `path`."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        raise UnknownLayoutError(
            f"vLLM {importlib.metadata.version('vllm')} has no {type(owner).__name__}.{path}. "
            f"pytest-gpumem knows the internals of vLLM {TESTED}: install one of those, or "
            "upgrade pytest-gpumem."
        ) from None
