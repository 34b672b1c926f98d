"""A test keeps every figure, however long it runs and whatever ran before it."""

import pytest
from support import COMPLETE, UPDATE, MiB, checks_failed, failed, figures

from pytest_gpumem.measure.cuda import history

SWAP = """
    import os

    @pytest.fixture(scope="module")
    def older():
        return [alloc(100)]

    @pytest.mark.gpumem
    def test_it(older):
        older.clear()
        if os.environ.get("OWN_HISTORY"):
            torch.cuda.memory._record_memory_history(stacks="python")
        for _ in range(int(os.environ.get("ALLOCATIONS", 0))):
            torch.empty(1, device="cuda")
        alloc(int(os.environ.get("MIB", 10)))
        if os.environ.get("OWN_HISTORY"):
            torch.cuda.memory._record_memory_history(None)
"""


def test_a_rise_is_caught_past_the_size_of_torchs_history(suite, monkeypatch):
    suite.write(SWAP)
    suite.run(UPDATE)
    monkeypatch.setenv("ALLOCATIONS", str(history.MAX_EVENTS // 2 + 10_000))
    same = suite.run(COMPLETE)
    assert (same.ret, same.tests["test_it"]["own_peak"]) == (0, 10 * MiB)
    monkeypatch.setenv("MIB", "99")
    assert checks_failed(suite.run().tests["test_it"]) == ["baseline"]


def test_an_update_keeps_a_figure_that_it_could_not_measure(suite, monkeypatch):
    suite.write(SWAP)
    suite.run(UPDATE)
    with monkeypatch.context() as patch:
        patch.setenv("OWN_HISTORY", "1")
        run = suite.run(UPDATE)
    assert run.tests["test_it"]["own_peak"] is None
    assert "own_peak of test_it.py::test_it" in run.text
    assert suite.line("test_it")["own_peak"] == 10 * MiB
    monkeypatch.setenv("MIB", "99")
    assert failed(suite.run()) == {"test_it"}


def test_a_figure_stays_recorded_when_also_gate_goes(suite):
    source = "@pytest.mark.gpumem({})\ndef test_it(): alloc(1)"
    suite.write(source.format("also_gate='reserved'"))
    suite.run(UPDATE)
    before = suite.baselines()
    suite.write(source.format(""))
    suite.run(UPDATE)
    assert suite.baselines() == before


@pytest.mark.parametrize("mark", ["@pytest.mark.gpumem", ""])
def test_a_history_that_is_left_on_blinds_no_later_test(suite, mark):
    suite.write(f"""
        @pytest.mark.gpumem
        def test_first(): alloc(1)

        {mark}
        def test_leaves_it_on():
            alloc(1)
            torch.cuda.memory._record_memory_history(stacks="python")

        @pytest.mark.gpumem
        def test_next(): alloc(3)
    """)
    assert figures(suite.run().tests["test_next"], "peak", "own_peak") == (3, 3)


def test_nor_does_one_that_is_left_on_in_a_server(suite):
    suite.write("""
        import subprocess, sys

        SERVER = "import sys, torch\\nfor line in sys.stdin: eval(line); print(flush=True)"

        @pytest.fixture(scope="module")
        def ask():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
                def ask(line):
                    print(line, file=server.stdin, flush=True)
                    server.stdout.readline()
                ask("torch.empty(1, device='cuda')")
                yield ask

        def test_leaves_it_on(gpumem, ask):
            ask("torch.cuda.memory._record_memory_history(stacks='python')")

        def test_next(gpumem, ask):
            ask("torch.empty(3 << 18, device='cuda')")
    """)
    assert figures(suite.run().tests["test_next"], "peak", "own_peak") == (3, 3)


def test_a_test_with_its_own_history_pins_nothing_whatever_is_held(suite):
    suite.write("""
        def test_pins(gpumem):
            alloc(1)
            KEPT.append(torch.empty(MiB, pin_memory=True))

        def test_records(gpumem):
            torch.cuda.memory._record_memory_history(stacks="python")
            alloc(1)
            torch.cuda.memory._record_memory_history(None)
    """)
    assert figures(suite.run().tests["test_records"], "pinned", "pinned_residual") == (0, 0)


def test_reading_the_history_drops_no_reference(suite):
    suite.write("""
        import sys
        from pytest_gpumem.measure.cuda.history import _NO_POOL

        def test_it(gpumem):
            before = sys.getrefcount(_NO_POOL[0])
            for _ in range(3):
                with gpumem.phase("work"):
                    alloc(1)
            after = sys.getrefcount(_NO_POOL[0])
            assert after >= before
    """)
    suite.run().assert_outcomes(passed=1)


def test_a_wider_fixture_keeps_the_history_that_it_turned_on(suite):
    suite.write("""
        @pytest.fixture(scope="module")
        def recording():
            alloc(1)
            torch.cuda.memory._record_memory_history(stacks="python")
            yield
            torch.cuda.memory._record_memory_history(None)

        @pytest.mark.gpumem
        @pytest.mark.parametrize("mib", [1, 2])
        def test_it(recording, mib):
            alloc(mib)
            events = torch.cuda.memory._snapshot()["device_traces"][0]
            assert sum(event["action"] == "alloc" for event in events) == mib
    """)
    suite.run().assert_outcomes(passed=2)
