"""Lets the CuTe DSL's own executor run. `build.cute_runtime` sees to the code that it compiles."""

from __future__ import annotations

import sys
from types import SimpleNamespace

from pytest_gpumem import startup
from pytest_gpumem.startup import patches

_EXECUTOR = "cutlass.cutlass_dsl.cuda_jit_executor"


def watch() -> None:
    startup.when_imported(_EXECUTOR, _adapt)


def _adapt() -> None:
    """It makes two calls through `cuda.bindings.runtime`, which has CUDA's runtime built in."""
    executor = sys.modules[_EXECUTOR]
    if not (runtime := getattr(executor, "cuda_runtime", None)):
        return
    driver, success = sys.modules["cuda.bindings.driver"], runtime.cudaError_t.cudaSuccess
    calls = {
        "cudaGetDeviceCount": lambda: (success, driver.cuDeviceGetCount()[1]),
        "cudaLibraryUnload": lambda library: (success,),
    }
    patches.SIMULATED_CUDA.replace(
        executor, "cuda_runtime", SimpleNamespace(**vars(runtime) | calls)
    )
