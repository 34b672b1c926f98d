"""Device memory is host memory, so a CPU tensor can alias a CUDA one.

Nothing here calls `untyped_storage()` on a CUDA tensor. The Python object it returns adds a
lasting reference to the storage, and autograd then stops accumulating gradients in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

CPU = torch.device("cpu")

storage_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]

_F = TypeVar("_F", bound=Callable[..., Any])
_Key = torch._C.DispatchKey
_INCLUDED = torch._C.DispatchKeySet(_Key.BackendSelect)
_EXCLUDED = (
    torch._C.DispatchKeySet(_Key.AutogradFunctionality)
    .add(_Key.AutogradOther)
    .add(_Key.AutogradNestedTensor)
    .add(_Key.ADInplaceOrView)
    .add(_Key.AutocastCPU)
    .add(_Key.AutocastCUDA)
)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Hide our own operators from the program's autograd, autocast, modes and subclasses."""
    with torch._C.DisableTorchFunction(), torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED):
        yield


@contextmanager
def with_autograd() -> Iterator[None]:
    """Within `plain_torch`, let a reference differentiate its own CPU code."""
    autocast = torch._C.DispatchKeySet(_Key.AutocastCPU).add(_Key.AutocastCUDA)
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(_INCLUDED.add(_Key.ADInplaceOrView), autocast),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach),
    ):
        yield


def hide_from_dynamo(function: _F) -> _F:
    """Keep torch.compile from tracing `function`, and all it calls, as if it were the program's."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def number_on_host(number: complex) -> torch.Tensor:
    """A Python number as torch wraps it: at its full width, whatever the default dtype."""
    wide = {float: torch.float64, complex: torch.complex128}.get(type(number), torch.int64)
    return torch.tensor(number, dtype=wide, device=CPU)


def extent(tensor: torch.Tensor) -> int:
    """How many bytes from the start of its storage `tensor` reaches."""
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return (int(tensor.storage_offset()) + span) * tensor.element_size()


def starts_storage_densely(tensor: torch.Tensor) -> bool:
    """Whether `tensor` holds every byte from the start of its storage to its extent."""
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and step != expected:
            return False
        expected *= size
    return not tensor.storage_offset()


def storage_reaches(tensor: torch.Tensor, size: int) -> bool:
    """Whether the storage behind `tensor` has at least `size` bytes."""
    try:
        tensor.as_strided((-(-size // tensor.element_size()),), (1,), 0)
    except RuntimeError:
        return False
    return True


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as a CPU tensor."""
    return borrow(tensor, CPU, extent(tensor)) if tensor.is_cuda else tensor


def memory_at(addresses: range, dtype: torch.dtype) -> torch.Tensor:
    """A flat CPU tensor over memory that someone else owns."""
    storage = torch._C._construct_storage_from_data_pointer(addresses.start, CPU, len(addresses))
    return torch.empty(0, dtype=dtype, device=CPU).set_(storage)


def borrow(tensor: torch.Tensor, device: torch.device, storage_size: int) -> torch.Tensor:
    """A view of the memory of `tensor` that does not keep it alive."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    storage = torch._C._construct_storage_from_data_pointer(
        storage_address(tensor), device, storage_size
    )
    alias = torch.empty(0, dtype=tensor.dtype, device=device)
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        torch._C._set_conj(alias, True)
    if tensor.is_neg():
        torch._C._set_neg(alias, True)
    return alias
