"""`reserved`, `non_torch`, `collected` and `managed` are gated with no option, in any order."""

import pytest
from support import COMPLETE, UPDATE, GiB, MiB, failed, phase

from pytest_gpumem.data.figures import allowed_change
from pytest_gpumem.data.sizes import Allowance

pytestmark = pytest.mark.simulated

WORK = """
    import contextlib, ctypes, os

    CUDA, MORE = ctypes.CDLL(None), int(os.environ.get("MORE", 0))

    @pytest.fixture(scope="session")
    def to_free():
        pointers = []
        yield pointers
        for pointer in pointers:
            CUDA.cudaFree(pointer)

    def non_torch(to_free, mib=None):
        to_free.append(ctypes.c_void_p())
        size = ctypes.c_size_t((MORE if mib is None else mib) * MiB)
        CUDA.cudaMalloc(ctypes.byref(to_free[-1]), size)

    def managed(_):
        pointer = ctypes.c_void_p()
        CUDA.cudaMallocManaged(ctypes.byref(pointer), ctypes.c_size_t((2 + MORE) * MiB), 1)
        CUDA.cudaFree(pointer)

    def collected(_):
        alloc(100)
        cycle = [alloc(MORE)]
        cycle.append(cycle)

    def reserved(_):
        # No later request fits the block that the first one leaves in the cache.
        alloc(2 * MORE)
        alloc(200)
"""
EVERYWHERE = """
    @pytest.fixture(scope="module")
    def setting_up(to_free):
        {figure}(to_free)

    @pytest.fixture(scope="module")
    def tearing_down(to_free):
        yield
        {figure}(to_free)

    @pytest.mark.gpumem
    def test_body(to_free):
        {figure}(to_free)

    def test_phase(gpumem, to_free):
        with gpumem.phase("work"):
            {figure}(to_free)

    @pytest.mark.gpumem
    def test_fixtures(setting_up, tearing_down):
        alloc(1)
"""
SECTIONS = {
    ("test_body", None),
    ("test_phase", None),
    ("test_phase", "work"),
    ("test_fixtures", "setting_up"),
    ("test_fixtures", "tearing_down (teardown)"),
}


def rises(run, figure):
    return {
        (name, failure["phase"] or failure["fixture"])
        for name, test in run.tests.items()
        for failure in test["failures"]
        if (failure["figure"], failure["code"]) == (figure, "rose")
    }


@pytest.mark.parametrize("figure", ["non_torch", "managed", "collected", "reserved"])
def test_each_has_a_wide_tolerance_and_also_gate_narrows_it(suite, many_runs, monkeypatch, figure):
    suite.write(WORK + EVERYWHERE.format(figure=figure))
    assert suite.run(UPDATE).ret == 0
    monkeypatch.setenv("MORE", "64")  # which reserves 128 MiB
    assert suite.run("-o", "gpumem_tolerance=0").ret == 0
    monkeypatch.setenv("MORE", "66")
    run = suite.run()
    assert (run.ret, rises(run, figure)) == (1, SECTIONS)
    monkeypatch.setenv("MORE", "10")
    assert rises(suite.run("-o", f"gpumem_also_gate={figure}"), figure) == SECTIONS


def test_a_real_card_has_room_for_kernels_that_load_lazily():
    assert allowed_change("non_torch", 0, on_real_card=True) == GiB
    assert allowed_change("non_torch", 0, also_gate=["non_torch"], on_real_card=True) == MiB
    assert allowed_change("managed", 0, on_real_card=True) == 64 * MiB
    assert allowed_change("managed", 0, Allowance(size=GiB)) == GiB


def test_reserved_is_the_tests_own_in_any_order(suite):
    suite.write("""
        pytestmark = pytest.mark.gpumem

        def test_fills_the_cache(): alloc(3000)
        def test_plain(): alloc(1000)

        def test_graph():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                alloc(200)
                alloc(400)

        def test_pool():
            pool = torch.cuda.MemPool()
            with torch.cuda.use_mem_pool(pool):
                alloc(100)
            alloc(100)
    """)

    def reserved(*args):
        return {name: test["reserved"] // MiB for name, test in suite.run(*args).tests.items()}

    forwards = reserved()
    assert (forwards["test_plain"], forwards["test_pool"]) == (1000, 200)
    assert 600 <= forwards["test_graph"] <= 604
    suite.pytester.makeconftest("def pytest_collection_modifyitems(items): items.reverse()")
    assert reserved() == forwards


def test_what_earlier_tests_left_in_place_excuses_nothing_in_the_recorded_order(suite, monkeypatch):
    suite.write(
        WORK
        + """
    pytestmark = pytest.mark.gpumem

    def communicator(to_free):
        if not to_free:
            non_torch(to_free, 500)

    def test_first(to_free):
        communicator(to_free)
        alloc(2000)
        KEPT.append(alloc(30))  # which keeps that whole segment

    def test_second(to_free):
        communicator(to_free)
        non_torch(to_free)
        for size in range(100, 501, 100):
            alloc(size)

    def teardown_module():
        KEPT.clear()
    """
    )
    suite.run(UPDATE)
    assert suite.line("test_second")["reserved"] == 500 * MiB  # its peak, though the gap served it
    alone = suite.run(COMPLETE, "-k", "second")
    assert (alone.ret, alone.tests["test_second"]["reserved"]) == (0, 1500 * MiB)
    monkeypatch.setenv("MORE", "100")
    assert rises(suite.run(), "non_torch") == {("test_second", None)}


def test_a_phase_leaves_the_cache_alone_unless_it_gates_it(suite, monkeypatch):
    suite.write("""
        import os

        def resume():
            alloc(256)
            if not os.environ.get("BAD"):
                torch.cuda.empty_cache()

        @pytest.mark.parametrize("also_gate", [[], ["reserved"]], ids=["wide", "close"])
        def test_resume(gpumem, also_gate):
            with gpumem.phase("resume", also_gate=also_gate):
                resume()

        def test_growing(gpumem):
            for size in (100, 200):
                with gpumem.phase("step"):
                    alloc(size)
    """)
    assert suite.run(UPDATE).tests["test_growing"]["reserved"] == 300 * MiB
    monkeypatch.setenv("BAD", "1")
    run = suite.run()
    assert rises(run, "reserved_residual") == {("test_resume[close]", "resume")}
    assert failed(run) == {"test_resume[close]"}


WORKER = '''
    import os, subprocess, sys

    WORKER = """if True:
        import gc, sys, torch
        torch.ones(1, device="cuda")
        for order in sys.stdin:
            mib, end = order.split()
            engine = [torch.empty(int(mib) << 20, dtype=torch.uint8, device="cuda")]
            engine.append(engine)
            del engine
            if end == "collects":
                gc.collect()
            elif end == "churns":  # until the collector comes by itself
                junk = [[] for _ in range(100_000)]
            print(flush=True)
    """

    @pytest.fixture(scope="module")
    def order():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", WORKER], text=True, **pipes) as worker:
            def order(mib, end):
                print(mib, end, file=worker.stdin, flush=True)
                assert worker.stdout.readline()
            order(0, "collects")
            yield order
'''


def test_a_childs_garbage_counts_whoever_collects_it_but_the_program(suite):
    suite.write(
        WORKER
        + """
    @pytest.mark.gpumem(max_residual=0)
    @pytest.mark.parametrize(
        "mib,end", [(500, "collects"), (500, "churns"), (64, "waits"), (65, "waits")]
    )
    def test_it(order, mib, end):
        order(mib, end)
    """
    )
    run = suite.run()
    assert {name: test["collected"] // MiB for name, test in run.tests.items()} == {
        "test_it[500-collects]": 0,
        "test_it[500-churns]": 500,
        "test_it[64-waits]": 64,
        "test_it[65-waits]": 65,
    }
    assert failed(run) == {"test_it[65-waits]"}


def test_phases_do_not_hide_a_tensor_that_was_sent_to_another_process(suite, monkeypatch):
    suite.write('''
        import os, pickle, subprocess, sys
        from torch.multiprocessing.reductions import reduce_tensor

        RECEIVER = """if True:
            import pickle, sys, torch
            rebuild, arguments = pickle.load(sys.stdin.buffer)
            tensor = rebuild(*arguments)
            del tensor
        """

        def test_it(gpumem):
            with gpumem.phase("send"):
                message = pickle.dumps(reduce_tensor(alloc(500)))
                subprocess.run([sys.executable, "-c", RECEIVER], input=message, check=True)
                if not os.environ.get("BAD"):
                    torch.cuda.ipc_collect()
            with gpumem.phase("train"):
                alloc(500)
    ''')
    assert suite.run(UPDATE).tests["test_it"]["collected"] == 0
    monkeypatch.setenv("BAD", "1")
    test = suite.run().tests["test_it"]
    assert phase(test, "send")["collected"] == 500 * MiB
    assert {failure["figure"] for failure in test["failures"]} == {"collected"}
    assert [hint for hint in test["hints"] if "cycle" in hint] == []
    assert any("ipc_collect" in hint for hint in test["hints"])
