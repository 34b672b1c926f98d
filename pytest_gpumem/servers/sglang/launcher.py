"""The first process of a server: SGLang's own, with schedulers that report on their cards."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_gpumem.data.sizes import GiB
from pytest_gpumem.servers import http, ranks
from pytest_gpumem.servers.internals import SGLANG
from pytest_gpumem.startup import patches

_SCHEDULER = "sglang.srt.managers.scheduler"

read = SGLANG.read


def run_scheduler(folder: Path, *args: Any, **kwargs: Any) -> None:
    """In each rank's process. Only the first rank's answers travel back, so each writes a file."""
    scheduler_class = SGLANG.find(f"{_SCHEDULER}.Scheduler")
    read(scheduler_class, "get_internal_state")
    report = functools.partial(_report_and_answer, folder)
    patches.SGLANG_SCHEDULER.wrap(scheduler_class, "get_internal_state", report)
    SGLANG.find(f"{_SCHEDULER}.run_scheduler_process")(*args, **kwargs)


def _report_and_answer(folder: Path, answer: Callable[..., Any], scheduler: Any, *args: Any) -> Any:
    import torch

    device = torch.cuda.current_device()
    report = ranks.report(
        device=lambda: device,
        room=lambda: _room(device),
        costs=lambda: _costs(scheduler, device),
        kernels=lambda: _kernels(read(scheduler, "tp_worker.model_runner")),
        is_quantized=lambda: ranks.is_quantized(read(scheduler, "tp_worker.model_runner.model")),
    )
    (folder / f"rank-{os.getpid()}").write_text(json.dumps(report))
    if (group := read(scheduler, "tp_group")).world_size > 1:
        group.barrier()  # so that every file is there once the first rank has answered
    return answer(scheduler, *args)


def _room(device: int) -> int:
    """What is free, and what torch has cached outside the graphs' pools."""
    import torch

    cached = sum(
        segment["total_size"] - segment["active_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device and not any(segment["segment_pool_id"])
    )
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def _costs(scheduler: Any, device: int) -> dict[str, int]:
    import torch

    runner = read(scheduler, "tp_worker.model_runner")
    cache = read(scheduler, "token_to_kv_pool_allocator.get_kvcache")()
    # The static pool is a fraction of what was free as it started.
    taken_first = torch.cuda.mem_get_info(device)[1] - read(runner, "pre_model_load_memory") * GiB
    return {"room for requests": _room(device)} | ranks.costs(
        device,
        weights=read(runner, "weight_load_mem_usage") * GiB,
        cache=read(cache, "mem_usage") * GiB,
        graphs=sum((read(scheduler, "tp_worker.graph_memory_usage") or {}).values()) * GiB,
        others=taken_first * read(runner, "mem_fraction_static"),
        cache_is_in_torch=True,
    )


def _kernels(runner: Any) -> list[str]:
    return [type(read(runner, "attn_backend")).__name__]


def main() -> None:
    folder, arguments = http.arguments_from_parent()
    SGLANG.find("sglang.srt.plugins.load_plugins")()
    settings = SGLANG.find("sglang.srt.server_args.ServerArgs")(**arguments)
    launch = SGLANG.find("sglang.srt.entrypoints.http_server.launch_server")
    launch(settings, run_scheduler_process_func=functools.partial(run_scheduler, folder))


if __name__ == "__main__":
    main()
