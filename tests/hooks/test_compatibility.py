"""Beside other plugins, and under pytest's own options."""

import xml.etree.ElementTree as ElementTree

import pytest
from support import MiB, checks_failed, fresh_gpu

PAIR = """
    @pytest.mark.gpumem(max_peak="2 MiB", max_residual=0)
    @pytest.mark.parametrize("mib", [2, 3])
    def test_it(mib, gpumem):
        with gpumem.phase("work"):
            alloc(mib)
"""


@pytest.fixture(autouse=True)
def every_plugin(suite, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly")
    suite.pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")


def assert_the_pair_is_told_apart(run):
    run.assert_outcomes(passed=1, failed=1)
    assert [(t["peak"], checks_failed(t)) for t in run.tests.values()] == [
        (2 * MiB, []),
        (3 * MiB, ["max_peak"]),
    ]


@pytest.mark.parametrize(
    "option", ["--timeout=60", "--memray", "--setup-show", "-pno:cacheprovider"]
)
def test_options_change_nothing(suite, option):
    suite.write(PAIR)
    assert_the_pair_is_told_apart(suite.run(option))


def test_a_run_with_no_terminal_still_gates(suite):
    suite.write(PAIR)
    run = suite.run("-pno:terminal")
    assert run.ret == pytest.ExitCode.TESTS_FAILED
    assert sorted(test["outcome"] for test in run.tests.values()) == ["failed", "passed"]


def test_coverage_random_order_and_warnings_as_errors(suite, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS")
    suite.write(PAIR)
    run = suite.run_fresh(*fresh_gpu(), "--cov=.", "-W", "error", "--gpumem-trace")
    assert_the_pair_is_told_apart(run)
    run.stdout.fnmatch_lines(["Using --randomly-seed=*", "test_it.py * 100%"])


def test_last_failed_reruns_a_breach_found_at_teardown(suite):
    suite.write("""
        @pytest.mark.gpumem(max_residual=0)
        @pytest.mark.parametrize("mib", [0, 1])
        def test_it(mib):
            KEPT.append(alloc(mib))
    """)
    suite.run()
    assert list(suite.run("--lf").tests) == ["test_it[1]"]


def test_collect_only_measures_and_writes_nothing(suite):
    suite.write(PAIR)
    run = suite.run("--collect-only", "--gpumem-update-baselines", "--gpumem-strict")
    assert (run.ret, suite.baselines()) == (0, {})
    assert not (suite.path / "results.json").exists()


def test_a_rerun_never_hides_a_breach(suite):
    suite.write("""
        CALLS = []

        @pytest.mark.gpumem(max_peak="1 MiB")
        def test_spikes_once():
            CALLS.append("spike")
            alloc(2 if CALLS.count("spike") == 1 else 1)

        @pytest.mark.gpumem(max_peak="1 MiB")
        def test_spikes_always():
            alloc(2)

        @pytest.mark.gpumem(max_residual=0)
        def test_fills_a_cache():
            if not KEPT:
                KEPT.append(alloc(1))

        @pytest.mark.gpumem(max_peak="1 MiB", max_residual=0)
        def test_flaky_by_itself():
            CALLS.append("flaky")
            held = alloc(1)
            assert CALLS.count("flaky") > 1
    """)
    run = suite.run("--reruns=2", "--gpumem-update-baselines")
    assert run.ret == pytest.ExitCode.TESTS_FAILED
    assert {name: (checks_failed(t), t["outcome"]) for name, t in run.tests.items()} == {
        "test_spikes_once": (["max_peak"], "failed"),
        "test_spikes_always": (["max_peak"], "failed"),
        "test_fills_a_cache": (["max_residual"], "failed"),
        "test_flaky_by_itself": ([], "passed"),
    }
    [file] = suite.baselines().values()
    assert file.count(b"test_it.py::") == 1


@pytest.mark.parametrize(("leak", "failures"), [(0, []), (200, ["baseline", "baseline"])])
def test_a_rerun_never_hides_a_leak_from_the_baseline(suite, leak, failures):
    suite.write("def test_it(gpumem): alloc(10)")
    suite.run("--gpumem-update-baselines")
    suite.write(f"""
        def test_it(gpumem):
            if not KEPT:
                KEPT.append(alloc({leak}))
                raise ConnectionError
            alloc(10)
    """)
    run = suite.run("--reruns=1", "--gpumem-strict")
    assert (run.ret, checks_failed(run.tests["test_it"])) == (bool(leak), failures)


def test_a_rerun_never_hides_a_leak_behind_a_flaky_failure(suite):
    suite.write("""
        @pytest.mark.gpumem(max_residual=0)
        def test_it():
            if not KEPT:
                KEPT.append(alloc(1))
                raise ConnectionError
    """)
    run = suite.run("--reruns=1")
    assert (run.ret, checks_failed(run.tests["test_it"])) == (1, ["max_residual"])


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_subtests(suite):
    suite.write("""
        import unittest

        pytestmark = pytest.mark.gpumem(max_peak="2 MiB")

        @pytest.mark.parametrize("last", [2, 3])
        def test_sizes(subtests, last):
            for mib in (1, last):
                with subtests.test(mib=mib):
                    alloc(mib)

        def test_one_fails(subtests):
            with subtests.test():
                assert False

        def test_one_skips(subtests):
            with subtests.test():
                pytest.skip()

        class Case(unittest.TestCase):
            def test_one_fails(self):
                with self.subTest():
                    self.fail()
    """)
    run = suite.run("--gpumem-update-baselines")
    assert {name: (checks_failed(t), t["recordable"]) for name, t in run.tests.items()} == {
        "test_sizes[2]": ([], True),
        "test_sizes[3]": (["max_peak"], False),
        "test_one_fails": ([], False),
        "test_one_skips": ([], True),
        "Case::test_one_fails": ([], False),
    }


def test_asyncio(suite):
    suite.write("""
        import asyncio

        @pytest.mark.asyncio
        @pytest.mark.gpumem(max_peak="2 MiB", max_residual=0)
        @pytest.mark.parametrize("mib", [2, 3])
        async def test_it(mib, gpumem):
            with gpumem.phase("work"):
                await asyncio.to_thread(alloc, mib)
    """)
    assert_the_pair_is_told_apart(suite.run())


def test_a_timeout_records_nothing_and_spares_the_next_test(suite):
    suite.write("""
        import threading

        @pytest.mark.timeout(0.2, func_only=True)
        def test_hangs(gpumem):
            held = alloc(4)
            threading.Event().wait()

        def test_next(gpumem):
            KEPT.append(alloc(1))
    """)
    tests = suite.run().tests
    assert (tests["test_hangs"]["verdict"], tests["test_hangs"]["recordable"]) == ("failed", False)
    assert (tests["test_next"]["peak"], tests["test_next"]["residual"]) == (MiB, MiB)


def test_junit_carries_the_figures(suite):
    suite.write(PAIR)
    suite.run("--junitxml=junit.xml", "-k", "2")
    values = {p.get("value") for p in ElementTree.parse(suite.path / "junit.xml").iter("property")}
    assert str(2 * MiB) in values


def test_doctests_and_a_fixture_asked_for_late(suite):
    suite.write('''
        def documented():
            """
            >>> alloc(1).numel()
            1048576
            """

        def test_late(request):
            with request.getfixturevalue("gpumem").phase("work", max_peak=1):
                alloc(1)
    ''')
    assert suite.run("--gpumem-all", "--doctest-modules").tests["test_it.documented"]["peak"] == MiB
    run = suite.run()
    assert (run.ret, checks_failed(run.tests["test_late"])) == (1, ["max_peak"])


def test_a_test_may_hunt_through_the_collectors_objects(suite):
    # Holding them breaks a thread that is building a tuple from an iterator.
    suite.write("""
        import gc

        def test_it(gpumem):
            alloc(1)
            gc.freeze()
            for _ in range(100):
                sum(range(200_000))
                held = gc.get_objects()
    """)
    run = suite.run()
    run.assert_outcomes(passed=1)
    assert run.tests["test_it"]["peak"] == MiB
