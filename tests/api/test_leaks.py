"""`gpumem.assert_no_leak`."""

import re

import pytest
from support import KEEPS_WORKSPACES, checks_failed, failed, fresh_gpu

from pytest_gpumem.checks.growth import keeps_growing


@pytest.mark.parametrize(
    ("levels", "leaks"),
    [
        ("000000000", False),
        ("012345678", True),
        ("000111222", True),  # every third call
        ("000000123", True),  # starts late
        ("011111111", False),
        ("012344444", False),  # a cache that fills
        ("010101010", False),
        ("000000001", False),
        ("876543210", False),
    ],
)
def test_growth_is_told_from_bounded_state(levels, leaks):
    assert keeps_growing([int(level) for level in levels]) == leaks


def test_leaks_fail_and_bounded_state_is_reported(suite):
    suite.write("""
        import collections

        def test_one_byte(gpumem):
            gpumem.assert_no_leak(lambda: KEPT.append(alloc(1 / MiB)))

        def test_bounded(gpumem):
            cache = collections.deque(maxlen=4)
            assert gpumem.assert_no_leak(lambda: cache.append(alloc(1))) == 4 * MiB

        @pytest.mark.parametrize("warmup", [2, 20])
        def test_slow_to_fill(gpumem, warmup):
            cache = collections.deque(maxlen=20)
            gpumem.assert_no_leak(lambda: cache.append(alloc(1)), warmup=warmup)

        def test_cycles_workspaces_and_results(gpumem):
            def step():
                cycle = [torch.ones(64, 64, device="cuda")]
                cycle.append(cycle)
                return cycle[0] @ cycle[0]
            assert gpumem.assert_no_leak(step, warmup=0) == 0

        def test_too_few(gpumem):
            gpumem.assert_no_leak(list, repeats=1)
    """)
    run = suite.run()
    run.assert_outcomes(passed=3, failed=3)
    assert {name for name, test in run.tests.items() if checks_failed(test) == ["leak"]} == {
        "test_one_byte",
        "test_slow_to_fill[2]",
    }
    assert "grows by 1 B per call: 8 B over 8 calls" in run.text
    assert run.tests["test_bounded"]["notes"] == ["4.00 MiB is kept between calls, and is bounded"]
    assert "gpumem.assert_no_leak: repeats: 1 is not a whole number of at least 2" in run.text


def test_a_result_of_changing_size_neither_fakes_nor_hides_a_leak(suite):
    suite.write("""
        import random

        @pytest.mark.parametrize("leak", [0, 1], ids=["bounded", "leaks"])
        @pytest.mark.parametrize("seed", range(6))
        def test_it(gpumem, seed, leak):
            sizes, latest = random.Random(seed), {}

            def serve():
                latest["reply"] = alloc(sizes.uniform(1, 12))
                KEPT.append(alloc(leak))

            gpumem.assert_no_leak(serve)
    """)
    for name, test in suite.run().tests.items():
        assert checks_failed(test) == (["leak"] if "leaks" in name else [])


def test_a_leak_that_misses_a_call_is_not_taken_for_a_full_cache(suite):
    suite.write("""
        import collections, itertools

        @pytest.mark.parametrize("missed", range(10))
        def test_leak(gpumem, missed):
            calls = itertools.count()
            gpumem.assert_no_leak(lambda: next(calls) % 10 == missed or KEPT.append(alloc(1)))

        @pytest.mark.parametrize("size", range(1, 10))
        def test_cache(gpumem, size):
            cache = collections.deque(maxlen=size)
            assert gpumem.assert_no_leak(lambda: cache.append(alloc(1))) == size * MiB
    """)
    run = suite.run()
    run.assert_outcomes(passed=9, failed=10)
    for name, test in run.tests.items():
        assert checks_failed(test) == (["leak"] if "leak" in name else [])


def test_a_workspace_for_each_new_stream_is_a_leak(suite):
    suite.write("""
        @pytest.mark.parametrize("streams", [1, 2, 30])
        def test_it(gpumem, streams):
            x = torch.ones(64, 64, device="cuda")
            pool = [torch.cuda.Stream() for _ in range(streams)]

            def multiply():
                pool.append(pool.pop(0))
                with torch.cuda.stream(pool[0]):
                    x @ x

            gpumem.assert_no_leak(multiply)
    """)
    run = suite.run()
    assert failed(run) == ({"test_it[30]"} if KEEPS_WORKSPACES else set())
    leak = "memory in cuBLAS workspaces on cuda:0 in the whole test grows by"
    assert (leak in run.text) == KEEPS_WORKSPACES


@pytest.mark.parametrize(
    ("figure", "faulty", "mended"),
    [
        ("reserved", "alloc(next(sizes))", "alloc(200)"),
        ("collected", "cycle = [alloc(1)]; cycle.append(cycle)", "alloc(1)"),
    ],
)
def test_other_growth_is_a_note_with_its_line_and_fails_on_request(suite, figure, faulty, mended):
    allocation = 'torch.empty(MiB * {} - 1, dtype=torch.uint8, device="cuda")'
    faulty = re.sub(r"alloc\((next\(sizes\)|1)\)", lambda m: allocation.format(m[1]), faulty)
    suite.write(f"""
        import itertools

        def faulty(sizes): {faulty}
        def mended(sizes): {mended}

        @pytest.mark.parametrize("also_gate", [[], [{figure!r}]], ids=["note", "gated"])
        @pytest.mark.parametrize("step", [faulty, mended])
        def test_it(gpumem, step, also_gate):
            torch.cuda.empty_cache()
            sizes = itertools.count(20, 20)
            gpumem.assert_no_leak(lambda: step(sizes), also_gate=also_gate)
    """)
    run = suite.run("--gpumem-trace")
    assert failed(run) == {"test_it[faulty-gated]"}
    assert "test_it.py:15 in faulty" in run.tests["test_it[faulty-gated]"]["failures"][0]["message"]
    [note] = run.tests["test_it[faulty-note]"]["notes"]
    assert f"at test_it.py:15 in faulty; also_gate=['{figure}'] fails that" in note
    assert run.tests["test_it[mended-note]"]["notes"] == []


@pytest.mark.simulated
def test_kernels_that_load_for_a_while_are_no_leak_and_a_small_leak_still_is(suite):
    suite.write("""
        import ctypes, itertools

        @pytest.fixture(scope="module")
        def x():
            return torch.ones(8, device="cuda")

        def test_loads(gpumem, x):
            kernels = "abs acos asin atan ceil cos cosh erf erfc exp exp2 expm1 floor frac log"
            names = itertools.cycle(kernels.split())
            with pytest_gpumem.simulator.lazy_kernels():
                gpumem.assert_no_leak(lambda: getattr(x, next(names))())

        def test_leaks(gpumem, x):
            malloc = ctypes.CDLL(None).cudaMalloc
            gpumem.assert_no_leak(lambda: malloc(ctypes.byref(ctypes.c_void_p()), MiB // 2))
    """)
    run = suite.run_fresh(*fresh_gpu(), "-o", "gpumem_non_torch_allowance=128MiB")
    assert failed(run) == {"test_leaks"}
    assert run.tests["test_loads"]["non_torch"] >= 20 << 20


def test_cufft_plans_that_pile_up_are_a_leak_and_a_full_cache_is_not(suite):
    suite.write("""
        import itertools

        @pytest.fixture(params=[4, 4096])
        def transform(request):
            plans, signal = torch.backends.cuda.cufft_plan_cache, torch.ones(999, device="cuda")
            plans.clear()
            before, plans.max_size, lengths = plans.max_size, request.param, itertools.count(101, 2)
            yield lambda: torch.fft.rfft(signal[: next(lengths)]).abs().max().item()
            plans.max_size = before
            plans.clear()

        def test_calls(gpumem, transform):
            gpumem.assert_no_leak(transform, warmup=6)

        def test_steps(gpumem, transform):
            with gpumem.assert_steady(warmup=6) as steady:
                for _ in range(16):
                    transform()
                    steady.step()
    """)
    run = suite.run()
    run.assert_outcomes(passed=2, failed=2)
    for name in ("test_calls[4096]", "test_steps[4096]"):
        [failure] = run.tests[name]["failures"]
        assert re.match("the number of cuFFT plans on cuda:0 .* by 1 per", failure["message"])
