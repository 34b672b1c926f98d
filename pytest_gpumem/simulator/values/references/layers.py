"""Dropout, softmax, normalization and matrix products."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from .registry import Context, call, deliver, reference

_PIECE = 1 << 18
_MAX = 2  # embedding_bag's mode


@reference("native_dropout")
def dropout(context: Context, input: Tensor, p: float, train: bool | None) -> list[Tensor]:
    return fused_dropout(context, input, 1.0 if train is False else 1 - p)


@reference("_fused_dropout")
def fused_dropout(context: Context, self: Tensor, p: float, **_: Any) -> list[Tensor]:
    kept = torch.rand(self.shape, generator=context.generator()) < p
    return [self * kept * (1 / p if p else 0), kept]


@reference("_masked_scale")
def masked_scale(_: Context, self: Tensor, mask: Tensor, scale: float) -> Tensor:
    return self * mask * scale


@reference("_softmax", "_log_softmax")
def softmax(context: Context, **arguments: Any) -> Any:
    return call(context.overload, {**arguments, "half_to_float": False})


@reference("_fused_rms_norm")
def rms_norm(
    _: Context, input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | None
) -> list[Tensor]:
    dims = list(range(-len(normalized_shape), 0))
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    rstd = (input.square().mean(dims, keepdim=True) + eps).rsqrt()
    return [input * rstd if weight is None else input * rstd * weight, rstd]


@reference("_fused_rms_norm_backward")
def rms_norm_backward(
    _: Context,
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: list[bool],
) -> list[Tensor]:
    dims = list(range(-len(normalized_shape), 0))
    normalized = input * rstd
    grad = grad_out if weight is None else grad_out * weight
    d_input = (grad - normalized * (grad * normalized).mean(dims, keepdim=True)) * rstd
    return [d_input, (grad_out * normalized).reshape(-1, *normalized_shape).sum(0)]


@reference(
    *(f"{op}.dtype{out}" for op in ("mm", "bmm", "addmm", "baddbmm") for out in ("", "_out"))
)
def product_with_dtype(
    context: Context, out_dtype: torch.dtype, out: Tensor | None = None, **arguments: Any
) -> Tensor:
    return deliver(call(context.overload.overloadpacket.default, arguments), out)


@reference("mm.default", "addmm.default")
def linear(context: Context, mat2: Tensor, **arguments: Any) -> Any:
    """Half-precision weights are widened a piece at a time, each within the processor's cache."""
    if mat2.dtype not in (torch.float16, torch.bfloat16):
        return call(context.overload, {**arguments, "mat2": mat2})
    left = arguments.get("mat1", arguments["self"]).float()
    step = max(len(left), _PIECE // max(1, *mat2.stride()), 1)
    if mat2.is_contiguous():
        product = left.new_zeros(len(left), mat2.size(1))
        for columns, rows in zip(left.split(step, 1), mat2.split(step), strict=True):
            product.addmm_(columns, rows.float())
    else:
        product = torch.cat([left @ columns.float() for columns in mat2.split(step, 1)], 1)
    if "mat1" not in arguments:
        return product
    product *= arguments["alpha"]
    return (
        product.add_(arguments["self"], alpha=arguments["beta"]) if arguments["beta"] else product
    )


@reference("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm")
def batch_norm(_: Context, input: Tensor, training: bool, **rest: Any) -> list[Tensor]:
    """Outside training, CUDA still returns the statistics that it used."""
    mean, variance = rest.get("running_mean"), rest.get("running_var")
    momentum, eps = (value for value in rest.values() if isinstance(value, float))
    results = torch.native_batch_norm(
        input, rest["weight"], rest["bias"], mean, variance, training, momentum, eps
    )
    if not training and mean is not None and variance is not None:
        results = (results[0], mean, (variance + eps).rsqrt())
    outs = [rest[name] for name in rest if name.startswith(("out", "save_"))] or [None] * 3
    return [
        deliver(result, out)
        for result, out in zip(results, outs, strict=False)
        if out is None or out.numel()
    ]


@reference("log_sigmoid_forward")
def log_sigmoid(_: Context, self: Tensor, output: Tensor | None = None, **buffer: Any) -> Tensor:
    return deliver(torch.nn.functional.logsigmoid(self), output)


@reference("log_sigmoid_backward")
def log_sigmoid_backward(
    _: Context, grad_output: Tensor, self: Tensor, buffer: Tensor, grad_input: Tensor | None = None
) -> Tensor:
    return deliver(grad_output * (-self).sigmoid(), grad_input)


@reference("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(context: Context, **arguments: Any) -> list[Tensor | None]:
    """The CPU leaves out whichever index tables its own backward pass can do without."""
    output, _, _, max_indices = call(context.overload, arguments)
    indices, offsets = arguments["indices"], arguments["offsets"]
    positions = torch.arange(len(indices))
    bags = torch.searchsorted(offsets[: len(output)].contiguous(), positions, right=True) - 1
    sizes = torch.bincount(bags[indices != arguments["padding_idx"]], minlength=len(offsets))
    return [output, bags, sizes, max_indices if arguments["mode"] == _MAX else None]


@reference("_grouped_mm")
def grouped_product(
    _: Context, self: Tensor, mat2: Tensor, offs: Tensor | None, **unused: Any
) -> Tensor:
    """A 2-D operand is cut into groups at `offs`; a 3-D one is a stack of them."""
    if offs is None:
        return self @ mat2
    groups = [slice(*pair) for pair in itertools.pairwise([0, *offs.tolist()])]
    if self.dim() == mat2.dim():
        return torch.stack([self[:, group] @ mat2[group] for group in groups])
    output = self.new_zeros(self.size(-2), mat2.size(-1))
    for index, group in enumerate(groups):
        if self.dim() == 2:
            output[group] = self[group] @ mat2[index]
        else:
            output[:, group] = self[index] @ mat2[:, group]
    return output


@reference("histc")
def histc(
    _: Context, self: Tensor, bins: int, min: float, max: float, out: Tensor | None = None
) -> Tensor:
    """CUDA also counts integers, as a mixture of experts does with its experts' numbers."""
    counted = self if self.dtype == torch.float32 else self.double()
    return deliver(torch.histc(counted, bins, min, max), out)
