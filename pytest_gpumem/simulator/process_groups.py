"""torch's NCCL process groups, set up so that their figures are the same on every run."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from pytest_gpumem.simulator import native
from pytest_gpumem.startup import patches

_NO_WATCHDOG = "TORCH_NCCL_BLOCKING_WAIT"


def install() -> None:
    if backend := getattr(sys.modules["torch"].distributed, "ProcessGroupNCCL", None):
        patches.SIMULATED_CUDA.wrap(backend, "__init__", _create)


def _create(create: Callable[..., None], backend: Any, *args: Any, **kwargs: Any) -> None:
    # torch's watchdog thread lets go of a collective's tensors when it next wakes, which would
    # move a peak from run to run. Without it they go with the collective's handle.
    if _NO_WATCHDOG not in os.environ:
        patches.NCCL_WATCHDOG.set_variable(_NO_WATCHDOG, "1")
    try:
        create(backend, *args, **kwargs)
    finally:
        patches.NCCL_WATCHDOG.undo()
    # The watchdog also enforces the timeout, which NCCL itself is never told.
    if not backend.options.global_ranks_in_group:
        native.library().gpumem_nccl_set_timeout(backend.options._timeout.total_seconds())
