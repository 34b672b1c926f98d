"""Wrap CUDA kernels: torch's own code allocates, and then the CPU computes the values.

Replacing a kernel in the dispatcher covers every thread, autograd's included.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from . import aliases, dry_run, events, graphs, hosted, seeds, shapes, unknowns
from .aliases import plain_torch, storage_address
from .evaluate import Call
from .operators import Arguments, Operator

Kernel = Callable[..., Any]
"""Takes the dispatch keys, then the operator's arguments."""

_NUMBERS = {bool, int, float, complex}
_ASSERTION_IN_BINDINGS = re.compile(r"INTERNAL ASSERT FAILED at \S*pybind_utils")
_FAILED = object()
_libraries: list[torch.library.Library] = []  # a kernel lasts as long as its library


def registered(prefix: str, key: str = "CUDA") -> list[str]:
    """The operators with a kernel of their own for `key`, as "namespace::name.overload"."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [name for name in names if name.startswith(prefix)]


def replace(names: Iterable[str], wrap: Callable[[str, Kernel], Kernel], key: str = "CUDA") -> None:
    """Put `wrap(name, native kernel)` in place of each named operator's kernel."""
    dispatch_key = getattr(torch._C.DispatchKey, key)
    libraries: dict[str, torch.library.Library] = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name in names:
            namespace = name.partition("::")[0]
            if namespace not in libraries:
                libraries[namespace] = torch.library.Library(namespace, "IMPL")
            native = torch._C._dispatch_get_computed_kernel_for_dispatch_key(name, dispatch_key)
            kernel = aliases.hide_from_dynamo(wrap(name, native.call_boxed))
            # Library.impl does the same, at several times the cost for 1,200 operators.
            libraries[namespace].m.impl(name, key, kernel, True)  # type: ignore[union-attr]
    _libraries.extend(libraries.values())


def with_values(name: str, native: Kernel) -> Kernel:
    """The usual wrapper. A large model's speed depends on how little it does before skipping."""
    op: Operator | None = None

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal op
        if op is None:
            op = Operator(name)
        native_args: Sequence[Any] = args
        for position in op.tensor_positions:
            if type(args[position]) in _NUMBERS:
                native_args = _numbers_as_tensors(op, args)

        nested = dry_run.enter()
        try:
            if op.size_read_back:
                _answer_size(op, args, kwargs)
            elif op.name == "copy_" and not nested:
                dry_run.spare_host()
            seed = _next_seed(op, args, kwargs) if op.is_random and not nested else None
            result = native(keys, *native_args, **kwargs)
        except BaseException as error:
            if nested or not (cause := _our_fault(error, dry_run.leave())):
                # A traceback would keep temporaries alive that a GPU frees as the error unwinds.
                del args, kwargs, native_args
                raise
            result = _FAILED
        if nested:
            return result
        if result is _FAILED:
            return hosted.run(op, args, kwargs, cause)
        if happened := dry_run.leave():
            _note_what_happened(op, happened)

        if not _skipped_at_once(op, native_args, result):
            with plain_torch():
                arguments = op.bind(args if op.takes_numbers else native_args, kwargs)
                graphs.settle(Call(op, arguments, result, seed))
        return result

    return kernel


def _skipped_at_once(op: Operator, args: Sequence[Any], result: object) -> bool:
    """A short cut through `Call.settle`, for one float result that follows from junk."""
    if type(result) is not torch.Tensor or not op.writes_only_result or graphs.captures:
        return False
    for position in op.read_positions:
        arg = args[position]
        if type(arg) is list:
            if any(map(unknowns.is_junk, arg)):
                break
        elif arg is not None and unknowns.is_junk(arg):
            break
    else:
        return False
    if not (result.is_floating_point() and result.is_cuda):
        return False
    if op.written:
        unknowns.set_unknown(result, fresh=False)
    elif size := result.nbytes:
        unknowns.entries[storage_address(result)] = unknowns.Unknown(size)
    events.record(events.VALUES_SKIPPED)
    return True


def _our_fault(error: BaseException, happened: int) -> str:
    """Why native code failed where it would not on a GPU, or "" if the error is its own."""
    if type(error) not in (RuntimeError, IndexError):
        return ""
    if happened & dry_run.READ_DEVICE:  # it checked a result that no kernel had computed
        return shapes.DEPENDS_ON_DATA
    # Torch asserts that a Python number which it has put on the GPU never reaches a Python kernel.
    return "a Python number" if _ASSERTION_IN_BINDINGS.search(str(error)) else ""


def _numbers_as_tensors(op: Operator, args: Sequence[Any]) -> list[Any]:
    """The 2 in `x * 2` reaches Python as a number, but the native kernel wants a tensor."""
    with torch._C.DisableTorchFunction():
        partner = next(arg for arg in args if isinstance(arg, torch.Tensor))
        return [
            _scalar_tensor(arg, torch.result_type(partner, arg), repr(arg))
            if position in op.tensor_positions and type(arg) in _NUMBERS
            else arg
            for position, arg in enumerate(args)
        ]


@functools.lru_cache(maxsize=256)
def _scalar_tensor(number: complex, dtype: torch.dtype, _spelling: str) -> torch.Tensor:
    """The spelling keeps apart, in the cache, numbers that are equal, such as 0.0 and -0.0."""
    with plain_torch():
        return aliases.number_on_host(number).to(dtype)


def _answer_size(op: Operator, args: Sequence[Any], kwargs: Arguments) -> None:
    assert op.size_read_back
    with plain_torch():
        arguments = op.bind(args, kwargs)
        source = arguments[op.read[0]]
        arguments[op.read[0]] = unknowns.readable_values(source)
        try:
            size = op.size_read_back(**arguments)
        except (RuntimeError, IndexError):  # bad arguments: the native code will say so
            return
        if size is not None:
            dry_run.answer(size, op.name in shapes.ALSO_READS_A_CHECK)
            events.record_read(unknown=unknowns.is_unknown(source))


def _next_seed(op: Operator, args: Sequence[Any], kwargs: Arguments) -> int | None:
    if graphs.capturing():
        return None
    with plain_torch():
        return seeds.of_next_draw(op.bind(args, kwargs))


def _note_what_happened(op: Operator, happened: int) -> None:
    if happened & dry_run.USED_MODELLED_WORKSPACE:
        events.record(events.CONVOLUTION_MODELLED)
    used_cudnn = happened & (dry_run.USED_MODELLED_WORKSPACE | dry_run.USED_CUDNN)
    if used_cudnn and "convolution" in op.name and torch.backends.cudnn.benchmark:
        events.record_unmodelled(op.name, "cudnn.benchmark tries engines with larger workspaces")
    libraries = [name for bit, name in dry_run.CLOSED_LIBRARIES.items() if happened & bit]
    for library in libraries:
        events.record_unmodelled(op.name, library)
    read_device = happened & dry_run.READ_DEVICE
    if read_device and not libraries and op.name not in shapes.READS_ONLY_TO_CHECK:
        events.record_unmodelled(op.name, shapes.DEPENDS_ON_DATA)
