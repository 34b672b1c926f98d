"""Spare Triton the making of machine code, which the simulator never runs.

The simulator interprets a kernel's TTIR, and Triton spends nine tenths of its time on the stages
after that. They also work out a kernel's shared memory, which a program may read, so they are left
out only where `NO_MACHINE_CODE` asks for it, as the helpers for inference servers do.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from pytest_gpumem.startup import patches

NO_MACHINE_CODE = "PYTEST_GPUMEM_NO_MACHINE_CODE"

# Only these can need scratch memory from torch, or more shared memory than a card has.
_NEEDS_LAYOUT = re.compile(r"\btt\.(dot|tensordesc)|tensormap_create|global_scratch_alloc")
_WITHOUT_LAYOUT = {
    "shared": 0,
    "tmem_size": None,
    "global_scratch_size": 0,
    "global_scratch_align": 1,
    "profile_scratch_size": 0,
    "profile_scratch_align": 1,
}

_is_sparing: ContextVar[bool] = ContextVar("sparing machine code", default=False)


def adapt_tritons_compiler() -> None:
    backend = getattr(sys.modules["triton.backends.nvidia.compiler"], "CUDABackend", None)
    patches.SIMULATED_CUDA.wrap(backend, "add_stages", _add_fewer_stages)
    patches.SIMULATED_CUDA.wrap(backend, "hash", _cache_apart)


def compile_for_launch(compile_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Around `JITFunction`'s own compiling. Inductor's launcher does read the machine code."""
    token = _is_sparing.set(os.environ.get(NO_MACHINE_CODE) == "1")
    try:
        return compile_(*args, **kwargs)
    finally:
        _is_sparing.reset(token)


def _cache_apart(hash_of: Callable[[Any], str], backend: Any) -> str:
    return hash_of(backend) + "-no-machine-code" * _is_sparing.get()


def _add_fewer_stages(add: Callable[..., None], backend: Any, stages: Any, *args: Any) -> None:
    add(backend, stages, *args)
    if not (_is_sparing.get() and list(stages) == ["ttir", "ttgir", "llir", "ptx", "cubin"]):
        return
    make_ttgir, make_llir = stages["ttgir"], stages["llir"]

    def ttgir(module: Any, metadata: dict[str, Any]) -> Any:
        metadata["name"] = module.get_entry_func_name()
        if _NEEDS_LAYOUT.search(str(module)) or metadata["num_ctas"] > 1:
            return make_ttgir(module, metadata)
        metadata.update(_WITHOUT_LAYOUT)
        return ""

    stages["ttgir"] = ttgir
    stages["llir"] = lambda module, metadata: "" if module == "" else make_llir(module, metadata)
    stages["ptx"] = lambda *_: ""
    stages["cubin"] = lambda *_: b"\0"
