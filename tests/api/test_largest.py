"""`gpumem.largest` counts all that the test holds."""

import pytest
from support import codes


def test_a_budget_counts_the_test_its_fixtures_and_what_the_first_call_builds(suite):
    suite.write("""
        TABLE = alloc(1)

        @pytest.fixture(scope="module")
        def weights():
            return alloc(20)

        @pytest.fixture(scope="module")
        def of_another():
            return alloc(300)

        @pytest.fixture
        def step():
            state, inputs = [], alloc(4)
            def step(n):
                activations = alloc(n)
                state[:] = state or [alloc(10)]  # as an optimizer does
                return inputs
            return step

        def test_earlier(of_another):
            KEPT.append(alloc(50))

        @pytest.mark.parametrize("budget,n", [(100 * MiB, 65), (100 * MiB - 1, 64)])
        def test_it(gpumem, weights, step, budget, n):
            assert gpumem.largest(step, budget, high=200) == n

        def test_uses_what_an_earlier_test_built(gpumem):
            cached = KEPT[0]
            assert gpumem.largest(lambda n: (alloc(n), cached), 100 * MiB, high=200) == 49

        def test_holds_too_much(gpumem, weights):
            gpumem.largest(alloc, "21 MiB", high=200)
    """)
    run = suite.run()
    run.assert_outcomes(passed=4, failed=1)
    assert codes(run) == {"test_holds_too_much": ["nothing_fits"]}


@pytest.mark.simulated
def test_with_no_budget_it_is_the_largest_that_keeps_running(suite):
    suite.write("""
        def test_it(gpumem):
            weights, gradients = alloc(4096), []
            def step(n):
                gradients[:] = [alloc(1024)]
                alloc(1024 * n)  # running out here leaves the gradients
                gradients.clear()

            n = gpumem.largest(step, high=100)
            for _ in range(3):
                step(n)
            with pytest.raises(torch.OutOfMemoryError):
                step(n + 1)

        def test_nothing_runs(gpumem):
            gpumem.largest(lambda n: alloc(1 << 20), high=4)
    """)
    run = suite.run()
    run.assert_outcomes(passed=1, failed=1)
    assert codes(run) == {"test_nothing_runs": ["nothing_fits"]}
