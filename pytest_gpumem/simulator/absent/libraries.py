"""Libraries that count on the other ranks, or remember their groups for the life of a process."""

from __future__ import annotations

import inspect
import sys
from functools import partial
from typing import Any

from pytest_gpumem import startup
from pytest_gpumem.startup import patches

_KEEP_GROUPS_IN_GLOBALS = (
    "deepspeed.comm.comm",
    "deepspeed.utils.groups",
    "megatron.core.parallel_state",
)
_AUTOGRAD_COLLECTIVES = "torch.distributed.nn.functional"
_ZERO = "deepspeed.runtime.zero.utils"
_ACCELERATE = "accelerate.state"


def install() -> None:
    for name in _KEEP_GROUPS_IN_GLOBALS:
        startup.when_imported(name, partial(_restore_globals, name), until=patches.ONE_RANK)
    startup.when_imported(_AUTOGRAD_COLLECTIVES, _unbind_default_group, until=patches.ONE_RANK)
    startup.when_imported(_ZERO, _agree_with_rank_0, until=patches.ONE_RANK)
    startup.when_imported(_ACCELERATE, _set_accelerate_aside, until=patches.ONE_RANK)


def _restore_globals(module: str) -> None:
    """Each such variable starts as None or as an empty dict."""
    variables = vars(sys.modules[module])
    for name, value in variables.items():
        if not name.startswith("__") and (value is None or (type(value) is dict and not value)):
            patches.ONE_RANK.on_undo(partial(_restore, variables, name, value))


def _restore(variables: dict[str, Any], name: str, value: dict[Any, Any] | None) -> None:
    variables[name] = value
    if value:
        value.clear()


def _unbind_default_group() -> None:
    """Its functions default to the group of the test that first imported it. None suits all."""
    group_class = sys.modules["torch.distributed"].ProcessGroup
    for function in filter(inspect.isfunction, vars(sys.modules[_AUTOGRAD_COLLECTIVES]).values()):
        function = inspect.unwrap(function)
        if defaults := function.__defaults__:
            function.__defaults__ = tuple(
                None if isinstance(d, group_class) else d for d in defaults
            )


def _agree_with_rank_0() -> None:
    """ZeRO-3 compares its lists with rank 0's, which it receives into tensors filled with -1."""
    module = sys.modules[_ZERO]
    patches.ONE_RANK.wrap(module, "get_lst_from_rank0", lambda _, own: list(own))
    patches.ONE_RANK.wrap(module, "assert_lst_len_same_as_other_ranks", lambda _, own: None)


def _set_accelerate_aside() -> None:
    """Its state may also be that of an earlier test, which had no group at all."""
    module = sys.modules[_ACCELERATE]
    for kind in (module.PartialState, module.AcceleratorState, module.GradientState):
        state = kind._shared_state
        patches.ONE_RANK.on_undo(partial(state.update, dict(state)))
        patches.ONE_RANK.on_undo(state.clear)
        state.clear()
