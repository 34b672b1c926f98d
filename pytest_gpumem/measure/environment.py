"""What can move a figure from outside the test: library versions and allocator settings."""

from __future__ import annotations

import functools
import os
import sys
from importlib import metadata

_LIBRARIES = ("accelerate", "bitsandbytes", "transformers")
_SETTINGS = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
)


@functools.cache
def describe() -> dict[str, str]:
    """Installed rather than imported versions, so that the order of tests does not show."""
    found = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
    if torch := sys.modules.get("torch"):
        toolkit = "hip" if getattr(torch.version, "hip", None) else "cuda"
        found |= {"torch": str(torch.__version__), toolkit: str(getattr(torch.version, toolkit))}
    for name in _LIBRARIES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return dict(sorted(found.items()))


def own_version() -> str:
    try:
        return metadata.version("pytest-gpumem")
    except metadata.PackageNotFoundError:
        return "not installed"
