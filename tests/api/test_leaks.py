"""`gpumem.assert_no_leak`."""

import pytest
from support import checks_failed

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
