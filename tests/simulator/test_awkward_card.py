"""The troubles of a real card: a busy GPU, an old driver, lazy loading, fatal destructors."""

import json
import multiprocessing
import signal
import threading
import time

import pytest
import torch

from pytest_gpumem import simulator
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.simulator.values import events

fresh_process = pytest.mark.fresh_process


def outside_torch(device=0):
    free, total = torch.cuda.mem_get_info(device)
    context = simulator.active().card.context_bytes
    return total - free - context - torch.cuda.memory_reserved(device)


def busy(stream):
    """An event behind a kernel on `stream`."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1)
        return stream.record_event()


def reserved_after_handing_over(record_stream):
    torch.cuda.empty_cache()
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    for _ in range(8):
        tokens = torch.empty(64 * MiB, dtype=torch.uint8, device="cuda")
        side.wait_stream(main)
        busy(side)
        tokens.record_stream(side) if record_stream else main.wait_stream(side)
        del tokens
    return torch.cuda.memory_reserved() // MiB


@fresh_process
def test_under_lag_record_stream_keeps_every_block():
    assert reserved_after_handing_over(record_stream=True) == 64
    with simulator.lag():
        assert reserved_after_handing_over(record_stream=True) == 8 * 64
        assert reserved_after_handing_over(record_stream=False) == 64
    assert reserved_after_handing_over(record_stream=True) == 64


@fresh_process
@pytest.mark.parametrize("wait", ["event", "stream", "device", "read", "spin"])
def test_lagging_work_is_pending_until_something_waits_for_it(wait):
    stream, other = torch.cuda.Stream(), torch.cuda.Stream()
    with simulator.lag():
        event, unrelated = busy(stream), busy(other)
        assert (event.query(), stream.query()) == (False, False)
        if wait == "read":
            with torch.cuda.stream(stream):
                assert torch.ones(4, device="cuda").sum().item() == 4
        elif wait == "spin":
            while not event.query():
                pass
        else:
            {"event": event, "stream": stream, "device": torch.cuda}[wait].synchronize()
        assert (event.query(), stream.query()) == (True, True)
        assert unrelated.query() == (wait == "device")


@fresh_process
def test_waiting_for_a_stream_finishes_what_it_waited_for_and_no_more():
    first, second, third, idle = (torch.cuda.Stream() for _ in range(4))
    with simulator.lag():
        elsewhere = busy(torch.cuda.Stream(1))
        awaited = busy(first)
        second.wait_event(awaited)
        later = busy(first)
        third.wait_stream(second)
        assert (third.query(), idle.record_event().query()) == (False, True)
        third.synchronize()
        assert (awaited.query(), later.query()) == (True, False)
        torch.cuda.synchronize(0)
        assert (later.query(), elsewhere.query()) == (True, False)
    assert elsewhere.query()


@fresh_process
def test_operators_lag_on_their_own_stream_and_lag_nests():
    side, x = torch.cuda.Stream(), torch.ones(8, 8, device="cuda")
    with simulator.lag():
        with simulator.lag(), torch.cuda.stream(side):
            x.neg()
        assert (side.query(), torch.cuda.current_stream().query()) == (False, True)
        x @ x
        assert not torch.cuda.current_stream().query()


@fresh_process
@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_synchronising_the_device_spoils_another_threads_capture(mode):
    errors = []

    def synchronize():
        with pytest.raises(RuntimeError, match="when stream is capturing") as error:
            torch.cuda.synchronize()
        errors.append(error)

    def capture_beside(target):
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode):
            torch.cuda._sleep(1)
            thread = threading.Thread(target=target)
            thread.start()
            thread.join()

    capture_beside(torch.cuda.memory_stats)
    with pytest.raises(RuntimeError, match="previous error during capture"):
        capture_beside(synchronize)
    assert len(errors) == 1


@fresh_process
@pytest.mark.parametrize("kind", ["record_stream", "pinned", "plain"])
@pytest.mark.parametrize("in_destructors", [False, True])
def test_after_a_sticky_error_freeing_a_tensor_can_abort(kind, in_destructors):
    def free_after_error():
        tensor = torch.ones(4, device="cuda")
        if kind == "record_stream":
            tensor.record_stream(torch.cuda.Stream())
        elif kind == "pinned":
            tensor = torch.ones(4).pin_memory()
            tensor.to("cuda", non_blocking=True)
        simulator.inject_error(in_destructors=in_destructors)
        del tensor

    child = multiprocessing.get_context("fork").Process(target=free_after_error)
    child.start()
    child.join()
    # From 2.15 torch only warns when it cannot record the event behind a pinned block.
    aborts = {"record_stream": True, "pinned": torch.__version__ < "2.15", "plain": False}[kind]
    assert child.exitcode == (-signal.SIGABRT if in_destructors and aborts else 0)


@fresh_process
def test_a_lazily_loaded_kernel_is_charged_once_on_each_card():
    x, y = torch.ones(8, 8, device="cuda"), torch.ones(8, 8, device="cuda:1")
    x.neg()
    with simulator.lazy_kernels("4 MiB"):
        steps = [x.neg, x.sin, x.sin, x.cos, lambda: x @ x, lambda: x @ x, y.sin]
        levels = [(step(), outside_torch() // MiB)[1] for step in steps]
    x.exp()
    assert levels == [0, 4, 4, 8, 12, 12, 12]
    assert (outside_torch(0), outside_torch(1)) == (12 * MiB, 4 * MiB)


@fresh_process
def test_a_kernel_that_does_not_fit_is_out_of_memory():
    x = torch.ones(8, device="cuda")
    with simulator.lazy_kernels("40 GiB"), pytest.raises(RuntimeError, match="out of memory"):
        x.sin()
    with pytest.raises(ValueError, match="plenty"), simulator.lazy_kernels("plenty"):
        pass


def test_with_an_old_driver_nvml_lists_a_card_that_cuda_cannot_start(run_python, tmp_path):
    (tmp_path / "old.json").write_text(json.dumps({"like": "t4", "old_driver": True}))
    run = run_python("""if True:
        from pytest_gpumem import simulator
        simulator.activate("old.json")
        import pynvml, torch
        pynvml.nvmlInit()
        print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))
        print(torch.cuda.is_available())
        torch.ones(1, device="cuda")
    """)
    assert run.stdout.splitlines() == ["Tesla T4", "False"]
    assert "RuntimeError: The NVIDIA driver on your system is too old" in run.stderr


@fresh_process
def test_many_live_graphs_are_marked():
    def notes_of_capture():
        start = events.checkpoint()
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            torch.cuda._sleep(1)
        return events.since(start).notes

    graphs, many = [], "memory outside torch is not modelled: more than 8 CUDA graphs are alive"
    assert [notes_of_capture() for _ in range(9)] == [()] * 8 + [(many,)]
    graphs.clear()
    assert notes_of_capture() == ()


@fresh_process
@pytest.mark.parametrize("killed", [False, True])
def test_under_lag_an_ended_processs_memory_comes_back_late(killed):
    import pynvml

    def hold():
        _weights = torch.empty(1024 * MiB, dtype=torch.uint8, device="cuda")
        if killed:
            signal.raise_signal(signal.SIGKILL)

    def held_after_a_child(pause=0):
        child = multiprocessing.get_context("fork").Process(target=hold)
        child.start()
        child.join()
        time.sleep(pause)
        return pynvml.nvmlDeviceGetMemoryInfo(card).used - idle > 1024 * MiB

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = pynvml.nvmlDeviceGetMemoryInfo(card).used
    assert not held_after_a_child()
    with simulator.lag(release_seconds=3600):
        assert held_after_a_child()
    assert pynvml.nvmlDeviceGetMemoryInfo(card).used == idle
    with simulator.lag(release_seconds=0.01):
        # Counted from the end, and not from the first look. Repeated, for a busy machine's sake.
        assert not all(held_after_a_child(pause=0.2) for _ in range(20))
    with pytest.raises(ValueError, match="release_seconds"), simulator.lag(-1):
        pass
