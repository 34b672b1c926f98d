"""Troubles of real machines that a test can ask for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_gpumem.data.sizes import parse_size
from pytest_gpumem.simulator.native import library


@contextmanager
def hide_from_nvml() -> Iterator[None]:
    """Act as in a container: NVML lists processes under the host's PIDs, which match none here."""
    before = library().gpumem_hide_from_nvml(True)
    try:
        yield
    finally:
        library().gpumem_hide_from_nvml(before)


def inject_error(*, in_destructors: bool = False) -> None:
    """Break CUDA for the rest of this process's life, as an illegal memory access does.

    With `in_destructors`, freeing a tensor that another stream has used fails too, as on a real
    card. torch cannot raise from there, and aborts the process.
    """
    library().gpumem_inject_error(in_destructors)


@contextmanager
def lag(release_seconds: float = 1.0) -> Iterator[None]:
    """Act as a busy GPU: queued work stays pending until something waits for it, and the memory of
    a process that ends comes back `release_seconds` later."""
    if not (isinstance(release_seconds, (int, float)) and release_seconds >= 0):
        raise ValueError(f"release_seconds must be a number from 0 up, not {release_seconds!r}")
    before = library().gpumem_set_release_delay(release_seconds)
    library().gpumem_lag(1)
    try:
        yield
    finally:
        library().gpumem_lag(-1)
        library().gpumem_set_release_delay(before)


@contextmanager
def lazy_kernels(size: int | str = "2 MiB") -> Iterator[None]:
    """Charge `size` outside torch, for good, at each kernel's first launch on a card."""
    before = library().gpumem_set_kernel_bytes(parse_size(size))
    try:
        yield
    finally:
        library().gpumem_set_kernel_bytes(before)
