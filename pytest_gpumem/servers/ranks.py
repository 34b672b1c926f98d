"""What each rank of an engine reports, and the estimate and capacity that follow from it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypedDict

from pytest_gpumem.data import capacities, remarks
from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.data.notes import Note
from pytest_gpumem.models.audit import NotQuantizedError
from pytest_gpumem.servers.internals import UnknownLayoutError


class Rank(TypedDict):
    """Plain data, since it passes between processes. Any part may be an `Unknown`."""

    device: int
    room: int | None
    """What the engine left for requests."""
    costs: dict[str, int]
    kernels: list[str]
    is_quantized: bool


class Unknown(TypedDict):
    error: str


def report(**parts: Callable[[], object]) -> dict[str, Any]:
    """In a rank's process. A release that has moved one part still gives the others."""
    found = {}
    for name, read in parts.items():
        try:
            found[name] = read()
        except UnknownLayoutError as error:
            found[name] = Unknown(error=str(error))
    return found


def is_quantized(model: Any) -> bool:
    """In a rank's process. Both engines give a plain layer a method that is named for being so."""
    methods = filter(None, (getattr(layer, "quant_method", None) for layer in model.modules()))
    return any(not re.search("Unquantized|KVCache", type(each).__name__) for each in methods)


def refuse_fallback(engine: str, folder: Path, ranks: Sequence[Rank]) -> None:
    """`folder` has the model's config."""
    wanted = json.loads((folder / "config.json").read_bytes()).get("quantization_config")
    if wanted and ranks and not any(rank["is_quantized"] for rank in ranks):
        raise NotQuantizedError(
            f"{engine} loaded this {wanted.get('quant_method')} model with no quantized layer; "
            "choose another quant, or pass allow_fallback=True to measure it as it is"
        )


def costs(
    device: int, *, weights: int, cache: int, graphs: int, others: int, cache_is_in_torch: bool
) -> dict[str, int]:
    """In a rank's process: what fills its card. `others` is what the cache lost to processes that
    were there first."""
    import torch

    free, size = torch.cuda.mem_get_info(device)
    in_torch = cache * cache_is_in_torch
    outside = size - free - torch.cuda.memory_reserved(device) - (cache - in_torch) - others
    sizes = {
        capacities.CACHE: cache,
        "weights": weights,
        "graphs": graphs,
        "other tensors": torch.cuda.memory_allocated(device) - weights - in_torch,
        "memory outside torch": outside,
        capacities.OTHER_PROCESSES: others,
    }
    return {use: max(int(size), 0) for use, size in sizes.items()}


def estimate(ranks: Sequence[Rank]) -> Estimate:
    rooms = {_known(rank["device"]): Estimate(_known(rank["room"])) for rank in ranks}
    return Estimate(max(each.peak for each in rooms.values()), devices=rooms)


def record(engine: str, tokens: int, ranks: Sequence[Rank], lacking: Collection[str]) -> None:
    """Tell the test or fixture that is being measured. `lacking` names libraries of kernels."""
    known = [rank["costs"] for rank in ranks if "error" not in rank["costs"]]
    # The ranks' caches hold the same tokens, so the fullest card sets their number.
    fullest = max(known, key=lambda costs: sum(costs.values()), default={})
    capacities.record("kv_cache_tokens", tokens, fullest)
    if lacking:
        names = (
            name for rank in ranks if "error" not in rank["kernels"] for name in rank["kernels"]
        )
        ran = ", ".join(dict.fromkeys(names))
        remarks.add(Note("other_kernels", engine=engine, lacking=", ".join(lacking), ran=ran))


def _known(part: Any) -> Any:
    if isinstance(part, dict):
        raise UnknownLayoutError(part["error"])
    return part
