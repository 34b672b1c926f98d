"""The private parts of torch that the simulator calls, which any release may take away."""

from __future__ import annotations

from operator import attrgetter
from types import ModuleType

NEEDED = (
    "Tensor._indices",
    "Tensor._values",
    "UntypedStorage._new_shared_cuda",
    "UntypedStorage._share_cuda_",
    "_C.DisableTorchFunction",
    "_C.DispatchKey",
    "_C.DispatchKeySet",
    "_C._DispatchModule.impl",
    "_C._ForceDispatchKeyGuard",
    "_C._SafeKernelFunction.call_boxed",
    "_C._construct_storage_from_data_pointer",
    "_C._cuda_getArchFlags",
    "_C._cuda_hasPrimaryContext",
    "_C._cuda_memoryStats",
    "_C._cuda_sleep",
    "_C._data_address",
    "_C._dispatch_get_computed_kernel_for_dispatch_key",
    "_C._dispatch_get_registrations_for_dispatch_key",
    "_C._dynamo.eval_frame._FrameAction",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.guards._empty_strided_cuda",
    "_C._set_conj",
    "_C._set_neg",
    "_C._should_allow_numbers_as_tensors",
    "_C._to_dlpack",
    "cuda._lazy_call",
    "ops.aten.neg.default._op",
    "ops.aten.neg.default._schema",
)


def require(torch: ModuleType) -> None:
    """Raise now, and by name, what would otherwise be raised from the middle of an operator."""
    if missing := [f"torch.{name}" for name in NEEDED if not _has(torch, name)]:
        raise AttributeError(f"it has no {', '.join(missing)}")


def _has(torch: ModuleType, name: str) -> bool:
    try:
        attrgetter(name)(torch)
    except AttributeError:
        return False
    return True
