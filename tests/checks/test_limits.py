"""The `max_*` checks, on both sides of each limit, and how a breach reaches pytest."""

import pytest
from support import MiB, checks_failed

PROGRAMS = {
    "peak": "alloc(32)",
    "residual": "KEPT.append(alloc(32))",
    "collected": "cycle = [alloc(32)]; cycle.append(cycle); del cycle",
    "reserved": "alloc(32)",
    "non_torch": "ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), 32 * MiB)",
}


@pytest.mark.parametrize("figure", PROGRAMS)
def test_a_limit_holds_to_the_byte(suite, figure):
    suite.write(f"""
        import ctypes

        @pytest.fixture(scope="module", autouse=True)
        def context():
            alloc(1)

        @pytest.mark.gpumem(max_{figure}=32 * MiB)
        def test_at():
            {PROGRAMS[figure]}

        @pytest.mark.gpumem(max_{figure}=32 * MiB - 1)
        def test_above():
            {PROGRAMS[figure]}

        def test_phases(gpumem):
            with gpumem.phase("at", max_{figure}="32 MiB"):
                {PROGRAMS[figure]}
            with gpumem.phase("above", max_{figure}=32 * MiB - 1):
                {PROGRAMS[figure]}
    """)
    run = suite.run()
    if run.tests["test_at"][figure] is None:
        pytest.skip("NVML cannot see this process")
    after_teardown = figure in ("residual", "collected")
    run.assert_outcomes(passed=1 + after_teardown, failed=2 - after_teardown, errors=after_teardown)
    assert checks_failed(run.tests["test_at"]) == []
    assert checks_failed(run.tests["test_above"]) == [f"max_{figure}"]
    [failure] = run.tests["test_phases"]["failures"]
    assert failure["message"].startswith(
        f"{figure} on cuda:0 in phase 'above' is 32.00 MiB (33,554,432 B), "
        f"above max_{figure} of 32.00 MiB (33,554,431 B) by 1 B."
    )
    assert failure["message"].endswith(f"or raise max_{figure}.")


def test_a_limit_holds_on_every_device(suite, two_gpus):
    suite.write("""
        @pytest.mark.gpumem(max_peak="2 MiB")
        @pytest.mark.parametrize("second", [2, 3])
        def test_it(second):
            both = alloc(2, "cuda:0"), alloc(second, "cuda:1")
    """)
    run = suite.run()
    run.assert_outcomes(passed=1, failed=1)
    assert "peak on cuda:1" in run.tests["test_it[3]"]["failures"][0]["message"]


def test_imbalance(suite, two_gpus):
    suite.write("""
        @pytest.mark.gpumem(max_imbalance=2)
        @pytest.mark.parametrize("second", [4, 4.001])
        def test_ratio(second):
            both = alloc(2, "cuda:0"), alloc(second, "cuda:1")

        @pytest.mark.gpumem(max_imbalance=2)
        def test_one_device():
            alloc(2)

        @pytest.mark.gpumem(max_imbalance=100, gpus=2)
        def test_idle_device():
            alloc(2)
    """)
    run = suite.run()
    run.assert_outcomes(passed=1, failed=3)
    assert checks_failed(run.tests["test_ratio[4.001]"]) == ["max_imbalance"]
    assert "needs two devices, and the whole test used 1" in run.text
    assert (
        "is infinite, above max_imbalance of 100; the peaks are cuda:0 2.00 MiB, cuda:1 0 B"
        in run.text
    )


def test_phases_inherit_no_limit(suite):
    suite.write("""
        @pytest.mark.gpumem(max_residual=0)
        def test_it(gpumem):
            with gpumem.phase("load"):
                model = alloc(4)
    """)
    suite.run().assert_outcomes(passed=1)


def test_a_breach_cannot_be_swallowed(suite):
    suite.write("""
        import contextlib, threading

        def test_in_a_thread(gpumem):
            def work():
                with gpumem.phase("work", max_peak=1):
                    alloc(1)
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()

        def test_caught(gpumem):
            with contextlib.suppress(BaseException):
                gpumem.assert_no_leak(lambda: KEPT.append(alloc(1)))

        @pytest.fixture
        def spikes_at_teardown():
            yield
            alloc(2)

        @pytest.mark.gpumem(max_peak="1 MiB")
        def test_teardown(spikes_at_teardown):
            pass
    """)
    suite.run().assert_outcomes(failed=2, passed=1, errors=1)


def test_a_tests_own_failure_is_never_replaced(suite):
    suite.write("""
        import unittest

        pytestmark = pytest.mark.gpumem(max_peak=1, max_residual=0)

        def test_function(gpumem):
            with gpumem.phase("work", max_peak=1):
                KEPT.append(alloc(1))
            raise KeyError("mine")

        class Case(unittest.TestCase):
            def test_it(self):
                KEPT.append(alloc(1))
                self.fail("mine too")
    """)
    run = suite.run()
    run.assert_outcomes(failed=2)
    run.stdout.fnmatch_lines(["FAILED*KeyError: 'mine'", "FAILED*AssertionError: mine too"])
    run.stdout.fnmatch_lines(["*- gpumem -*", "peak on cuda:0 in phase 'work' is 1.00 MiB*"])
    assert {test["verdict"] for test in run.tests.values()} == {"failed"}


def test_a_breach_that_xfail_absorbs_still_shows(suite):
    suite.write("""
        @pytest.mark.xfail(strict=True)
        @pytest.mark.gpumem(max_peak=1)
        def test_it():
            alloc(1)
    """)
    run = suite.run()
    run.assert_outcomes(xfailed=1)
    test = run.tests["test_it"]
    assert (test["verdict"], test["outcome"], checks_failed(test)) == (
        "failed",
        "xfailed",
        ["max_peak"],
    )
    run.stdout.fnmatch_lines(["max_peak: test_it.py::test_it: peak on cuda:0*"])


def test_report_only_fails_nothing_and_lists_everything(suite):
    suite.write("""
        @pytest.mark.gpumem(max_peak=1, max_residual=1)
        def test_it(gpumem):
            gpumem.assert_no_leak(lambda: KEPT.append(alloc(1)))
    """)
    run = suite.run("--gpumem-report-only", "--gpumem-strict")
    assert run.ret == 0
    assert checks_failed(run.tests["test_it"]) == ["leak", "max_peak", "max_residual", "baseline"]


def test_the_summary_ends_with_the_counts(suite):
    suite.write("""
        @pytest.mark.gpumem(max_peak="1 MiB", baseline=False)
        @pytest.mark.parametrize("mib", [1, 2])
        def test_gated(mib):
            alloc(mib)

        def test_new(gpumem):
            alloc(3)

        def test_skips(gpumem):
            pytest.skip()
    """)
    run = suite.run()
    run.stdout.fnmatch_lines(
        [
            "*= GPU memory on * =*",
            "test_it.py::test_new * 3.00 MiB * no baseline",
            "gpumem: 2 gated (1 failed), 1 with no baseline, 1 not measured",
        ]
    )
    assert run.tests["test_new"]["peak"] == 3 * MiB


def test_running_out_of_memory_is_seen_though_a_server_catches_it(suite, monkeypatch):
    suite.write('''
        import os, subprocess, sys

        SERVER = """if True:
            import sys, torch
            torch.empty(1, device="cuda")
            for mib in sys.stdin:
                try:
                    print(len(torch.empty(int(mib) << 20, dtype=torch.uint8, device="cuda")))
                except torch.OutOfMemoryError:
                    print(503)
        """

        @pytest.fixture(scope="module")
        def request_of():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen([sys.executable, "-uc", SERVER], text=True, **pipes) as server:
                def request(mib):
                    print(mib, file=server.stdin, flush=True)
                    server.stdout.readline()
                request(0)
                yield request

        def test_baseline(request_of, gpumem):
            request_of(os.environ["MIB"])

        @pytest.mark.gpumem(max_peak="100 MiB", baseline=False)
        def test_limit(request_of):
            request_of(os.environ["MIB"])

        @pytest.mark.gpumem(max_peak="1 TiB", baseline=False)
        def test_largest(request_of, gpumem):
            assert gpumem.largest(lambda n: request_of(4**n), "64 MiB", high=20) == 3
    ''')
    monkeypatch.setenv("MIB", "10")
    suite.run("--gpumem-update-baselines", "-k", "test_baseline").assert_outcomes(
        passed=1, deselected=2
    )
    [file] = suite.baselines().values()
    assert b'"children": 1' in file
    monkeypatch.setenv("MIB", str(1 << 20))
    tests = suite.run("--gpumem-strict").tests
    assert {name: (checks_failed(test), test["outcome"]) for name, test in tests.items()} == {
        "test_baseline": (["baseline"], "failed"),
        "test_limit": (["strict"], "failed"),
        "test_largest": ([], "passed"),
    }


def test_resetting_torchs_counts_hides_no_refused_allocation(suite):
    suite.write("""
        @pytest.mark.gpumem(max_peak="1 GiB", baseline=False)
        @pytest.mark.parametrize("refused", [True, False])
        def test_it(refused):
            alloc(1)
            if refused:
                with pytest.raises(torch.OutOfMemoryError):
                    alloc(1 << 20)
            torch.cuda.reset_accumulated_memory_stats()
    """)
    run = suite.run("--gpumem-strict")
    run.assert_outcomes(failed=1, passed=1)
    [failure] = run.tests["test_it[True]"]["failures"]
    assert "an allocation ran out of memory" in failure["message"]


def test_a_skip_hides_neither_a_breach_nor_running_out_of_memory(suite, monkeypatch):
    suite.write("""
        import os

        def skip_unless_it_fits(mib):
            try:
                alloc(mib)
            except torch.OutOfMemoryError:
                pytest.skip("the card is too small")

        def test_once_fitted(gpumem):
            skip_unless_it_fits(int(os.environ["MIB"]))

        def test_never_fitted(gpumem):
            skip_unless_it_fits(1 << 20)

        def test_skips_for_its_own_reasons(gpumem):
            if os.environ["MIB"] != "1":
                pytest.skip()

        def test_breach_first(gpumem):
            with gpumem.phase("work", max_peak=MiB):
                alloc(min(int(os.environ["MIB"]), 2))
            pytest.skip()
    """)
    monkeypatch.setenv("MIB", "1")
    suite.run("--gpumem-update-baselines").assert_outcomes(passed=2, skipped=2)
    monkeypatch.setenv("MIB", str(1 << 20))
    run = suite.run()
    run.assert_outcomes(skipped=4, errors=2)
    assert {name: checks_failed(test) for name, test in run.tests.items()} == {
        "test_once_fitted": ["baseline"],
        "test_never_fitted": [],
        "test_skips_for_its_own_reasons": [],
        "test_breach_first": ["max_peak"],
    }
