"""What runs in each of vLLM's workers, in whichever process they are."""

from __future__ import annotations

import contextlib
import gc
import pkgutil
from typing import Any

from pytest_gpumem.servers import ranks
from pytest_gpumem.servers.internals import VLLM
from pytest_gpumem.servers.vllm import kernels, speed
from pytest_gpumem.startup import patches

METHOD = "gpumem_report"
_WORKER = "vllm.v1.worker.worker_base.WorkerBase"
_THEN = "then:"

read = VLLM.read


class NoExtension:
    pass


def extension_name(users: str | None) -> str:
    """A `worker_extension_cls` that gives workers our method as vLLM looks it up.

    vLLM takes only one extension, so this name resolves to the user's own.
    """
    return f"{__name__}.{_THEN}{(users or f'{__name__}.NoExtension').replace('.', ':')}"


def check_layout() -> None:
    """Before a worker starts, since vLLM replaces a starting worker's error with one of its own."""
    VLLM.find(_WORKER)


@patches.VLLM_RUNNING.once
def prepare_process() -> None:
    kernels.withhold()
    speed.take_shortcuts()


def __getattr__(name: str) -> Any:
    if not name.startswith(_THEN):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    prepare_process()  # a spawned worker has inherited nothing
    speed.freeze_workers_imports()
    patches.VLLM_RUNNING.replace(VLLM.find(_WORKER), METHOD, _report)
    return pkgutil.resolve_name(name.removeprefix(_THEN).replace(":", "."))


def kv_cache_tokens(engine: object) -> int:
    """In the process that takes requests. vLLM's log calls it the GPU KV cache size."""
    return int(read(engine, "vllm_config.cache_config.kv_cache_size_tokens") or 0)


def shut_down_all() -> None:
    """The workers of a start that failed in this process, to which no engine leads."""
    gc.unfreeze()
    base = VLLM.find(_WORKER)
    for worker in [each for each in gc.get_objects() if issubclass(type(each), base)]:
        with contextlib.suppress(Exception):  # it may be half built
            worker.shutdown()


def _report(worker: object) -> dict[str, Any]:
    return ranks.report(
        device=lambda: read(worker, "device.index"),
        room=lambda: _room_for_requests(worker),
        costs=lambda: _costs(worker),
        kernels=lambda: kernels.chosen(worker),
        is_quantized=lambda: ranks.is_quantized(read(worker, "get_model")()),
    )


def _room_for_requests(worker: object) -> int | None:
    """What the worker kept free of KV cache for a request's tensors. None if it took no profile."""
    if read(worker, "cache_config.kv_cache_memory_bytes"):
        return None
    # 0.35 sizes its cache after warming up, from the higher of that peak and the profile's.
    if cache := _extensible_cache(worker):
        return int(read(cache, "reserved_headroom_bytes"))
    room = read(worker, "peak_activation_memory")
    if VLLM.find("vllm.envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"):
        room -= read(worker, "cudagraph_memory_estimate")  # the graphs have taken that since
    return int(room)


def _costs(worker: object) -> dict[str, int]:
    profile = _room_for_requests(worker)
    if extensible := _extensible_cache(worker):
        cache = read(extensible, "physical_bytes")
        profile = max(profile or 0, read(extensible, "torch_reserve_growth_bytes"))
    else:
        storages = (each.untyped_storage() for each in read(worker, "model_runner.kv_caches"))
        cache = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
    # With no share of the card given, an extensible cache takes what happened to be free.
    takes_what_is_free = extensible and profile is not None
    share = getattr(read(worker, "cache_config"), "resolved_gpu_memory_utilization", 0)
    asked = share * read(worker, "init_snapshot.total_memory") if takes_what_is_free else 0
    return {"profile": profile or 0} | ranks.costs(
        read(worker, "device.index"),
        weights=read(worker, "model_runner.model_memory_usage"),
        cache=cache,
        graphs=_in_graphs(),
        others=max(asked - read(worker, "init_snapshot.free_memory"), 0),
        cache_is_in_torch=not extensible,
    )


def _in_graphs() -> int:
    import torch

    pool = tuple(VLLM.find("vllm.platforms.current_platform").get_global_graph_pool())
    segments = torch.cuda.memory_snapshot(include_traces=False)
    return sum(each["total_size"] for each in segments if each["segment_pool_id"] == pool)


def _extensible_cache(worker: object) -> Any:
    is_on = getattr(read(worker, "cache_config"), "enable_extensible_kv_cache", False)
    return read(worker, "model_runner.extensible_kv_cache") if is_on else None
