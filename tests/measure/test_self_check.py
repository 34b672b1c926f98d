"""A torch that behaves in a new way gives figures that are "not measured", and no wrong ones."""

import pytest
from support import KEEPS_WORKSPACES, STRICT, MiB

TEST = """
    @pytest.mark.gpumem(estimate="2 MiB", baseline=False)
    def test_it():
        square = torch.ones(512, 512, device="cuda")
        square @ square
"""
REWRITE_SNAPSHOTS = """
    snapshot = torch._C._cuda_memorySnapshot

    def rewritten(*args):
        taken = snapshot(*args)
        change(taken)
        return taken

    torch._C._cuda_memorySnapshot = rewritten
"""


@pytest.fixture
def next_release(suite, monkeypatch):
    """Changes torch from a conftest.py, until this test ends."""
    import torch

    for name in ("_cuda_memorySnapshot", "_cuda_memoryStats", "_cuda_clearCublasWorkspaces"):
        monkeypatch.setattr(torch._C, name, getattr(torch._C, name))
    return lambda source: suite.write(source, "conftest.py")


def test_todays_torch_passes_the_check_and_pays_nothing_for_it(suite):
    suite.write("""
        AT_IMPORT = torch.cuda.max_memory_allocated()  # earlier tests may have left something

        def test_it(gpumem):
            with gpumem.phase("first"):
                tensor = alloc(3)
                held = torch.cuda.memory_allocated()  # its block may be a little larger
                del tensor
            assert torch.cuda.max_memory_allocated() == max(AT_IMPORT, held)
            with gpumem.phase("second"):
                pass
    """)
    import torch

    torch.cuda.reset_peak_memory_stats()
    run = suite.run()
    test = run.tests["test_it"]
    assert (run.ret, test["peak"], test["own_peak"], test["notes"]) == (0, 3 * MiB, 3 * MiB, [])
    assert [test["phases"][1][name] for name in ("peak", "reserved", "residual")] == [0, 0, 0]


def test_a_history_of_rounded_sizes_gives_no_own_peak(suite, next_release):
    next_release(f"""
    def change(taken):
        for events in taken["device_traces"]:
            for event in events:
                event["size"] = -(-event["size"] // 512) * 512
    {REWRITE_SNAPSHOTS}""")
    suite.write(TEST)
    run = suite.run(STRICT, "-v")
    assert (run.ret, run.tests["test_it"]["own_peak"]) == (1, None)
    assert "upgrade pytest-gpumem" in run.text


def test_counters_of_rounded_sizes_give_no_figure(suite, next_release):
    next_release("""
    stats = torch._C._cuda_memoryStats

    def rounded(device):
        found = stats(device)
        return found | {"requested_bytes": dict(found["allocated_bytes"])}

    torch._C._cuda_memoryStats = rounded
    """)
    suite.write(TEST)
    run = suite.run(STRICT)
    assert (run.ret, run.tests["test_it"]["peak"]) == (1, None)
    assert "upgrade pytest-gpumem" in run.text


def test_a_workspace_that_is_taken_in_a_new_way_gives_no_own_peak(suite, monkeypatch):
    from pytest_gpumem.measure.cuda import self_check

    multiply = self_check._mm

    def with_scratch(left, right, out):
        left.new_empty(MiB)
        multiply(left, right, out=out)

    monkeypatch.setattr(self_check, "_mm", with_scratch)
    suite.write(TEST)
    run = suite.run(STRICT)
    test = run.tests["test_it"]
    assert (run.ret, test["own_peak"], test["residual"]) == (1, None, 0)
    assert test["peak"] > 2 * MiB


@pytest.mark.skipif(not KEEPS_WORKSPACES, reason="this torch keeps none")
def test_a_workspace_that_cannot_be_freed_is_no_residual(suite, next_release):
    next_release("torch._C._cuda_clearCublasWorkspaces = lambda: None")
    suite.write("""
        @pytest.mark.gpumem(max_residual=0)
        def test_it():
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
    """)
    assert suite.run().tests["test_it"]["residual"] is None


def test_a_log_of_pinned_memory_that_misses_blocks_gives_no_figure(suite, next_release):
    from pytest_gpumem.measure.cuda import history

    if not history.HAS_PINNED:
        pytest.skip("this torch logs no pinned memory")
    next_release(f"""
    def change(taken):
        taken["host_traces"] = []
    {REWRITE_SNAPSHOTS}""")
    suite.write("""
        def test_it(gpumem):
            alloc(1)
            with gpumem.phase("first"):
                torch.empty(9 * MiB, dtype=torch.uint8, pin_memory=True)
    """)
    assert suite.run().tests["test_it"]["phases"][0]["pinned"] is None


def test_a_pools_snapshot_drops_no_reference_to_its_id(suite):
    """From the 257th pool on, Python would free such a number while it is in use."""
    suite.write("""
        import sys
        from pytest_gpumem.measure.cuda import history

        def test_it():
            pool = 0, int("100000")
            alloc(1)
            before = sys.getrefcount(pool[1])
            segments = history.segments_of(pool)
            after = sys.getrefcount(pool[1])
            assert (segments, after >= before) == ([], True)
    """)
    suite.run().assert_outcomes(passed=1)
