"""Reading what vLLM does not make public."""

from __future__ import annotations

import importlib.metadata
import operator
import pkgutil
from typing import Any

_KNOWN = "0.33 and 0.36"


class UnknownLayoutError(RuntimeError):
    """This release of vLLM keeps something elsewhere than the known ones do."""


def read(owner: object, path: str) -> Any:
    """The attribute at a dotted `path`."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError as error:
        raise _unknown(f"{type(owner).__name__}.{path}") from error


def find(name: str) -> Any:
    """What a dotted `name` stands for, imported if need be."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise _unknown(name) from error


def _unknown(name: str) -> UnknownLayoutError:
    return UnknownLayoutError(
        f"vLLM {importlib.metadata.version('vllm')} has no {name}. pytest-gpumem knows the "
        f"internals of vLLM {_KNOWN}: install one of those, or upgrade pytest-gpumem."
    )
