"""`--gpumem-complete`, and `also_gate`."""

import pytest
from support import COMPLETE, STRICT, UPDATE, checks_failed, failed

from pytest_gpumem import cli

WHOLE = """
    def test_it(gpumem):
        alloc(100)
        with gpumem.phase("decode"):
            alloc(20)
"""
LOST = {
    "skip mark": ("@pytest.mark.skip\ndef test_it(gpumem): pass", "skipped or xfailed with"),
    "skip": ("def test_it(gpumem): pytest.skip()", "skipped or xfailed with"),
    "module": ("pytest.importorskip('absent')", "skipped or xfailed with"),
    "xfail": ("@pytest.mark.xfail\ndef test_it(gpumem): 1 / 0", "skipped or xfailed with"),
    "opt-out": ("@pytest.mark.gpumem(baseline=False)\ndef test_it(): pass", "not compared, though"),
    "phase": ("def test_it(gpumem): alloc(100)", "phase 'decode' has a baseline and did not run"),
    "gain": (WHOLE.replace("100", "89.9"), "record the gain"),
    "gain in a phase": (WHOLE.replace("20", "17.9"), "record the gain"),
}


@pytest.fixture
def recorded(suite):
    suite.write("def test_other(gpumem): alloc(1)", "test_other.py")
    suite.write(WHOLE)
    suite.run(UPDATE)
    return suite


@pytest.mark.parametrize("loss", LOST)
def test_strict_names_a_lost_check_and_complete_fails_it(recorded, loss):
    source, message = LOST[loss]
    recorded.write(source)
    strict, complete = recorded.run(STRICT), recorded.run(COMPLETE)
    assert (strict.ret, complete.ret) == (0, 1)
    assert message in strict.text
    assert message in complete.text
    assert recorded.run(COMPLETE, "-k", "test_other").ret == 0


def test_it_passes_at_the_edge_of_a_gain_and_its_results_can_be_accepted(recorded):
    recorded.write(WHOLE.replace("100", "90"))
    assert recorded.run(COMPLETE).ret == 0
    recorded.write(WHOLE.replace("100", "50"))
    assert recorded.run("-o", "gpumem_complete=true", "-n", "1").ret == 1
    assert cli.main(["accept", "results.json"]) == 0
    assert recorded.run(COMPLETE).ret == 0


def test_it_is_strict_too(recorded):
    recorded.write("def test_new(gpumem): alloc(1)", "test_new.py")
    assert failed(recorded.run(COMPLETE)) == {"test_new"}


GROWS = """
    import ctypes

    @pytest.fixture(scope="module", autouse=True)
    def context():
        alloc(1)

    {marker}
    def test_it(gpumem):
        with gpumem.phase("work", {keyword}):
            {work}
"""
WORK = {
    "reserved": "alloc(64)",
    "non_torch": "pass",
}
MORE = {
    "reserved": "alloc(32); alloc(64)",  # the same peak, and the first block stays cached
    "non_torch": "ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), 64 * MiB)",
}


@pytest.mark.simulated
@pytest.mark.parametrize("figure", WORK)
@pytest.mark.parametrize("place", ["marker", "phase", "ini", "nowhere"])
def test_also_gate_holds_a_wide_figure_closely(suite, figure, place):
    given = f"also_gate=[{figure!r}]"
    marker, keyword = (
        f"@pytest.mark.gpumem({given})" * (place == "marker"),
        given * (place == "phase"),
    )
    options = ["-o", f"gpumem_also_gate={figure}"] * (place == "ini")
    suite.write(GROWS.format(marker=marker, keyword=keyword, work=WORK[figure]))
    suite.run(UPDATE, *options)
    assert suite.run(COMPLETE, *options).ret == 0
    suite.write(GROWS.format(marker=marker, keyword=keyword, work=MORE[figure]))
    run = suite.run(STRICT, *options)
    assert (run.ret, f"{figure} on cuda:0 in phase 'work' rose" in run.text) == (
        (0, False) if place == "nowhere" else (1, True)
    )


def test_a_figure_that_is_asked_for_and_not_recorded_is_no_baseline(recorded):
    recorded.edit_lines(lambda line: line.pop("reserved"))
    run = recorded.run(STRICT, "-o", "gpumem_also_gate=reserved")
    test = run.tests["test_other"]
    assert (checks_failed(test), test["verdict"]) == (["baseline"], "no baseline")
    assert test["recordable"]


def test_a_wrong_figure_is_named(suite):
    suite.write("@pytest.mark.gpumem(also_gate=['reserve'])\ndef test_it(): pass")
    among = "collected, reserved, non_torch, managed"
    expected = f"'reserve' is not one of {among} (did you mean 'reserved'?)"
    assert f"also_gate: {expected}" in suite.run().text
    assert f"ini key gpumem_also_gate: {expected}" in suite.run("-ogpumem_also_gate=reserve").text
