"""`gpumem.sweep` and `gpumem.largest`."""

import pytest
from support import MiB, checks_failed

TOO_MUCH = 1 << 20  # MiB


def failed(run):
    return {name: checks_failed(test) for name, test in run.tests.items() if test["failures"]}


def test_points_have_figures_a_table_and_baselines(suite, monkeypatch):
    suite.write("""
        import os

        def test_it(gpumem):
            extra = int(os.environ.get("EXTRA", 0))

            def run(dtype, n):
                return alloc(n * dtype.itemsize + extra * (n == 1))

            sweep = gpumem.sweep(run, dtype=[torch.int8, torch.half], n=range(1, 12, 10))
            table = sweep.to_pandas()
            assert list(table.columns[:4]) == ["dtype", "n", "device", "peak"]
            assert list(table.peak // MiB) == [1 + extra, 11, 2 + extra, 22]
            assert sweep.points[1].arguments == {"dtype": torch.int8, "n": 11}
    """)
    run = suite.run("--gpumem-update-baselines")
    run.assert_outcomes(passed=1)
    [sweep] = run.tests["test_it"]["sweeps"]
    assert sweep["points"][3] == {
        "point": {"dtype": "torch.float16", "n": 11},
        "phase": "sweep[dtype=torch.float16,n=11]",
        "peak": 22 * MiB,
        "estimate": None,
        "out_of_memory": False,
    }
    assert suite.run("--gpumem-strict").ret == 0
    monkeypatch.setenv("EXTRA", "2")
    assert [failure["phase"] for failure in suite.run().tests["test_it"]["failures"]] == [
        "sweep[dtype=torch.int8,n=1]",
        "sweep[dtype=torch.float16,n=1]",
    ]


def test_an_undershoot_names_the_worst_point(suite):
    suite.write("""
        @pytest.mark.parametrize("allowed", [11, 12])
        def test_it(gpumem, allowed):
            gpumem.sweep(
                lambda n: alloc(n), n=[2, 16, 8], estimate="4 MiB", max_undershoot=allowed * MiB
            )

        def test_function(gpumem):
            gpumem.sweep(lambda n: alloc(n * n), n=[1, 4, 3], estimate=lambda n: n * MiB)
    """)
    run = suite.run()
    assert failed(run) == {"test_it[11]": ["estimate"], "test_function": ["estimate"]}
    assert "misses at 2 of 3 points; at the worst, peak on cuda:0 in phase 'sweep[n=4]'" in run.text


def test_running_out_of_memory_is_a_result_and_leaves_nothing(suite):
    suite.write(f"""
        def run(mib):
            cycle = [alloc(8)]
            cycle.append(cycle)
            alloc(mib)

        def test_result(gpumem):
            sweep = gpumem.sweep(run, mib=[{TOO_MUCH}, 1])
            outcomes = [(point.out_of_memory, point.peak) for point in sweep.points]
            assert outcomes == [(True, None), (False, 9 * MiB)]
            assert sweep.points[0].measurement.residual == 0
            assert sweep.to_pandas().peak.isna().tolist() == [True, False]

        def test_estimated_to_fit(gpumem):
            gpumem.sweep(run, mib=[{TOO_MUCH}], estimate="1 GiB")

        def test_other_errors_are_the_tests_own(gpumem):
            with pytest.raises(RuntimeError, match="negative"):
                gpumem.sweep(run, mib=[-1])
    """)
    run = suite.run()
    run.assert_outcomes(passed=2, failed=1)
    assert [phase["peak"] for phase in run.tests["test_result"]["phases"]] == [None, 9 * MiB]
    assert (
        "ran out of memory: it needed at least 1.00 TiB, and its estimate is 1.00 GiB" in run.text
    )


def test_a_point_that_no_longer_fits_fails_its_baseline(suite):
    source = "def test_it(gpumem): gpumem.sweep(lambda n: alloc(n * {}), n=[1])"
    suite.write(source.format(1))
    suite.run("--gpumem-update-baselines")
    suite.write(source.format(TOO_MUCH))
    assert failed(suite.run()) == {"test_it": ["baseline"]}


def test_assert_below(suite):
    suite.write(f"""
        def variants(gpumem, int8):
            sizes = {{"int8": int8, "fp16": lambda n: 2 * n}}
            run = lambda quant, n: alloc(sizes[quant](n))
            return gpumem.sweep(run, quant=list(sizes), n=[1, 2, 4])

        @pytest.mark.parametrize("ratio", [0.5, 0.51])
        def test_ratio(gpumem, ratio):
            variants(gpumem, lambda n: n).assert_below("quant", "int8", "fp16", ratio=ratio)

        def test_loses_when_long(gpumem):
            variants(gpumem, lambda n: n * n).assert_below("quant", "int8", "fp16")

        def test_first_runs_out(gpumem):
            variants(gpumem, lambda n: {TOO_MUCH}).assert_below("quant", "int8", "fp16")

        def test_second_runs_out(gpumem):
            variants(gpumem, lambda n: {TOO_MUCH}).assert_below("quant", "fp16", "int8")
    """)
    run = suite.run()
    assert failed(run) == {
        "test_ratio[0.5]": ["assert_below"] * 3,
        "test_loses_when_long": ["assert_below"] * 2,
        "test_first_runs_out": ["assert_below"] * 3,
    }
    assert "quant=int8 is not below quant=fp16 at n=4: 16.00 MiB" in run.text


@pytest.mark.parametrize(
    ("mib", "max_order", "fails"),
    [
        ("n", 1, False),
        ("500 + n", 1, False),
        ("max(5, n)", 1, False),
        ("max(20, n * 5.12)", 1, False),
        ("max(12, n ** 2)", 1, True),
        ("n ** 1.2", 1, True),
        ("500 + n * n / 16", 1, True),
        ("500 + n * n / 16", 2, False),
        ("7", 0, False),
        ("n", 0, True),
        (f"n if n < 8 else {TOO_MUCH}", 1, True),
    ],
)
def test_assert_growth(suite, mib, max_order, fails):
    suite.write(f"""
        def test_it(gpumem):
            sweep = gpumem.sweep(lambda n, batch: alloc({mib}), n=[8, 1, 4, 2], batch=[1])
            sweep.assert_growth("n", max_order={max_order})
    """)
    assert failed(suite.run()) == ({"test_it": ["assert_growth"]} if fails else {})


def test_a_pass_that_rests_on_a_floor_or_on_padding_says_so(suite):
    suite.write("""
        @pytest.mark.parametrize("mib", ["n", "max(n, 35)", "-(-n // 16) * 16"])
        def test_it(gpumem, mib):
            gpumem.sweep(lambda n: alloc(eval(mib)), n=[10, 20, 40, 50]).assert_growth("n")
    """)
    run = suite.run()
    run.assert_outcomes(passed=3)
    notes = [[n for n in test["notes"] if "growth" in n] for test in run.tests.values()]
    assert sorted(note.partition("only given ")[2] for [note] in filter(None, notes)) == [
        "a floor at the smaller sizes; sweep a larger size to be sure",
        "padding to a multiple of 16",
    ]


@pytest.mark.parametrize(
    ("mib", "sizes", "failure"),
    [
        ("max(n, 35)", [10, 20, 40, 80], "strict"),
        ("max(n, 35)", [10, 20, 40, 80, 160], None),
        ("max(30 + n * n / 200, 35)", [10, 20, 40, 80], "strict"),
        ("max(30 + n * n / 200, 35)", [10, 20, 40, 80, 160], "assert_growth"),
    ],
)
def test_a_strict_run_asks_for_the_size_that_tells_a_line_from_a_square(suite, mib, sizes, failure):
    suite.write(f"""
        @pytest.mark.gpumem(baseline=False)
        def test_it(gpumem):
            gpumem.sweep(lambda n: alloc({mib}), n={sizes}).assert_growth("n")
    """)
    assert failed(suite.run("--gpumem-strict")) == ({"test_it": [failure]} if failure else {})


def test_an_axis_named_like_a_column_keeps_its_values(suite):
    suite.write("""
        def test_it(gpumem):
            table = gpumem.sweep(alloc, mib=[1], device=["cpu", "cuda"]).to_pandas()
            assert (list(table.axis_device), list(table.peak)) == (["cpu", "cuda"], [0, MiB])
    """)
    suite.run().assert_outcomes(passed=1)


def test_largest(suite):
    suite.write(f"""
        @pytest.mark.parametrize("budget,n", [(37 * MiB, 37), (37 * MiB - 1, 36), ("1 GiB", 100)])
        def test_budget(gpumem, budget, n):
            assert gpumem.largest(alloc, budget=budget, low=1, high=100) == n

        def test_out_of_memory(gpumem):
            assert gpumem.largest(lambda n: alloc(n if n < 6 else {TOO_MUCH}), "1 GiB", high=9) == 5

        def test_nothing_fits(gpumem):
            gpumem.largest(alloc, budget="1 MiB", low=2, high=9)
    """)
    run = suite.run()
    run.assert_outcomes(passed=4, failed=1)
    assert "nothing fits the budget of 1.00 MiB (1,048,576 B): even n=2 needs 2.00" in run.text


def test_bad_input_is_named(suite):
    calls = {
        "gpumem.sweep(alloc)": "give at least one axis",
        "gpumem.sweep(alloc, mib=[])": "the axis mib is empty",
        "gpumem.sweep(alloc, mib='12')": "the axis mib must be a list of values, not '12'",
        "gpumem.sweep(alloc, mib=[1, 1])": "the axis mib has 1 twice",
        "gpumem.sweep(alloc, mib=[1]).assert_below('mib', 1, 2)": "2 is not in the sweep; mib is",
        "gpumem.sweep(alloc, mib=[1]).assert_below('mb', 1, 1)": "(did you mean 'mib'?)",
        "gpumem.sweep(alloc, mib=[1, 2]).assert_growth('mib')": "mib needs at least three numbers",
        "gpumem.sweep(alloc, mib=[1, 1.0, 2]).assert_growth('mib')": "it has [1, 1.0, 2]",
        "gpumem.largest(alloc, 'all', high=2)": "gpumem.largest: budget: 'all' is not a size",
        "gpumem.largest(alloc, 1, low=3, high=2)": "high: 2 is not a whole number of at least 3",
    }
    suite.write("\n".join(f"def test_{i}(gpumem): {call}" for i, call in enumerate(calls)))
    run = suite.run("--tb=line")
    run.assert_outcomes(failed=len(calls))
    assert [message for message in calls.values() if message not in run.text] == []


def test_a_long_sweep_shows_progress(suite, monkeypatch):
    suite.write("def test_it(gpumem): gpumem.sweep(alloc, mib=[1, 2])")
    assert "point 2 of 2" not in suite.run().text
    monkeypatch.setattr("pytest_gpumem.api.progress.SECONDS_BETWEEN_LINES", 0)
    assert "gpumem: sweep[mib=2], point 2 of 2" in suite.run().text


def test_state_that_carries_over_is_never_passed_in_silence(suite):
    suite.write("""
        def serve(n):
            KEPT.clear()
            KEPT.append(alloc(n))

        def test_largest(gpumem):
            gpumem.largest(lambda n: KEPT.append(alloc(n)), "100 MiB", high=1000)

        def test_largest_keeps_its_last_result(gpumem):
            KEPT.clear()
            assert gpumem.largest(serve, "100 MiB", high=1000) == 100

        def test_sweep(gpumem):
            KEPT.clear()
            gpumem.sweep(serve, n=[4, 8])

        def test_estimate(gpumem):
            with gpumem.phase("serve", estimate=gpumem.profile(lambda: serve(64))):
                serve(128)
    """)
    run = suite.run()
    assert failed(run)["test_largest"] == ["largest"]
    assert run.tests["test_largest_keeps_its_last_result"]["outcome"] == "passed"
    assert "later points count from there" in run.tests["test_sweep"]["phases"][0]["notes"][0]
    assert "dipped 64.00 MiB" in run.tests["test_estimate"]["phases"][0]["notes"][0]
