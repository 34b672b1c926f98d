"""torch's cache of cuFFT plans."""

from __future__ import annotations

import torch
from torch.utils._python_dispatch import _disable_current_modes


def count(device: int) -> int | None:
    """How many plans this process keeps for `device`. None if torch cannot say."""
    if not torch.cuda.is_initialized():
        return 0
    try:
        # It is an operator, which the program's own modes must not see.
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return torch._cufft_get_plan_cache_size(device)
    except (AttributeError, RuntimeError):  # a card that only a child can see
        return None
