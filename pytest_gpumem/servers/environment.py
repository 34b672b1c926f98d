"""What every engine needs of its process."""

from __future__ import annotations

import os
from collections.abc import Mapping

from pytest_gpumem import simulator

OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def variables(always: Mapping[str, str], if_simulated: Mapping[str, str]) -> dict[str, str]:
    """Those to set for an engine. Of `if_simulated`, any that the user has set is left alone."""
    defaults = {**if_simulated, simulator.NO_MACHINE_CODE: "1"} if simulator.active() else {}
    return {**OFFLINE, **always} | {n: v for n, v in defaults.items() if n not in os.environ}


def withholds_compilers() -> bool:
    """Some libraries compile each kernel as it is first used, for minutes, and a simulated card
    runs none of that code. An engine then falls back, as on a machine that lacks them."""
    return bool(simulator.active()) and os.environ.get("PYTEST_GPUMEM_BUILD_KERNELS") != "1"


def require_gpu(engine: str) -> None:
    """An engine would say only that it cannot infer the type of device."""
    import torch

    if not torch.accelerator.device_count():
        raise RuntimeError(
            f"{engine} needs a GPU, and torch sees none; run pytest with "
            "--gpumem-simulate=a100-40gb"
        )
