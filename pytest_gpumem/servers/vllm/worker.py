"""What runs in each of vLLM's workers, in whichever process they are."""

from __future__ import annotations

import pkgutil
from typing import Any

from pytest_gpumem.servers.vllm.internals import UnknownLayoutError, find, read
from pytest_gpumem.startup import patches

METHOD = "gpumem_profile"
_WORKER = "vllm.v1.worker.worker_base.WorkerBase"
_THEN = "then:"


class NoExtension:
    pass


def extension_name(users: str | None) -> str:
    """A `worker_extension_cls` that gives workers our method as vLLM looks it up.

    vLLM takes only one extension, so this name resolves to the user's own.
    """
    find(_WORKER)  # here, since vLLM replaces a starting worker's error with one of its own
    return f"{__name__}.{_THEN}{(users or f'{__name__}.NoExtension').replace('.', ':')}"


def __getattr__(name: str) -> Any:
    if not name.startswith(_THEN):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    patches.VLLM_RUNNING.replace(find(_WORKER), METHOD, _profile)
    return pkgutil.resolve_name(name.removeprefix(_THEN).replace(":", "."))


def _profile(worker: object) -> dict[str, Any]:
    """Plain data, since vLLM passes neither objects nor exceptions between its processes."""
    try:
        return {"device": read(worker, "device.index"), "peak": _room_for_requests(worker)}
    except UnknownLayoutError as error:
        return {"error": str(error)}


def _room_for_requests(worker: object) -> int | None:
    """What the worker kept free of KV cache for a request's tensors. None if it took no profile."""
    cache = read(worker, "cache_config")
    if read(cache, "kv_cache_memory_bytes"):
        return None
    # 0.35 sizes its cache after warming up, from the higher of that peak and the profile's.
    if getattr(cache, "enable_extensible_kv_cache", False):
        return int(read(worker, "model_runner.extensible_kv_cache.reserved_headroom_bytes"))
    room = read(worker, "peak_activation_memory")
    if find("vllm.envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"):
        room -= read(worker, "cudagraph_memory_estimate")  # the graphs have taken that since
    return int(room)
