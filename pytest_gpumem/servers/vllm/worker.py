"""The extension that vLLM adds to each of its workers, in whichever process they run."""

from __future__ import annotations

import pkgutil
from typing import Any

from pytest_gpumem.servers.vllm.internals import UnknownLayoutError, read

_BESIDE = "ProfileBeside:"


class Profile:
    def gpumem_profile(self) -> dict[str, Any]:
        """Plain data, since vLLM passes neither objects nor exceptions between its processes."""
        try:
            return {"device": read(self, "device.index"), "peak": _room_for_requests(self)}
        except UnknownLayoutError as error:
            return {"error": str(error)}


def extension_name(users: str | None) -> str:
    """vLLM takes one extension, by name. If the user has one, the name stands for both."""
    return f"{__name__}.{_BESIDE}{users.replace('.', ':')}" if users else f"{__name__}.Profile"


def __getattr__(name: str) -> type:
    if not name.startswith(_BESIDE):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    users = pkgutil.resolve_name(name.removeprefix(_BESIDE).replace(":", "."))
    # Kept, since a second engine in this process must find the class that the first one added.
    both = globals()[name] = type(users.__name__, (users, Profile), {})
    return both


def _room_for_requests(worker: object) -> int:
    room = read(worker, "peak_activation_memory") - read(worker, "cudagraph_memory_estimate")
    if getattr(read(worker, "cache_config"), "enable_extensible_kv_cache", False):
        room = read(worker, "model_runner.extensible_kv_cache.reserved_headroom_bytes")
    return int(room)
