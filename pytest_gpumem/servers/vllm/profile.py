"""vLLM's start-up profile, as an estimate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.servers import ranks
from pytest_gpumem.servers.vllm import engine, worker
from pytest_gpumem.servers.vllm.server import REPORT, VllmServer

if TYPE_CHECKING:
    from vllm import LLM


def estimate(llm: LLM | VllmServer) -> Estimate:
    """The memory that vLLM left free for requests as it started, on each rank's card."""
    if isinstance(llm, VllmServer) and llm.is_open:
        reports = llm.get(REPORT)["ranks"]
    elif llm in engine.running:
        reports = llm.collective_rpc(worker.METHOD)  # type: ignore[union-attr]
    else:
        raise ValueError(
            "estimate needs the value of pytest_gpumem.servers.vllm.start or serve, inside its "
            "with block"
        )
    if any(rank["room"] is None for rank in reports):
        raise ValueError(
            "vLLM takes no memory profile when kv_cache_memory_bytes is set; "
            "size its cache with gpu_memory_utilization"
        )
    return ranks.estimate(reports)
