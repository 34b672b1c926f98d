"""The marker's `world_size` and `rank`: which rank of how many a test plays."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from pytest_gpumem.checks.keywords import KeywordError, Parser, parse_count

PARSERS: dict[str, Parser] = {"world_size": parse_count, "rank": partial(parse_count, least=0)}


def check(given: Mapping[str, Any]) -> None:
    world_size, rank = given.get("world_size"), given.get("rank")
    if world_size is None:
        if rank is not None:
            raise KeywordError("rank needs world_size, the number of ranks that it is one of")
    elif (rank or 0) >= world_size:
        raise KeywordError(f"rank={rank} is not below world_size={world_size}; ranks count from 0")
    elif given.get("gpus", 1) > 1:
        raise KeywordError("world_size plays one rank on one card, so leave out gpus")
