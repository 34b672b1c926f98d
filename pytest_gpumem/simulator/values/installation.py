"""Decide which wrapper each CUDA operator gets."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

import torch

from pytest_gpumem.simulator import native
from pytest_gpumem.startup import patches

from . import collectives, dry_run, events, exports, graphs, kernels, raw_copies, shapes, special
from .budget import DEFAULT_LIMIT, SMALL, budget
from .kernels import Kernel

Wrapper = Callable[[str, Kernel], Kernel]


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\w+::({'|'.join(patterns)})(\.\w+)?$")


_TOUCH_NO_DATA = _any_of(
    "_efficientzerotensor|_fused_sdp_choice|is_set_to|record_stream|set_",
    "_reshape_alias|as_strided|unfold|view|view_as_complex|view_as_real",
)
# These do their work through other operators, and need those to give true results.
_BUILT_FROM_OTHERS = _any_of(
    r"_ctc_loss(_backward)?\.Tensor|_cudnn_rnn_flatten_weight|_use_\w+_ctc_loss",
    r"_nested_(compute|tensor|view)\w+|_to_sparse",
)
# These launch kernels although they are registered for every device at once.
_SHARED_WITH_KERNELS = _any_of(r"_lazy_clone|copy_|ldexp_?|mode\.values")
_SPECIAL: list[tuple[re.Pattern[str], Wrapper]] = [
    (_any_of("empty|empty_strided"), special.allocation),
    (_any_of("resize_"), special.resize),
    (_any_of("_local_scalar_dense|equal"), special.returns_number),
    (_any_of(r"pow\.Scalar|pow\.Scalar_out"), special.power_of_number),
    (_any_of("_to_sparse_(bsc|bsr|csc|csr)"), special.on_host("sparse")),
    (_any_of("_nested_from_padded"), special.on_host("nested")),
    (_any_of("_lazy_clone"), special.on_host("copy on write")),
    (_any_of("nms"), special.on_host(shapes.DEPENDS_ON_DATA)),
]
# The sparse operators that only build, describe or copy a tensor, or act on its values alone.
_SPARSE_STRUCTURE = _any_of(
    r"(_|c?row_|c?col_)?indices|_?values|_nnz|_dim[IV]|(sparse|dense)_dim|_coalesced_|is_coalesced",
    r"_sparse_coo_tensor\w+|empty\w*|zeros|\w*resize\w*|copy_\w*|clone|zero_|fill_|normal_",
    r"_sparse_broadcast_to|permute|select|unsqueeze|view_as_\w+",
)
# What nn.TransformerEncoder runs, in inference, on the nested tensors it makes from a padded batch.
_NESTED_KERNELS = _any_of(
    "_native_multi_head_attention|_transformer_encoder_layer_fwd|to_padded_tensor"
)


def install(value_limit: int | None) -> None:
    budget.limit = DEFAULT_LIMIT if value_limit is None else value_limit
    native.library().gpumem_set_copy_limit(max(budget.limit, SMALL))

    shared = kernels.registered("aten::", "CompositeExplicitAutograd")
    _wrap_dense({*kernels.registered("aten::"), *filter(_SHARED_WITH_KERNELS.match, shared)})
    kernels.replace(kernels.registered("_native::bmm_triton"), special.outer_product)
    for key in ("SparseCUDA", "SparseCsrCUDA"):
        names = [n for n in kernels.registered("aten::", key) if not _SPARSE_STRUCTURE.match(n)]
        kernels.replace(names, special.on_host("sparse"), key)
    nested = filter(_NESTED_KERNELS.match, kernels.registered("aten::", "NestedTensorCUDA"))
    kernels.replace(nested, special.on_host("nested"), "NestedTensorCUDA")
    graphs.install()
    exports.install()
    raw_copies.install()
    collectives.install()
    sleep = dry_run.entered()(torch._C._cuda_sleep)  # a kernel that writes nothing
    patches.SIMULATED_CUDA.replace(torch._C, "_cuda_sleep", sleep)
    events.watch_stray_kernels(dry_run.strays)


def adapt_torchvision() -> None:
    _wrap_dense(kernels.registered("torchvision::"))


def restart() -> None:
    dry_run.leave()  # a timeout's exception can strike just after a dry run begins
    budget.restart()


def _wrap_dense(names: Iterable[str]) -> None:
    def wrap(name: str, kernel: Kernel) -> Kernel:
        wrapper = next((w for pattern, w in _SPECIAL if pattern.match(name)), kernels.with_values)
        return wrapper(name, kernel)

    wanted = [n for n in names if not (_TOUCH_NO_DATA.match(n) or _BUILT_FROM_OTHERS.match(n))]
    kernels.replace(wanted, wrap)
