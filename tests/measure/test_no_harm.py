"""Measuring never changes what a test does."""

import pytest
from support import COMPLETE, UPDATE, MiB, checks_failed, figures, fresh_gpu, phase

CYCLE = """
        import gc, weakref

        class Cycle:
            def __init__(self, mib=0):
                self.me, self.tensor = self, alloc(mib)
"""


def test_the_collector_runs_by_itself_and_what_it_frees_is_counted(suite):
    suite.write(f"""{CYCLE}
        import time

        THRESHOLDS = gc.get_threshold()

        @pytest.mark.gpumem
        def test_it():
            assert gc.get_threshold() == THRESHOLDS and gc.isenabled()
            for _ in range(20_000):
                Cycle(16)
                # Any thread may be the one that collects, and a busy machine can hold it up.
                deadline = time.monotonic() + 10
                while torch.cuda.memory_allocated() > 30 << 30:
                    assert time.monotonic() < deadline
                    time.sleep(0.01)
    """)
    run = suite.run("-v")
    run.assert_outcomes(passed=1)
    assert run.tests["test_it"]["collected"] == 20_000 * 16 * MiB  # eight times the card
    assert "whose timing moves the peak; baselines count them as kept" in run.text


def test_the_timing_of_collections_changes_no_verdict_and_hides_no_growth(suite):
    source = f"""{CYCLE}
        @pytest.mark.gpumem
        def test_it():
            for _ in range(12):
                Cycle({{size}})
                litter = [[] for _ in range({{litter}})]
    """
    for recorded, gated in ((5000, 0), (0, 5000)):
        suite.write(source.format(size=2, litter=recorded))
        first = suite.run(UPDATE).tests["test_it"]
        suite.write(source.format(size=2, litter=gated))
        second = suite.run(COMPLETE)
        assert (second.ret, second.tests["test_it"]["peak"] != first["peak"]) == (0, True)
    suite.write(source.format(size=2.2, litter=5000))
    assert checks_failed(suite.run().tests["test_it"]) == ["baseline"]


@pytest.mark.parametrize("collect", ["gc.collect", "bound_at_import"])
def test_a_tests_own_calls_see_the_older_objects(suite, collect):
    suite.write(f"""{CYCLE}
        from gc import collect as bound_at_import

        OLDER = [Cycle() for _ in range(3)]

        pytestmark = pytest.mark.gpumem

        def test_collect():
            reference = weakref.ref(OLDER.pop())
            assert {collect}() and reference() is None

        def test_objects():
            assert any(each is OLDER for each in gc.get_objects())

        def test_referrers():
            target = OLDER[0]
            found = gc.get_referrers(target)
            assert any(each is OLDER for each in found)
            assert not any(type(each) is tuple for each in found)

        def test_nothing_seems_frozen():
            assert gc.get_freeze_count() == 0
    """)
    suite.run().assert_outcomes(passed=4)


def test_what_a_program_freezes_stays_frozen(suite):
    suite.write("""
        import gc

        def test_freezes(gpumem):
            gc.freeze()

        def test_later(gpumem):
            with gpumem.phase("work"):
                KEPT.append(alloc(1))
            assert gc.get_freeze_count() > 10_000
    """)
    suite.run().assert_outcomes(passed=2)


def test_phases_walk_no_older_object_and_still_find_the_tests_garbage(suite):
    suite.write(f"""{CYCLE}
        OLDER = [Cycle()]

        def test_it(gpumem):
            reference = weakref.ref(OLDER.pop())
            with gpumem.phase("load"):
                model = Cycle(4)
                aged = [[] for _ in range(30_000)]
            with gpumem.phase("unload"):
                del model
            assert reference() is not None
    """)
    run = suite.run()
    run.assert_outcomes(passed=1)
    assert figures(phase(run.tests["test_it"], "unload")) == (0, -4, 4)


@pytest.mark.parametrize("phases", [0, 40])
def test_garbage_among_the_older_objects_is_found_before_it_counts(suite, phases):
    suite.write(f"""{CYCLE}
        OLDER = [Cycle(), Cycle()]

        @pytest.mark.gpumem(max_residual=0)
        def test_it(gpumem):
            held = alloc(1)
            with gpumem.phase("outer") as outer:
                model = Cycle(2)
                for _ in range({phases}):
                    with gpumem.phase("step"):
                        alloc(1)
                del model
            assert outer.residual == 0
            with gpumem.phase("limited", max_residual=0):
                OLDER.pop().tensor = alloc(4)
            OLDER.pop().tensor = alloc(4)
    """)
    assert suite.run().ret == 0


def test_a_timeout_anywhere_in_a_loop_of_phases_fails_that_test_alone(suite):
    suite.write("""
        import itertools, sys

        @pytest.mark.parametrize("strikes_at", range(0, 600, 7))
        def test_loop(gpumem, strikes_at):
            weights, calls = alloc(1), itertools.count()

            def strike(frame, event, _):
                module = frame.f_globals.get("__name__", "")
                if event == "call" and module.startswith("pytest_gpumem.measure"):
                    is_generator = frame.f_code.co_flags & 0x20  # closing one drops exceptions
                    if not is_generator and next(calls) == strikes_at:
                        pytest.fail("timed out")

            sys.setprofile(strike)
            for _ in range(20):
                with gpumem.phase("step", max_peak="2 MiB"):
                    weights.clone()

        def test_next(gpumem):
            alloc(3)
    """)
    run = suite.run("--tb=line")
    run.assert_outcomes(failed=86, passed=1)
    assert figures(run.tests["test_next"]) == (3, 0, 0)


@pytest.mark.parametrize("where", ["callback", "finalizer"])
@pytest.mark.parametrize("error", ["KeyboardInterrupt", "pytest.fail.Exception"])
def test_a_signal_during_our_collection_gets_through(suite, where, error):
    suite.write(f"""
        import ctypes, functools, gc, signal

        def handler(*_):
            raise {error}

        class Garbage:
            # No Python: the signal is pending when the next line of it runs.
            __del__ = staticmethod(functools.partial(ctypes.CDLL(None)["raise"], signal.SIGUSR1))

        class Finalized:
            def __del__(self): pass

        def test_it(gpumem, request):
            before = signal.signal(signal.SIGUSR1, handler)
            request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
            gc.callbacks.append(callback := lambda phase, info: None)
            request.addfinalizer(lambda: gc.callbacks.remove(callback))
            with pytest.raises({error}), gpumem.phase("work"):
                cycle = [Garbage(), alloc(1), *[Finalized() for _ in range({where == "finalizer"})]]
                cycle.append(cycle)
                del cycle
            assert callback in gc.callbacks
    """)
    suite.run().assert_outcomes(passed=1)


def test_the_plugins_thread_hangs_no_join_and_takes_no_signal(suite):
    suite.write("""
        import os, signal, threading, time

        def test_joins(gpumem):
            assert threading.enumerate() == [threading.current_thread()]

        def test_a_blocked_signal_waits(gpumem):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2)
            assert signal.sigtimedwait([signal.SIGTERM], 0)
    """)
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    suite.run_fresh(*fresh_gpu(), "-pno:rerunfailures", env=one_thread).assert_outcomes(passed=2)


@pytest.mark.parametrize(
    "mocked",
    [
        "time.perf_counter time.monotonic time.time_ns time.thread_time time.sleep",
        "torch.empty torch.empty_like torch.enable_grad torch.inference_mode torch.Tensor.backward",
        "torch.cuda.device torch.cuda.synchronize torch.cuda.empty_cache torch.cuda.init "
        "torch.cuda.get_allocator_backend torch.cuda.is_current_stream_capturing "
        "torch.cuda.get_device_properties torch.cuda.memory_stats torch.cuda.current_device "
        "torch.cuda.memory._snapshot torch.cuda.memory._record_memory_history",
        "gc.collect gc.freeze gc.disable",
    ],
    ids=lambda names: names.partition(" ")[0],
)
def test_mocks_hide_nothing_and_end_no_run(suite, mocked):
    suite.write(f"""
        from unittest import mock

        def test_it(gpumem, monkeypatch):
            with gpumem.phase("work", max_reserved="1 GiB"):
                torch.ones(MiB, device="cuda", requires_grad=True)[:1].sum().backward()
                alloc(1).record_stream(torch.cuda.Stream())
                for name in {mocked.split()}:
                    monkeypatch.setattr(name, mock.MagicMock())
    """)
    run = suite.run()
    run.assert_outcomes(passed=1)
    work = phase(run.tests["test_it"], "work")
    assert (work["peak"] // MiB, work["residual"]) == (8, 0)


def test_modes_and_the_profiler_see_none_of_our_operations(suite):
    suite.write("""
        from torch.overrides import TorchFunctionMode
        from torch.utils._python_dispatch import TorchDispatchMode

        SEEN = []

        class Dispatched(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                SEEN.append(function)
                return function(*args, **kwargs or {})

        class Called(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                SEEN.append(function)
                return function(*args, **kwargs or {})

        def profiler():
            return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

        @pytest.mark.parametrize("watcher", [Dispatched, Called, profiler])
        def test_it(gpumem, watcher):
            torch.ones(8, device="cuda", requires_grad=True).sum().backward()
            with watcher() as watching, gpumem.phase("idle"):
                pass
            events = watching.events() if watcher is profiler else SEEN
            assert [event for event in events if "cuda" not in getattr(event, "name", "")] == []
    """)
    suite.run().assert_outcomes(passed=3)


def test_torch_can_turn_on_its_own_stacks(suite):
    suite.write("""
        from torch._inductor.cudagraph_trees import enable_history_recording

        def test_it(gpumem):
            alloc(1)
            with enable_history_recording():
                tensor = torch.empty(12345, dtype=torch.uint8, device="cuda")
                blocks = [b for segment in torch.cuda.memory_snapshot() for b in segment["blocks"]]
                assert [b["frames"] for b in blocks if b["requested_size"] == 12345][0]

        def test_next(gpumem):
            alloc(2)
    """)
    run = suite.run()
    run.assert_outcomes(passed=2)
    assert run.tests["test_next"]["own_peak"] == 2 << 20


@pytest.mark.simulated
@pytest.mark.parametrize("limit", ["", "max_reserved='1 GiB'"])
def test_no_boundary_waits_for_the_whole_card_under_nccl(suite, limit):
    suite.write(f"""
        @pytest.mark.gpumem(world_size=2)
        def test_it(gpumem):
            receiving, other = torch.cuda.Stream(), torch.cuda.Stream()
            buffer = torch.zeros(8, device="cuda")
            frees = torch.cuda.memory_stats()["num_device_free"]
            with pytest_gpumem.simulator.lag():
                with torch.cuda.stream(receiving):
                    buffer.add_(1)  # as a receive whose peer has yet to send
                with gpumem.phase("step", {limit}):
                    alloc(16).record_stream(other)
                assert not receiving.query()
                assert torch.cuda.memory_stats()["num_device_free"] == frees
    """)
    run = suite.run()
    run.assert_outcomes(passed=1)
    [step] = run.tests["test_it"]["phases"]
    assert (step["peak"], step["residual"]) == (16 << 20, 0)
    assert (step["reserved"] is None) == bool(limit)


@pytest.mark.parametrize(
    ("keeper", "full_collections"), [("KEPT", [0, 0]), ("json.__dict__['kept']", [1, 1])]
)
def test_memory_that_a_global_reaches_costs_no_full_collection(suite, keeper, full_collections):
    suite.write(f"""{CYCLE}
        import json

        json.kept = []
        OLDER = [Cycle(), Cycle()]

        @pytest.mark.gpumem
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            {keeper}.append(alloc(1))
            REFERENCES.append(weakref.ref(OLDER.pop()))

        REFERENCES = []

        def test_after():
            del json.kept
            assert [int(reference() is None) for reference in REFERENCES] == {full_collections}
    """)
    run = suite.run_fresh(*fresh_gpu())  # here, earlier tests have left blocks that nothing reaches
    run.assert_outcomes(passed=3)
    assert figures(run.tests["test_it[1]"]) == (1, 1, 0)


def test_a_boundary_waits_for_another_threads_collection(suite):
    suite.write(f"""{CYCLE}
        import threading, time

        class Slow(Cycle):
            def __del__(self):
                BEGUN.set()
                time.sleep(0.2)

        BEGUN = threading.Event()

        def test_it(gpumem):
            with gpumem.phase("work"):
                Slow(4)
                threading.Thread(target=gc.collect, args=[1]).start()
                BEGUN.wait()
    """)
    assert figures(phase(suite.run().tests["test_it"], "work")) == (4, 0, 4)


def test_older_garbage_is_collected_though_a_global_has_all_that_the_test_left(suite):
    suite.write(f"""{CYCLE}
        @pytest.mark.gpumem
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            KEPT[:] = [Cycle(4)]
    """)
    assert figures(suite.run().tests["test_it[1]"]) == (4, 0, 4)
