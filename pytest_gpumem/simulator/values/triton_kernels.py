"""Catch each launch that Triton or Inductor makes, with its TTIR, grid and arguments.

A launch that this module does not see counts as a stray kernel, and so is still noted.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from pytest_gpumem.startup import patches

from . import aliases, dry_run, events, graphs, launches, machine_code, special
from .launches import Launch
from .ttir.kernel import Kernel, parsed

# What this module's reading of Triton and Inductor raises with a release that has changed.
_OUTGROWN = (AttributeError, LookupError, OSError, StopIteration, TypeError, ValueError)

_source_by_launcher: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def adapt_triton() -> None:
    function_class = getattr(sys.modules["triton.runtime.jit"], "JITFunction", None)
    patches.SIMULATED_CUDA.wrap(function_class, "run", _run_function)
    patches.SIMULATED_CUDA.wrap(function_class, "_do_compile", machine_code.compile_for_launch)


def adapt_tritons_tuner() -> None:
    tuner_class = getattr(sys.modules["triton.runtime.autotuner"], "Autotuner", None)
    patches.SIMULATED_CUDA.wrap(tuner_class, "_bench", _time_without_values)


def adapt_inductor() -> None:
    module = sys.modules["torch._inductor.runtime.triton_heuristics"]
    tuner_class = getattr(module, "CachingAutotuner", None)
    patches.SIMULATED_CUDA.wrap(tuner_class, "run", _run_tuned)
    patches.SIMULATED_CUDA.wrap(tuner_class, "bench", _time_and_restore_without_values)
    for name in ("StaticTritonCompileResult", "TritonCompileResult"):
        patches.SIMULATED_CUDA.wrap(getattr(module, name, None), "make_launcher", _keep_source)
    patches.SIMULATED_CUDA.wrap(torch._C._dynamo.guards, "_empty_strided_cuda", _allocate)


def _keep_source(make_launcher: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inductor leaves a kernel's TTIR on disk, in a folder that may not outlast the compiling."""
    launcher = make_launcher(*args, **kwargs)
    with contextlib.suppress(ImportError, *_OUTGROWN):  # each launch is then noted as not computed
        from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

        folder = Path(triton_cache_dir(torch.cuda.current_device()), launcher.cache_hash)
        _source_by_launcher[launcher] = next(folder.glob("*.ttir")).read_text(encoding="utf-8")
    return launcher


def _allocate(allocate: Callable[..., torch.Tensor], /, *args: Any) -> torch.Tensor:
    """Inductor's buffers do not come through the dispatcher."""
    return special.newly_allocated(allocate(*args))


def _time_without_values(bench: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A tuner launches each candidate a hundred times, and reads none of the results."""
    with dry_run.entered():
        return bench(*args, **kwargs)


def _time_and_restore_without_values(
    bench: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Inductor also saves the kernel's outputs on the host, which is no read by the program."""
    with dry_run.entered():
        dry_run.spare_host()
        return bench(*args, **kwargs)


@aliases.hide_from_dynamo
def _run_function(run: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    grid = kwargs.get("grid")
    if kwargs.get("warmup") or dry_run.is_entered():
        return run(function, *args, **kwargs)
    grids: list[Any] = [grid]
    if callable(grid):

        def grid_and_keep(arguments: Any) -> Any:
            grids.append(grid(arguments))
            return grids[-1]

        kwargs["grid"] = grid_and_keep
    with dry_run.expecting_launches():
        compiled = run(function, *args, **kwargs)

    def describe() -> tuple[Kernel, Sequence[int], list[Any]]:
        known = {name: value for name, value in kwargs.items() if name in function.arg_names}
        bound = function.signature.bind(*args, **known)
        bound.apply_defaults()
        arguments = _not_compiled_in(compiled.src.signature.values(), bound.arguments.values())
        return parsed(compiled.asm["ttir"]), grids[-1], list(arguments)

    if compiled is not None:  # a hook can call the launch off
        _settle(function.__name__, describe, [*args, *kwargs.values()])
    return compiled


@aliases.hide_from_dynamo
def _run_tuned(run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if dry_run.is_entered():
        return run(tuner, *args, **kwargs)
    with dry_run.expecting_launches():
        result = run(tuner, *args, **kwargs)
    given = [*args, *kwargs.values()]
    if kwargs.get("benchmark_run"):  # Inductor is timing a candidate on tensors of its own
        return result
    _settle(tuner.fn.__name__, functools.partial(_describe_tuned, tuner, args, kwargs), given)
    return result


def _describe_tuned(
    tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Kernel, Sequence[int], list[Any]]:
    from torch._inductor.runtime.triton_heuristics import GridExpr

    (launcher,) = tuner.launchers
    given = dict(zip(launcher.__code__.co_varnames, args, strict=False)) | kwargs
    numbers = {name: value for name, value in given.items() if isinstance(value, int)}
    grid = GridExpr.from_meta(tuner.inductor_meta, launcher.config).eval_slow(numbers)
    constants = tuner.triton_meta["constants"] | launcher.config.kwargs
    types = {n: kind for n, kind in tuner.triton_meta["signature"].items() if n not in constants}
    arguments = _not_compiled_in(types.values(), map(given.get, types))
    return parsed(_source_by_launcher[launcher]), grid, list(arguments)


def _not_compiled_in(types: Iterable[Any], arguments: Iterable[Any]) -> Iterator[Any]:
    for kind, argument in zip(types, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _not_compiled_in(kind, argument)
        elif kind.startswith("tensordesc"):
            raise NotImplementedError("a descriptor made on the host")
        elif kind != "constexpr":
            yield _unwrapped(argument)


def _unwrapped(argument: Any) -> Any:
    """Triton's descriptors and reinterpreted tensors keep their tensor in `base`."""
    base = None if isinstance(argument, torch.Tensor) else getattr(argument, "base", None)
    return base if isinstance(base, torch.Tensor) else argument


def _settle(
    name: str, describe: Callable[[], tuple[Kernel, Sequence[int], list[Any]]], given: list[Any]
) -> None:
    with aliases.plain_torch():
        try:
            kernel, grid, arguments = describe()
            _check(kernel, arguments)
            x, y, z = (*map(int, grid), 1, 1)[:3]
        except NotImplementedError as error:
            cause = str(error)
        except _OUTGROWN:
            cause = "an unknown form"
        else:
            Launch(name, kernel, (x, y, z), arguments).settle()
            return
        events.record(events.VALUES_SKIPPED)
        launches.record_not_computed(name, cause)
        for tensor in aliases.tensors_in(aliases.map_leaves(_unwrapped, given)):
            graphs.written_by_stray_kernel(tensor)


def _check(kernel: Kernel, arguments: list[Any]) -> None:
    for kind, argument in zip(kernel.main.types, arguments, strict=True):
        if kind.is_pointer and not isinstance(argument, torch.Tensor):
            raise NotImplementedError("a pointer that is not a tensor")
