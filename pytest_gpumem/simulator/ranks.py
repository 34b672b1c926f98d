"""One process plays one rank of many, under torch's real NCCL process group."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pytest_gpumem.simulator import native
from pytest_gpumem.simulator.errors import SimulatorError
from pytest_gpumem.startup import patches

_MOST_RANKS = 1 << 20  # torch keeps several lists of them all


@contextmanager
def one_rank(world_size: int, rank: int = 0) -> Iterator[None]:
    """Be `rank` of `world_size` on the current card, with torch's default process group ready.

    The other ranks do not exist, so what they would send is unknown, and is marked.
    """
    if not (type(world_size) is type(rank) is int and 0 <= rank < world_size <= _MOST_RANKS):
        raise SimulatorError(
            f"There is no rank {rank!r} of {world_size!r}. Give a whole number of ranks from 1 to "
            f"{_MOST_RANKS:,}, and a rank below it, counted from 0."
        )
    library = native.library()
    import torch
    import torch.distributed as dist

    from pytest_gpumem.simulator.absent import (
        checkpoints,
        gloo,
        libraries,
        meshes,
        objects,
        pipelines,
    )
    from pytest_gpumem.simulator.absent.store import Store

    if dist.is_initialized():
        raise SimulatorError(
            f"Cannot play rank {rank} of {world_size}: torch's default process group exists "
            "already. Leave out init_process_group, or destroy the group that it made."
        )
    card = torch.device("cuda", torch.cuda.current_device())
    launcher = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": card.index,
        "LOCAL_WORLD_SIZE": 1,
    }
    store = Store()  # torch keeps only its C++ half alive
    with ExitStack() as stack:
        stack.callback(library.gpumem_nccl_play_alone, library.gpumem_nccl_play_alone(True))
        stack.callback(patches.ONE_RANK.undo)
        for name, value in launcher.items():
            patches.ONE_RANK.set_variable(name, str(value))
        for part in (checkpoints, gloo, libraries, objects, pipelines):
            part.install()
        meshes.keep_apart_from_other_plays()
        meshes.keep_seed_on(card)
        # From 2.15 torch binds a card and starts at once in any case. Naming the card makes older
        # releases do the same, so each splits its groups alike and holds the same communicators.
        dist.init_process_group(
            "nccl", store=store, rank=rank, world_size=world_size, device_id=card
        )
        try:
            # torch 2.11 lists the ranks of a process's first default group alone, and crashes on
            # splitting a later one.
            options = dist.distributed_c10d._get_default_group()._get_backend(card).options
            options.global_ranks_in_group = list(range(world_size))
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
