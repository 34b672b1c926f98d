"""DTensor's state, which would outlive a played rank or use another's card."""

from __future__ import annotations

import importlib
import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from pytest_gpumem.startup import patches

_RANDOM = "torch.distributed.tensor._random"
_plays = itertools.count(1)


def keep_apart_from_other_plays() -> None:
    """DTensor's caches take equal meshes for one, so they would hand out an earlier test's rank
    and groups. torch tells the ranks of a threaded group apart by this same field."""
    play = next(_plays)

    def create(original: Callable[..., None], mesh: Any, *args: Any, **kwargs: Any) -> None:
        original(mesh, *args, **kwargs)
        mesh._thread_id, mesh._hash = play, None

    patches.ONE_RANK.wrap(DeviceMesh, "__init__", create)
    patches.ONE_RANK.on_undo(_forget_shared_seed)


def keep_seed_on(card: torch.device) -> None:
    """DTensor puts its seed on the card numbered rank modulo cards, where a launcher would have put
    the rank. A played rank stays on the current card, and its group refuses any other."""
    if torch.cuda.device_count() > 1:  # the import is slow
        random = importlib.import_module(_RANDOM)
        patches.ONE_RANK.wrap(random, "_resolve_device", partial(_on_card, card))


def _on_card(card: torch.device, resolve: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    device = resolve(*args, **kwargs)
    return card if device.type == card.type else device


def _forget_shared_seed() -> None:
    """Each job broadcasts it once, which allocates on the card."""
    if module := sys.modules.get(_RANDOM):
        vars(module)["_rng_tracker"] = None
