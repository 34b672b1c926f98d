"""What differs between two runs of one test changes no verdict, or is named with its cure."""

from support import COMPLETE, KEEPS_WORKSPACES, STRICT, UPDATE, MiB, failed, fresh_gpu

MULTIPLY = """
        def multiply(rows=8):
            torch.ones(rows, 512, device="cuda") @ torch.ones(512, 512, device="cuda")
"""


def test_the_number_of_threads_changes_no_verdict_and_that_of_streams_does(suite):
    source = f"""{MULTIPLY}
        import threading

        @pytest.mark.gpumem
        def test_it():
            turn, together = threading.Lock(), threading.Barrier({{threads}})
            def work():
                with turn, torch.cuda.stream({{stream}}):
                    multiply()
                together.wait()  # or the next would take over its cuBLAS handle
            pool = [threading.Thread(target=work) for _ in range({{threads}})]
            [thread.start() for thread in pool], [thread.join() for thread in pool]
    """
    suite.write(source.format(threads=2, stream=None))
    peaks = {suite.run(UPDATE).tests["test_it"]["peak"]}
    for threads in (1, 5):
        suite.write(source.format(threads=threads, stream=None))
        run = suite.run(COMPLETE)
        assert run.ret == 0
        peaks.add(run.tests["test_it"]["peak"])
    assert len(peaks) == (3 if KEEPS_WORKSPACES else 1)
    suite.write(source.format(threads=2, stream="torch.cuda.Stream()"))
    assert failed(suite.run()) == ({"test_it"} if KEEPS_WORKSPACES else set())


def test_a_live_graph_distorts_no_later_test(suite, monkeypatch):
    suite.write(f"""{MULTIPLY}
        import os

        pytestmark = pytest.mark.gpumem

        @pytest.fixture(scope="module")
        def graph():
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                multiply()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                multiply()
            yield graph
            graph.reset()

        def test_replay(graph):
            graph.replay()

        @pytest.mark.parametrize("n", range(2))
        def test_after(n):
            multiply()
            KEPT.append(alloc(int(os.environ.get("LEAK", 0)) / MiB))
    """)
    for recorded, gated in (("test", "after"), ("after", "test")):
        assert suite.run(UPDATE, "-k", recorded).tests["test_after[0]"]["residual"] == 0
        assert suite.run(COMPLETE, "-k", gated).ret == 0
    import torch

    size = getattr(torch.backends.cuda, "cublas_workspace_size", lambda: 32 * MiB)()
    monkeypatch.setenv("LEAK", str(size))
    assert failed(suite.run(STRICT)) == {"test_after[0]", "test_after[1]"}


def test_a_compiled_test_gates_alike_with_a_cold_cache_and_a_warm_one(suite, tmp_path):
    suite.write(f"""{MULTIPLY}
        pytestmark = pytest.mark.gpumem

        @torch.no_grad()
        def test_compiled():
            x = torch.ones(256, 4096, device="cuda", dtype=torch.bfloat16)
            torch.compile(lambda x: (x * 2).relu() + 1)(x)

        @torch.no_grad()
        def test_graphs():
            model = torch.compile(torch.nn.Linear(512, 512).cuda(), mode="reduce-overhead")
            for _ in range(3):
                model(torch.ones(8, 512, device="cuda"))

        def test_after():
            multiply()
    """)
    caches = {
        name: str(tmp_path / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    }
    options = [*fresh_gpu(), *["--gpumem-value-limit=0"] * bool(fresh_gpu())]
    cold, warm = (suite.run_fresh("-v", *options, flag, env=caches) for flag in (UPDATE, COMPLETE))
    assert "that a compiler took for tuning" in cold.text
    assert "that a compiler took for tuning" not in warm.text
    assert (warm.ret, warm.tests["test_compiled"]["peak"]) == (
        0,
        cold.tests["test_compiled"]["peak"],
    )
    assert warm.tests["test_after"]["notes"] == []
    assert warm.tests["test_after"]["peak"] > 8 * MiB


def test_drawn_shapes_are_named_with_their_cure_when_recording(suite):
    suite.write("""
        from hypothesis import given, seed, settings, strategies

        pytestmark = pytest.mark.gpumem
        sizes = strategies.integers(1, 9)
        quick = settings(database=None, max_examples=5, deadline=None, derandomize=False)

        @quick
        @given(sizes)
        def test_drawn(mib): alloc(mib)

        @settings(quick, derandomize=True)
        @given(sizes)
        def test_derandomized(mib): alloc(mib)

        @seed(1)
        @quick
        @given(sizes)
        def test_seeded(mib): alloc(mib)

        def test_benchmarked(monkeypatch):
            monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
            alloc(1)
    """)
    notes = {name: " ".join(test["notes"]) for name, test in suite.run(UPDATE).tests.items()}
    assert "add @settings(derandomize=True)" in notes.pop("test_drawn")
    assert "cudnn.benchmark is on" in notes.pop("test_benchmarked")
    assert set(notes.values()) == {""}


def test_memory_that_is_freed_after_emptying_the_cache_is_noted(suite):
    suite.write("""
        import gc

        @pytest.mark.gpumem
        @pytest.mark.parametrize("order", ["early", "late", "never"])
        def test_it(order):
            model = [alloc(64)]
            model.append(model)
            del model
            if order == "early": torch.cuda.empty_cache()
            gc.collect()
            if order == "late": torch.cuda.empty_cache()
    """)
    notes = {name: test["notes"] for name, test in suite.run().tests.items()}
    assert notes.pop("test_it[early]")[0].startswith("64.00 MiB on cuda:0 was freed after the last")
    assert list(notes.values()) == [[], []]
