"""Memory that calls keep fools neither a leak check, a sweep nor a search."""

from support import MiB, codes, failed


def test_one_rise_earns_more_calls(suite):
    suite.write("""
        import itertools, random

        @pytest.mark.parametrize("period", [10, 25])
        @pytest.mark.parametrize("most", [1, 2, 1000], ids=["once", "twice", "leaks"])
        def test_rare(gpumem, period, most):
            kept, calls = [], itertools.count()
            def step():
                if next(calls) % period == 5 and len(kept) < most:
                    kept.append(alloc(1 + len(kept)))
            gpumem.assert_no_leak(step)

        def test_a_buffer_for_the_longest_input_so_far(gpumem):
            lengths = iter([1, 1, 1, 2, *[1] * 9, 5, *[1] * 9, 7, *[1] * 9, 12, *[1] * 100])
            buffer = [alloc(1)]
            def step():
                if (length := next(lengths)) * MiB > len(buffer[0]):
                    buffer.clear()
                    buffer.append(alloc(length))
            gpumem.assert_no_leak(step)
    """)
    run = suite.run()
    run.assert_outcomes(passed=5, failed=2)
    assert failed(run) == {"test_rare[leaks-10]", "test_rare[leaks-25]"}


def test_cycles_that_pile_up_fail(suite):
    suite.write("""
        @pytest.mark.parametrize("mib", [1 - 1 / MiB, 1], ids=["less", "mib"])
        class TestIt:
            def step(self, mib):
                cycle = [alloc(mib)]
                cycle.append(cycle)

            def test_calls(self, gpumem, mib):
                gpumem.assert_no_leak(lambda: self.step(mib))

            def test_loop(self, gpumem, mib):
                with gpumem.assert_steady() as steady:
                    for _ in range(12):
                        self.step(mib)
                        steady.step()
    """)
    assert failed(suite.run()) == {"TestIt::test_calls[mib]", "TestIt::test_loop[mib]"}


ENGINE = """
    import os

    class Engine:
        def __init__(self):
            self.buffer = alloc(0)

        def serve(self, n):
            wanted = n if os.environ.get("BAD") else 32
            if len(self.buffer) < wanted * MiB:
                self.buffer = None
                self.buffer = alloc(wanted)
            alloc(4)
"""


def test_a_search_is_not_fooled_by_a_fixture_that_an_earlier_test_grew(suite, monkeypatch):
    suite.write(
        ENGINE
        + """
    @pytest.fixture(scope="module")
    def engine():
        KEPT.append("set up")
        return Engine()

    def test_earlier(engine):
        engine.serve(32)

    def test_roomy(gpumem, engine):
        gpumem.search(engine.serve, max_peak="36 MiB", n=range(1, 33), runs=5)
        assert len(KEPT) == 1

    def test_search(gpumem, engine):
        gpumem.search(engine.serve, gpumem.profile(lambda: engine.serve(1)), n=range(1, 33), runs=5)

    def test_later(engine):
        assert len(KEPT) == 2
    """
    )
    run = suite.run()
    assert (run.ret, run.parseoutcomes()) == (0, {"passed": 4, "rerun": 1})
    monkeypatch.setenv("BAD", "1")
    assert codes(suite.run()) == codes(suite.run("-n", "1")) == {"test_search": ["undershoot"]}


def test_what_earlier_points_keep_counts_and_no_call_is_blamed_for_it_alone(suite):
    suite.write("""
        def lazily(name, mib, tables):
            if name not in tables:
                tables[name] = alloc(mib)

        @pytest.mark.parametrize("limit", [29, 30])
        def test_built_after_the_highest_point(gpumem, limit):
            tables = {}
            def serve(mode):
                lazily("table", 10, tables) if mode == "b" else alloc(20)
            gpumem.search(serve, limit * MiB, mode=["a", "b"])

        @pytest.mark.parametrize("keys", [1, 99])
        def test_cache(gpumem, keys):
            cache = {}
            def serve(n):
                cache.setdefault(n % keys, alloc(5))
            gpumem.search(serve, max_peak="8 MiB", n=range(99), runs=6)

        def test_an_estimate_that_follows_the_arguments(gpumem):
            tables = {}
            def serve(n):
                lazily("buffer", n, tables) if n == 32 else alloc(2)
            gpumem.search(serve, lambda n: (n + 2) * MiB, n=range(1, 33), runs=6)
    """)
    run = suite.run()
    assert codes(run) == {
        "test_built_after_the_highest_point[29]": ["beside_kept_memory"],
        "test_cache[99]": ["beside_kept_memory"],
    }
    [failure] = run.tests["test_built_after_the_highest_point[29]"]["failures"]
    assert (failure["fields"]["needed"], failure["fields"]["kept"]) == (30 * MiB, 10 * MiB)
    assert "simplest" not in failure["message"]
    assert "serve(mode='b')" in failure["message"]


def test_a_sweeps_point_is_charged_for_the_whole_of_a_buffer_that_it_grows(suite, monkeypatch):
    monkeypatch.setenv("BAD", "1")
    suite.write(
        ENGINE
        + """
    @pytest.mark.parametrize("limit", [35, 36])
    def test_it(gpumem, limit):
        gpumem.sweep(Engine().serve, limit * MiB, n=[8, 16, 32])
    """
    )
    assert failed(suite.run()) == {"test_it[35]"}


def test_assert_below_leaves_workspaces_out(suite):
    suite.write("""
        def multiply(rows):
            torch.ones(rows, 64, device="cuda") @ torch.ones(64, 64, device="cuda")

        @pytest.mark.parametrize("ratio", [0.5, 0.6])
        def test_it(gpumem, ratio):
            gpumem.sweep(multiply, rows=[256, 512]).assert_below("rows", 256, 512, ratio)
    """)
    assert failed(suite.run()) == {"test_it[0.5]"}
