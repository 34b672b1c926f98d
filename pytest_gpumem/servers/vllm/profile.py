"""vLLM's start-up profile, as an estimate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_gpumem.data.estimate import Estimate
from pytest_gpumem.servers.vllm import worker
from pytest_gpumem.servers.vllm.internals import UnknownLayoutError, read

if TYPE_CHECKING:
    from vllm import LLM


def estimate(llm: LLM) -> Estimate:
    """The memory that vLLM left free for requests as it started, on each rank's card."""
    peaks = {}
    for rank in llm.collective_rpc("gpumem_profile"):
        if "error" in rank:
            raise UnknownLayoutError(rank["error"])
        peaks[rank["device"]] = rank["peak"]
    devices = {device: Estimate(peak) for device, peak in peaks.items()}
    return Estimate(max(peaks.values()), devices=devices)
