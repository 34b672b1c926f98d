"""Values for bitsandbytes' CUDA operators."""

from __future__ import annotations

import sys
from typing import Any

from . import dry_run, graphs, kernels
from .aliases import plain_torch
from .evaluate import Call
from .operators import Operator

_QUANTIZE_ROWS = "bitsandbytes::int8_vectorwise_quant"
_BUILT_FROM_OTHERS = {"bitsandbytes::int8_double_quant", _QUANTIZE_ROWS}


def install() -> None:
    names = set(kernels.registered("bitsandbytes::"))
    kernels.replace(names - _BUILT_FROM_OTHERS, kernels.with_values)
    if _QUANTIZE_ROWS in names:
        kernels.replace([_QUANTIZE_ROWS], _quantize_rows)
        # If this function is renamed, its launch is noted as a stray kernel.
        library: Any = getattr(sys.modules.get("bitsandbytes.cextension"), "lib", None)
        if launch := getattr(library, "cint8_vector_quant", None):
            library.cint8_vector_quant = dry_run.entered()(launch)


def _quantize_rows(name: str, native: kernels.Kernel) -> kernels.Kernel:
    """What this allocates depends on the outliers it finds, so its own operators get values."""
    op = Operator(name)

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = native(keys, *args, **kwargs)
        with plain_torch():
            graphs.settle(Call(op, op.bind(args, kwargs), result[:2], seed=None))
        return result

    return kernel
