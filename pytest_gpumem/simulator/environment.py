"""Other programs' environment variables that a simulation changes, and how to change them back."""

from __future__ import annotations

import json
import os
from collections.abc import MutableMapping
from pathlib import Path

from pytest_gpumem.startup import patches

_DISPLACED = "PYTEST_GPUMEM_DISPLACED"
_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "VLLM_CACHE_ROOT": "vllm",
}


def set_up_compilers(standin: Path) -> None:
    """Let compilers link to the stand-in, and keep what is tuned here out of real GPUs' caches."""
    _displace("TRITON_LIBCUDA_PATH", str(standin))
    # The linker looks here last, so a toolkit that a build names with -L still comes first.
    _put_on_path("LIBRARY_PATH", standin / "link")
    for name, folder in _CACHES.items():
        if name not in _displaced(os.environ):
            chosen = os.environ.get(name)
            _displace(name, str(Path(chosen, "simulated") if chosen else standin.parent / folder))


def use_cute_runtime(library: Path) -> None:
    _displace("CUTE_DSL_LIBS", str(library))


def put_on_library_path(folder: Path) -> None:
    _put_on_path("LD_LIBRARY_PATH", folder)


def restore(environ: MutableMapping[str, str]) -> None:
    for name, value in _displaced(environ).items():
        if value is None:
            environ.pop(name, None)
        else:
            environ[name] = value
    environ.pop(_DISPLACED, None)


def _put_on_path(name: str, folder: Path) -> None:
    rest = os.environ.get(name, "")
    if str(folder) not in rest.split(":"):
        _displace(name, f"{folder}:{rest}" if rest else str(folder))


def _displace(name: str, value: str) -> None:
    displaced = {name: os.environ.get(name)} | _displaced(os.environ)
    patches.SIMULATED_ENVIRONMENT.set_variable(_DISPLACED, json.dumps(displaced))
    patches.SIMULATED_ENVIRONMENT.set_variable(name, value)


def _displaced(environ: MutableMapping[str, str]) -> dict[str, str | None]:
    return dict(json.loads(environ.get(_DISPLACED, "{}")))
