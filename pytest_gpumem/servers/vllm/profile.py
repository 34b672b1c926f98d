"""vLLM's start-up profile, as an estimate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.servers.vllm import engine, worker
from pytest_gpumem.servers.vllm.internals import UnknownLayoutError

if TYPE_CHECKING:
    from vllm import LLM


def estimate(llm: LLM) -> Estimate:
    """The memory that vLLM left free for requests as it started, on each rank's card."""
    if llm not in engine.running:
        raise ValueError(
            "estimate needs the value of pytest_gpumem.servers.vllm.start, inside its with block"
        )
    devices = {}
    for rank in llm.collective_rpc(worker.METHOD):
        if "error" in rank:
            raise UnknownLayoutError(rank["error"])
        if rank["peak"] is None:
            raise ValueError(
                "vLLM takes no memory profile when kv_cache_memory_bytes is set; "
                "size its cache with gpu_memory_utilization"
            )
        devices[rank["device"]] = Estimate(rank["peak"])
    return Estimate(max(each.peak for each in devices.values()), devices=devices)
