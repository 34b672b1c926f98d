"""The facts about its environment that every run records, unasked."""

from __future__ import annotations

from typing import Final

LIBRARIES: Final = ("accelerate", "bitsandbytes", "transformers")
SETTINGS: Final = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
)
STANDARD: Final = frozenset({"torch", "cuda", "hip", *LIBRARIES, *SETTINGS})
