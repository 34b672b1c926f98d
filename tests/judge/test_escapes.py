"""Recorded work that gets out of the gate's sight fails, with no option."""

import pytest
from support import COMPLETE, UPDATE, codes

SUITE = """
    import contextlib, os, subprocess, sys

    BAD = bool(os.environ.get("BAD"))
    pytestmark = pytest.mark.gpumem

    def test_catches():
        alloc(100)
        with contextlib.suppress(torch.OutOfMemoryError):
            alloc(1 << 20 if BAD else 1)

    def test_always_caught():
        alloc(100)
        with contextlib.suppress(torch.OutOfMemoryError):
            alloc(1 << 20)

    def test_gives_up():
        try:
            alloc(1 << 20 if BAD else 1)
        except torch.OutOfMemoryError:
            pytest.xfail("too large")

    def test_records_history():
        alloc(1)
        if BAD:
            torch.cuda.memory._record_memory_history()
            alloc(1)
            torch.cuda.memory._record_memory_history(enabled=None)

    def test_loses_its_child():
        program = "import ctypes, time, torch; x = torch.ones(9, device='cuda'); time.sleep(0.2)"
        subprocess.run([sys.executable, "-c", program + "; ctypes.string_at(0)" * BAD])
"""


def test_each_way_out_fails_until_it_is_recorded(suite, monkeypatch):
    suite.write(SUITE)
    assert suite.run(UPDATE).ret == 0
    monkeypatch.setenv("BAD", "1")
    run = suite.run()
    assert codes(run) == {
        "test_catches": ["caught_running_out"],
        "test_gives_up": ["skipped_for_room"],
        "test_records_history": ["lost_figures"],
        "test_loses_its_child": ["lost_figures"],
    }
    run.assert_outcomes(failed=3, errors=1, passed=1, xfailed=1)
    suite.run(UPDATE)
    assert suite.run("-k", "not gives_up").ret == 0
    assert suite.line("test_records_history")["own_peak"]  # it is gated again once it is measured
    monkeypatch.delenv("BAD")
    assert suite.run(COMPLETE, "-k", "not child").ret == 0


def test_a_recorded_test_that_bypasses_torchs_counters_fails(suite):
    source = """
        def test_it(gpumem):
            alloc(1)
            torch.cuda.memory.caching_allocator_enable({})
            torch.cuda.memory.caching_allocator_enable(True)
    """
    suite.write(source.format(False))
    assert suite.run().ret == 0
    suite.write(source.format(True))
    suite.run(UPDATE)
    suite.write(source.format(False))
    assert codes(suite.run()) == {"test_it": ["not_measured"]}


@pytest.mark.parametrize(
    ("then", "now", "fell_back"),
    [(640, 0.99, True), (640, 1, False), (50, 0.49, True), (50, 0.5, False)],
)
def test_a_fallback_to_the_cpu_may_leave_its_inputs_on_the_card(suite, then, now, fell_back):
    suite.write(f"def test_it(gpumem): alloc({then})")
    suite.run(UPDATE)
    suite.write(f"def test_it(gpumem): alloc({now})")
    assert codes(suite.run()) == ({"test_it": ["used_no_gpu"]} if fell_back else {})


@pytest.mark.parametrize("value", ["None", "ENGINES['main']"], ids=["hidden", "yielded"])
def test_a_teardown_that_stops_letting_go_fails_until_it_is_recorded(suite, value):
    source = f"""
        ENGINES = dict()

        @pytest.fixture(scope="module")
        def engine():
            ENGINES["main"], ENGINES["cached"] = alloc(500), alloc(30)
            yield {value}
            {{}}

        def test_it(gpumem, engine): alloc(2)
    """
    suite.write(source.format("del ENGINES['main']"))
    suite.run(UPDATE)
    assert suite.run(COMPLETE).ret == 0
    suite.write(source.format("ENGINES.clear()"))
    assert suite.run().ret == 0
    suite.write(source.format("pass"))
    run = suite.run()
    assert (run.ret, codes(run)) == (1, {"test_it": ["no_longer_releases"]})
    suite.run(UPDATE)
    assert suite.run(COMPLETE).ret == 0
