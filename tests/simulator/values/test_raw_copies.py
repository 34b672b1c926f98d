"""Copies that no operator makes move the right bytes, or are marked."""

import ctypes

import pytest
import torch

from pytest_gpumem.data.sizes import GiB, MiB
from pytest_gpumem.simulator import native
from pytest_gpumem.simulator.values import events

pytestmark = pytest.mark.fresh_process

INFER_DIRECTION = 4


def memcpy(to, origin):
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (to, origin))
    size = ctypes.c_size_t(origin.nbytes)
    assert not native.library().cudaMemcpy(*pointers, size, INFER_DIRECTION)
    return to


def waiting_fill(byte, size=2 * MiB):
    return torch.full((size,), byte, dtype=torch.uint8, device="cuda")


def on_host(*numbers):
    return torch.tensor(numbers, dtype=torch.uint8)


def unknown():
    return waiting_fill(1, GiB)[:4] + 1


def is_marked(read):
    start = events.checkpoint()
    read()
    return events.since(start).read_skipped_value


def check_waiting_fills():
    start = events.checkpoint()
    assert memcpy(on_host(0, 0), waiting_fill(3)[100:102]).tolist() == [3, 3]
    assert memcpy(waiting_fill(4)[100:], on_host(1, 2))[:3].tolist() == [1, 2, 4]
    assert memcpy(waiting_fill(5), waiting_fill(6)).unique().tolist() == [6]
    target = waiting_fill(7)
    assert not native.library().cudaMemset(
        ctypes.c_void_p(target.data_ptr()), 8, ctypes.c_size_t(1)
    )
    assert target[:2].tolist() == [8, 7]
    assert events.since(start) == events.Activity()


def test_a_direct_copy_sees_a_waiting_fill_and_is_not_overwritten_by_one():
    check_waiting_fills()


@pytest.mark.fresh_process(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_the_same_in_expandable_segments():
    check_waiting_fills()


@pytest.mark.fresh_process(PYTORCH_NO_CUDA_MEMORY_CACHING="1")
def test_the_same_without_caching():
    check_waiting_fills()


def test_unknown_values_follow_a_direct_copy():
    known, source = waiting_fill(1, 4), unknown()
    assert is_marked(lambda: memcpy(on_host(0, 0), source[2:]))
    assert not is_marked(lambda: memcpy(on_host(0, 0), known[2:]))
    assert is_marked(memcpy(known.clone(), source[:1]).cpu)
    assert is_marked(memcpy(source, known[:3]).cpu)
    assert not is_marked(memcpy(source, known).cpu)
    assert source.tolist() == [1] * 4


def test_the_target_of_a_copy_too_large_to_make_is_unknown():
    target = waiting_fill(1, 8)
    native.library().gpumem_set_copy_limit(2)
    memcpy(target, on_host(1, 2, 3))
    assert is_marked(target.cpu)


def test_a_freed_fill_never_writes_over_a_directly_copied_neighbour():
    waiting_fill(1, 16 * MiB)
    first = torch.UntypedStorage(4 * MiB, device="cuda")  # by no operator
    second = waiting_fill(0, 4 * MiB) * 2
    memcpy(torch.empty(0, dtype=torch.uint8, device="cuda").set_(first), on_host(9))
    assert not second.any()


def test_a_storage_that_grows_keeps_its_values():
    filled, computed, skipped = waiting_fill(3), waiting_fill(2) * 2, unknown()
    for tensor in (filled, computed, skipped):
        waiting_fill(7, 32 * MiB)  # freed at once, and its address is the next to be used
        tensor.untyped_storage().resize_(32 * MiB)
    assert (filled.unique().tolist(), computed.unique().tolist()) == ([3], [4])
    assert is_marked(skipped.cpu)
