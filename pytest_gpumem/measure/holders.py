"""Finds what keeps a block alive: one of the project's globals, or a fixture.

Two tests that leave the same blocks under the same holder have built the same state. A leak has
another holder, whatever its size.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from pytest_gpumem.data.results import HolderKind

Where = tuple[int, int]  # a device, and an address on it

# Past this the rest go unnamed, so that a suite with a huge dataset in a global stays quick.
_MOST_OBJECTS = 500_000
_MOST_PARTS = 1000
# A key that is the same in every run: no temporary path, address or random id.
_NAME = re.compile(r"(?!.*[0-9a-f]{8})\w[\w ./-]{0,59}")
_DEAD_ENDS = (ModuleType, CodeType, FrameType)
_PYTESTS_OWN = ("_pytest", "pluggy", "pytest_gpumem", "logging")
_INSTALLED = ("site-packages", "dist-packages")

_Tensor: Any = torch._C.TensorBase if hasattr(torch._C, "TensorBase") else torch.Tensor


class Holder(NamedTuple):
    name: str
    kind: HolderKind | None = None


def globals_under(root: Path) -> list[tuple[str, object]]:
    """The project's own, with no module's name: one module may import another's."""
    prefix, found = os.path.join(root, ""), []  # noqa: PTH118
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is ModuleType else {}
        file = names.get("__file__")
        if type(file) is str and file.startswith(prefix) and not any(p in file for p in _INSTALLED):
            found += [(name, value) for name, value in names.items() if not name.startswith("__")]
    return sorted(found, key=lambda pair: pair[0])


def find(wanted: set[Where], roots: Iterable[tuple[str, object]]) -> dict[Where, Holder]:
    """Each wanted block's holder: the first of the named `roots` from which it can be reached."""
    modules = (module for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    # A function refers to its module's globals, and so would seem to hold them all.
    seen = {id(object.__getattribute__(module, "__dict__")) for module in modules}
    found: dict[Where, Holder] = {}
    for name, root in (part for each in roots for part in _parts(*each)):
        kind: HolderKind | None = "list" if isinstance(root, list | deque | set) else None
        for tensor in _tensors_under(root, seen):
            for where, is_gradient in _blocks_of(tensor):
                if where in wanted and where not in found:
                    gradients = Holder(f"{name} (gradients)", "gradients")
                    found[where] = gradients if is_gradient else Holder(name, kind)
        if len(found) == len(wanted):
            break
    return found


def blocks_of_tensors(objects: Iterable[object]) -> Iterator[Where]:
    for each in objects:
        if issubclass(type(each), _Tensor):
            yield from (where for where, _ in _blocks_of(each))


def _parts(name: str, root: Any) -> Iterator[tuple[str, object]]:
    """A dict's items and an object's attributes hold apart, so that two equal models differ."""
    kind = type(root)
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(root), _MOST_PARTS)
        yield from [
            (f"{name}[{k!r}]", v) for k, v in items if type(k) is str and _NAME.fullmatch(k)
        ]
    elif kind.__dictoffset__ and not (issubclass(kind, (*_DEAD_ENDS, type)) or _is_pytests(kind)):
        with contextlib.suppress(AttributeError):
            attributes = list(object.__getattribute__(root, "__dict__").items())
            yield from [
                (f"{name}.{k}", v) for k, v in attributes if type(k) is str and k[:1] != "_"
            ]
    yield name, root


def _tensors_under(root: object, seen: set[int]) -> Iterator[Any]:
    level = [root]
    while level and len(seen) < _MOST_OBJECTS:
        fresh = []
        for each in level:
            if not gc.is_tracked(each) or id(each) in seen:
                continue
            seen.add(id(each))
            kind = type(each)  # not isinstance, which runs a proxy's or a lazy module's own code
            if issubclass(kind, _Tensor):
                yield each
            if not (issubclass(kind, _DEAD_ENDS) or _is_pytests(kind)):
                fresh.append(each)
        level = gc.get_referents(*fresh)


def _is_pytests(kind: type) -> bool:
    module = type.__getattribute__(kind, "__module__")
    return type(module) is str and module.partition(".")[0] in _PYTESTS_OWN


def _blocks_of(tensor: Any) -> list[tuple[Where, bool]]:
    """The tensor's block and its gradient's, read past any subclass or mode of the program's."""
    found = []
    with torch._C.DisableTorchFunction():
        gradient = tensor.grad if tensor.is_leaf and tensor.requires_grad else None
        for each, is_gradient in ((tensor, False), (gradient, True)):
            if each is not None and each.is_cuda and each.layout is torch.strided:
                try:
                    address = _Tensor.data_ptr(each) - each.storage_offset() * each.element_size()
                except RuntimeError:  # a wrapper, with no memory of its own
                    continue
                found.append(((each.get_device(), address), is_gradient))
    return found
