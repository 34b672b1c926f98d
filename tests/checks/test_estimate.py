"""`gpumem.profile` and the estimate gate."""

import pytest
from support import MiB, checks_failed, phase


def verdicts(run):
    return {name: checks_failed(test) for name, test in run.tests.items()}


def test_a_profile_of_256_positions_fails_when_8192_are_scored(suite):
    suite.write("""
        def score(hidden, head):
            return (hidden @ head).log_softmax(-1)

        @pytest.mark.parametrize("profiled", [256, 8192])
        def test_it(profiled, gpumem):
            hidden, head = torch.ones(8192, 8, device="cuda"), torch.ones(8, 128, device="cuda")
            estimate = gpumem.profile(lambda: score(hidden[:profiled], head))
            assert estimate.peak == 2 * profiled * 128 * 4
            with gpumem.phase("serve", estimate=estimate):
                score(hidden, head)
    """)
    run = suite.run()
    run.assert_outcomes(passed=1, failed=1)
    # With the workspace on both sides, this would be less than twice the estimate.
    assert "undershoots by 7.75 MiB (32.00 times the estimate)" in run.text
    assert phase(run.tests["test_it[256]"], "serve")["estimate"]["actual"] == 8 * MiB


@pytest.mark.parametrize(
    ("keywords", "passes", "fails"),
    [
        ("", 100, 99),
        ("max_undershoot='10%'", 90, 89),
        ("max_undershoot=5", 95, 94),
        ("max_overshoot='10%'", 110, 111),
        ("max_overshoot=0", 100, 101),
    ],
)
def test_both_sides_of_each_allowance(suite, keywords, passes, fails):
    suite.write(f"""
        @pytest.mark.gpumem(estimate=lambda guess: guess, {keywords})
        @pytest.mark.parametrize("guess,other", [({passes}, 0), ({fails}, 0)])
        def test_it(guess, other):
            torch.empty(100, dtype=torch.uint8, device="cuda")
    """)
    assert verdicts(suite.run()) == {
        f"test_it[{passes}-0]": [],
        f"test_it[{fails}-0]": ["estimate"],
    }


def test_a_peak_before_the_first_matmul_gets_no_credit_for_the_workspace(suite):
    suite.write("""
        @pytest.mark.gpumem(estimate=lambda mib: mib * MiB)
        @pytest.mark.parametrize("mib", [63, 64])
        def test_it(mib):
            alloc(64)
            a = torch.ones(8, 8, device="cuda", requires_grad=True)
            (a @ a).sum().backward()
    """)
    assert verdicts(suite.run()) == {"test_it[63]": ["estimate"], "test_it[64]": []}


def test_a_profile_drops_its_return_value_and_reports_what_is_retained(suite):
    suite.write("""
        def step():
            KEPT.append(alloc(1))
            return alloc(4)

        def test_it(gpumem):
            estimate = gpumem.profile(step)
            assert (estimate.peak, estimate.retained) == (5 * MiB, MiB)
            with gpumem.phase("retains more", estimate=estimate):
                KEPT.append(alloc(5))
    """)
    suite.run().assert_outcomes(passed=1)


def test_a_profile_is_per_device(suite, two_gpus):
    suite.write("""
        def run(first, second):
            return alloc(first, "cuda:0"), alloc(second, "cuda:1")

        @pytest.mark.parametrize("second", [2, 3])
        def test_it(second, gpumem):
            with gpumem.phase("serve", estimate=gpumem.profile(lambda: run(8, 2))):
                run(8, second)
    """)
    assert verdicts(suite.run()) == {"test_it[2]": [], "test_it[3]": ["estimate"]}


@pytest.mark.simulated
def test_non_torch_is_checked_against_its_like_with_its_own_allowance(suite):
    suite.write("""
        import ctypes
        from pytest_gpumem import Estimate

        @pytest.mark.gpumem(estimate=lambda mib: Estimate("1 GiB", non_torch=mib * MiB))
        @pytest.mark.parametrize("mib", [6, 8])
        def test_it(mib):
            alloc(1)
            ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), 8 * MiB)
    """)
    assert verdicts(suite.run()) == {"test_it[6]": ["estimate"], "test_it[8]": []}
    suite.run("-o", "gpumem_non_torch_allowance=2 MiB").assert_outcomes(passed=2)


def test_an_estimate_function_may_name_the_model_and_quant_however_they_were_given(suite):
    suite.write("""
        def weights(model, quant="fp16"):
            return {"tiny": {"fp16": 4, "nf4": 1}}[model][quant] * MiB

        @pytest.mark.gpumem(model="tiny", estimate=weights)
        @pytest.mark.parametrize("quantization", ["fp16", "nf4"])
        def test_it(quantization):
            alloc(4)
    """)
    assert verdicts(suite.run()) == {"test_it[fp16]": [], "test_it[nf4]": ["estimate"]}
