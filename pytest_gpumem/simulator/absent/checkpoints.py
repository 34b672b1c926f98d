"""torch.distributed.checkpoint, whose coordinator plans for all ranks from what each one holds.

The played rank plans for itself, as the coordinator of a job of one. So it writes and reads its own
shards and all that is not sharded, and the checkpoint's metadata lists only those. Its messages
still go to and from the real coordinator, since they take memory on the card.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pytest_gpumem import startup
from pytest_gpumem.simulator.absent import objects
from pytest_gpumem.simulator.errors import SimulatorError
from pytest_gpumem.startup import patches

_MODULE = "torch.distributed.checkpoint.utils"
_PLANNING = "torch.distributed.checkpoint.planner_helpers"


def install() -> None:
    startup.when_imported(_MODULE, _adapt, until=patches.ONE_RANK)
    startup.when_imported(_PLANNING, _check_reads, until=patches.ONE_RANK)


def _adapt() -> None:
    messenger = importlib.import_module(_MODULE)._DistWrapper
    patches.ONE_RANK.wrap(messenger, "reduce_scatter", partial(_coordinate, scatters=True))
    patches.ONE_RANK.wrap(messenger, "all_reduce", partial(_coordinate, scatters=False))
    patches.ONE_RANK.wrap(messenger, "broadcast", _broadcast)


def _check_reads() -> None:
    planning = importlib.import_module(_PLANNING)
    patches.ONE_RANK.wrap(planning, "create_read_items_for_chunk_list", _reads_or_refusal)


def _reads_or_refusal(plan: Callable[..., Any], name: str, saved: Any, chunks: Any) -> Any:
    """torch would leave a shard that the checkpoint lacks as it was, and say nothing."""
    reads = plan(name, saved, chunks)
    if sum(math.prod(r.lengths) for r in reads) < sum(math.prod(c.sizes) for c in chunks):
        raise SimulatorError(
            f"The checkpoint lacks this rank's shard of {name!r}. One that a lone rank saved has "
            "only that rank's shards, so load it as the same rank, with the same sharding."
        )
    return reads


def _coordinate(
    exchange: Callable[..., Any],
    messenger: Any,
    step: str,
    map_fun: Callable[[], Any],
    reduce_fun: Callable[[list[Any]], Any],
    *,
    scatters: bool,
) -> Any:
    """Each rank runs `map_fun`, and the coordinator makes its replies with `reduce_fun`."""
    if (ranks := messenger.get_world_size()) == 1:
        return exchange(messenger, step, map_fun, reduce_fun)
    replies: list[Any] = []

    def work_and_reply() -> Any:
        try:
            own = map_fun()
            reduced = reduce_fun([own])
        except BaseException as error:
            replies.append(_failure(messenger, step, error))
            raise
        replies.append(reduced[0] if scatters else reduced)
        return own

    with objects.arriving(replies):
        return exchange(
            messenger, step, work_and_reply, lambda _: replies * ranks if scatters else replies[0]
        )


def _broadcast(
    exchange: Callable[..., Any], messenger: Any, step: str, map_fun: Callable[[], Any]
) -> Any:
    with objects.arriving(None if messenger.is_coordinator else [map_fun()]):
        return exchange(messenger, step, map_fun)


def _failure(messenger: Any, step: str, error: BaseException) -> object:
    utils = importlib.import_module(_MODULE)
    return utils.CheckpointException(step, {messenger.rank: utils._wrap_exception(error)})
