"""The last resort: run an operator wholly on the CPU, and upload its outputs.

This serves operators whose CUDA code cannot get by without real kernels, such as the sparse ones.
Their temporaries are never allocated, so each use gets a note.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from . import aliases, events, references, unknowns
from .aliases import map_leaves, plain_torch, tensors_in
from .budget import DEFAULT_LIMIT, budget
from .operators import Arguments, Operator


def run(op: Operator, args: Sequence[Any], kwargs: Arguments, cause: str) -> Any:
    events.record_unmodelled(op.name, cause)
    with plain_torch():
        arguments = op.bind(args, kwargs)
        tensors = tensors_in(list(arguments.values()))
        device = next((t.device for t in tensors if t.is_cuda), arguments.get("device"))
        targets = tensors_in([arguments[name] for name in op.written])
        parts = [part for tensor in tensors for part in _parts(tensor)]
        unknown = any(map(unknowns.is_unknown, parts))
        too_large = max((part.nbytes for part in parts), default=0) > _size_limit()

        if (unknown or too_large) and op.name.endswith("_") and targets[0].layout == torch.strided:
            result = targets[0]  # as when a sparse gradient updates a large embedding
        elif too_large:
            raise RuntimeError(
                f"{op.overload} is not supported on pytest-gpumem's simulated GPU for tensors "
                "this large; raise --gpumem-value-limit, or run this code on a real one"
            )
        else:
            result = _compute(op, arguments, targets, device)
        if unknown or too_large:
            events.record(events.VALUES_SKIPPED)
            for tensor in tensors_in(result):
                unknowns.set_unknown(_parts(tensor)[-1], fresh=False)
        return result


def _size_limit() -> int:
    # There is no skipping here, so a low value limit must not turn small work into errors.
    return max(budget.limit, DEFAULT_LIMIT)


def _compute(op: Operator, arguments: Arguments, targets: list[torch.Tensor], device: Any) -> Any:
    copies: dict[int, torch.Tensor] = {}

    def download(value: object) -> object:
        if isinstance(value, torch.Tensor):
            if id(value) not in copies:
                copies[id(value)] = value.cpu()
            return copies[id(value)]
        return aliases.CPU if isinstance(value, torch.device) else value

    values = references.call(op.overload, map_leaves(download, arguments))
    for target in targets:
        value = copies[id(target)]
        if target.layout == torch.strided:
            target.resize_(value.shape).copy_(value)
        elif target.layout == torch.sparse_coo:
            target.copy_(value.to(device))
        else:
            target.resize_as_sparse_(value.to(device)).copy_(value)
    originals = {id(copies[id(target)]): target for target in targets}

    def upload(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else value.to(device)

    return map_leaves(upload, values)


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that make up `tensor`, with its values last."""
    if tensor.is_nested:
        return [tensor.values()]
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
