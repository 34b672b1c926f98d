"""Each mode of torch's allocator behaves on the simulator as torch documents it."""

import ctypes
import resource
from pathlib import Path

import pytest
import torch

from pytest_gpumem import simulator
from pytest_gpumem.data.sizes import GiB, MiB

pytestmark = pytest.mark.fresh_process


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def requested():
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


def held_from_driver():
    free, total = torch.cuda.mem_get_info()
    return total - free - simulator.active().card.context_bytes


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_the_last_page_fits_and_one_more_does_not():
    room = torch.cuda.mem_get_info()[0] // (2 * MiB) * (2 * MiB)
    with pytest.raises(torch.OutOfMemoryError, match=r"this process has 416\.00 MiB memory in use"):
        block(room + 1)
    assert block(room).nbytes == room == held_from_driver()


def test_each_card_has_its_own_capacity():
    kept = [block(30 * GiB, f"cuda:{index}") for index in range(3)]
    with pytest.raises(torch.OutOfMemoryError):
        block(30 * GiB, kept[1].device)


def test_large_tensors_take_no_ram():
    block(1).zero_()
    before = resident()
    block(16 * GiB).copy_(block(16 * GiB).zero_())
    assert resident() - before < 64 * MiB


@pytest.mark.parametrize("expandable", [False, True])
def test_freed_memory_gives_its_ram_back(expandable):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    filled = block(100 * MiB)
    ctypes.memset(filled.data_ptr(), 1, filled.nbytes)
    before = resident()
    del filled
    torch.cuda.empty_cache()
    assert before - resident() > 90 * MiB
    assert held_from_driver() == 0


def test_streams_do_not_share_cached_blocks():
    block(64 * MiB)
    with torch.cuda.stream(torch.cuda.Stream()):
        block(64 * MiB)
    block(64 * MiB)
    assert torch.cuda.memory_reserved() == 128 * MiB


def test_record_stream_defers_a_free():
    block(64 * MiB).record_stream(torch.cuda.Stream())
    torch.cuda.synchronize()
    assert (torch.cuda.memory_allocated(), requested()) == (0, 64 * MiB)
    torch.cuda.empty_cache()
    assert requested() == 0


def test_events_order_and_time_streams():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    side = torch.cuda.Stream(priority=-1)
    start.record()
    side.wait_event(start)
    end.record(side)
    end.synchronize()
    assert (end.query(), side.query(), side.priority) == (True, True, -1)
    assert start.elapsed_time(end) > 0


def test_events_on_two_cards_cannot_be_timed_against_each_other():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(torch.cuda.current_stream(0))
    end.record(torch.cuda.current_stream(1))
    with pytest.raises(RuntimeError, match="invalid resource handle"):
        start.elapsed_time(end)


@pytest.mark.fresh_process(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_expandable_segments_grow_in_place_and_shrink_by_pages():
    first = block(100 * MiB)
    kept = torch.arange(MiB, device="cuda")
    assert kept.data_ptr() == first.data_ptr() + 100 * MiB
    assert torch.cuda.memory_reserved() == held_from_driver() == 120 * MiB
    del first
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == held_from_driver() == 20 * MiB
    assert kept[-1].item() == kept.to("cuda:1")[-1].item() == MiB - 1


@pytest.mark.fresh_process(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_expandable_segments_run_out_and_recover():
    with pytest.raises(torch.OutOfMemoryError):
        block(40 * GiB)
    assert block(38 * GiB).nbytes <= held_from_driver() == torch.cuda.memory_reserved()


def test_a_memory_fraction_caps_the_allocator():
    torch.cuda.set_per_process_memory_fraction(GiB / simulator.active().card.memory * 1.001)
    block(GiB)
    with pytest.raises(torch.OutOfMemoryError, match=r"1\.00 GiB allowed"):
        block(GiB + 2 * MiB)


def test_pinned_memory_is_not_device_memory():
    host = torch.arange(MiB).pin_memory()
    assert host.is_pinned()
    assert not torch.arange(4).is_pinned()
    assert held_from_driver() == 0
    assert torch.equal(host.to("cuda", non_blocking=True).cpu(), host)


def test_host_memory_can_be_registered_once():
    runtime, host = torch.cuda.cudart(), torch.zeros(1024)
    assert int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) == 0
    assert host.is_pinned()
    assert int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) != 0
    assert int(runtime.cudaHostUnregister(host.data_ptr())) == 0
    assert not host.is_pinned()


def test_a_mem_pool_keeps_its_segments_until_it_is_dropped():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(64 * MiB)
    torch.cuda.empty_cache()
    assert held_from_driver() == 64 * MiB
    del pool
    torch.cuda.empty_cache()
    assert held_from_driver() == 0


def test_a_graph_keeps_its_private_pool_until_it_is_dropped():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        block(64 * MiB).zero_()
    assert not torch.cuda.is_current_stream_capturing()
    torch.cuda.empty_cache()
    with_graph, statistics = held_from_driver(), torch.cuda.memory_stats()
    graph.replay()
    assert torch.cuda.memory_stats() == statistics
    del graph
    torch.cuda.empty_cache()
    assert with_graph - held_from_driver() >= 64 * MiB


def test_graphs_can_share_a_pool():
    graphs = [torch.cuda.CUDAGraph() for _ in range(3)]
    pool = torch.cuda.graph_pool_handle()
    for graph in graphs:
        with torch.cuda.graph(graph, pool=pool):
            block(64 * MiB).zero_()
    assert 64 * MiB <= torch.cuda.memory_reserved() < 128 * MiB


def test_a_stream_that_waits_on_a_capture_joins_it():
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            inside = block(64 * MiB).zero_()
        torch.cuda.current_stream().wait_stream(side)
    pools = {part["address"]: part["segment_pool_id"] for part in torch.cuda.memory_snapshot()}
    assert pools[inside.data_ptr()] == graph.pool()
    with torch.cuda.stream(side):
        assert not torch.cuda.is_current_stream_capturing()


@pytest.mark.parametrize("call", ["item", "cpu", "synchronize"])
def test_waiting_for_the_gpu_spoils_a_capture(call):
    number = torch.ones((), device="cuda")
    wait = getattr(number, call, torch.cuda.synchronize)
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait()


@pytest.mark.fresh_process(PYTORCH_NO_CUDA_MEMORY_CACHING="1")
def test_without_caching_every_tensor_goes_to_the_driver():
    kept = block(64 * MiB)
    assert (torch.cuda.memory_allocated(), held_from_driver()) == (0, 64 * MiB)
    del kept
    assert held_from_driver() == 0
    assert torch.arange(4, device="cuda").sum().item() == 6


def test_the_profiler_runs_and_sees_allocations():
    with torch.profiler.profile(profile_memory=True) as profiler:
        _kept = torch.empty(MiB, dtype=torch.uint8, device="cuda")
    assert sum(event.self_device_memory_usage for event in profiler.key_averages()) == MiB
