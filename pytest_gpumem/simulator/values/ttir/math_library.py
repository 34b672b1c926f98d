"""TTIR's `math` operations, and the functions of CUDA's math library, libdevice."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch
from torch import Tensor

from .errors import NotComputable

_SAME_IN_TORCH = (
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "copysign",
    "cos", "cosh", "div", "erf", "erfc", "erfinv", "exp", "exp2", "expm1", "floor", "fmax", "fmin",
    "fmod", "hypot", "isinf", "isnan", "lgamma", "log", "log10", "log1p", "log2", "mul",
    "nextafter", "pow", "rsqrt", "signbit", "sin", "sinh", "sqrt", "sub", "tan", "tanh", "trunc",
)  # fmt: skip


def _exponent(x: Tensor) -> Tensor:
    limits = torch.iinfo(torch.int32)
    exponent = torch.frexp(x).exponent - 1
    return exponent.masked_fill(x.isinf(), limits.max).masked_fill((x == 0) | x.isnan(), limits.min)


def _round_half_away(x: Tensor) -> Tensor:
    return torch.where((x - x.trunc()).abs() == 0.5, x + x.sign() / 2, x.round())


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH},
    **dict.fromkeys(("llrint", "nearbyint", "rint"), torch.round),
    **dict.fromkeys(("llround", "round"), _round_half_away),
    **dict.fromkeys(("finite", "isfinite"), torch.isfinite),
    **dict.fromkeys(("ldexp", "scalbn"), lambda x, n: x.double() * n.double().exp2()),
    **dict.fromkeys(("divide", "fdivide"), torch.div),
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "erfcx": torch.special.erfcx,
    "exp10": lambda x: 10**x,
    "fabs": torch.abs,
    "fma": lambda a, b, c: a.double() * b.double() + c.double(),
    "ilogb": _exponent,
    "j0": torch.special.bessel_j0,
    "j1": torch.special.bessel_j1,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "powi": torch.pow,
    "rcp": torch.reciprocal,
    "y0": torch.special.bessel_y0,
    "y1": torch.special.bessel_y1,
}


def find(symbol: str, result: torch.dtype) -> Callable[..., Tensor]:
    """libdevice gives a function's precision by a letter, as in `__nv_expf` and `__nv_dadd_rn`."""
    name = re.sub("^__nv_(fast_)?", "", symbol)
    spellings = [name, re.sub("[fd]$", "", name), re.sub("^[fd]?(.*?)f?_rn$", r"\1", name)]
    if name in ("fma_rn", "fmaf_rn"):
        spellings = ["fma"]
    function = next((_FUNCTIONS[each] for each in spellings if each in _FUNCTIONS), None)
    if function is None:
        raise NotComputable(symbol)
    return lambda *operands: function(*operands).to(result)
