"""`pytest_gpumem.current()` in a rank or a server, and what else reaches the test from there."""

import pytest
from support import COMPLETE, UPDATE, MiB, failed, figures, fresh_gpu, phase

FORKS = """
    import multiprocessing, os

    def in_children(work, *ranks):
        def run(rank):
            os.environ.update({} if rank is None else {"RANK": str(rank)})
            work(rank)
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=run, args=[rank]) for rank in ranks]
        [child.start() for child in children], [child.join() for child in children]
        assert [child.exitcode for child in children] == [0] * len(ranks)

    @pytest.mark.gpumem
    def test_ranks():
        def train(rank):
            gpumem = pytest_gpumem.current()
            with gpumem.phase("load") as load:  # CUDA starts inside it
                model = alloc(8)
            assert load.residual == 8 * MiB
            with gpumem.phase("step"), gpumem.phase("forward", max_peak="4 MiB", tolerance="5%"):
                alloc(2 + rank * float(os.environ.get("MORE", 0)))
            alloc(100)
        in_children(train, 0, 1)

    @pytest.mark.gpumem(baseline=False)
    @pytest.mark.parametrize("estimate", [MiB, MiB - 1])
    def test_estimate(estimate):
        def serve(_):
            with pytest_gpumem.current().phase("request", estimate=estimate):
                alloc(1)
        in_children(serve, None)

    @pytest.mark.gpumem(baseline=False)
    def test_mistakes():
        def check(_):
            with pytest.raises(pytest.UsageError, match="did you mean 'max_peak'"):
                pytest_gpumem.current().phase("work", max_peek=1)
            with pytest.raises(AttributeError, match="offers only phase"):
                pytest_gpumem.current().sweep
        in_children(check, None)
"""


def test_a_childs_phases_are_shown_limited_and_gated(suite):
    suite.write(FORKS)
    recorded = suite.run_fresh(*fresh_gpu(), UPDATE)
    assert failed(recorded) == {f"test_estimate[{MiB - 1}]"}
    recorded.assert_outcomes(passed=3, failed=1)
    ranks = recorded.tests["test_ranks"]
    assert figures(phase(ranks, "rank 1/load"), "peak", "residual") == (8, 8)
    assert figures(phase(ranks, "rank 0/step/forward"), "peak", "own_peak") == (2, 2)

    run = suite.run_fresh(*fresh_gpu(), COMPLETE, "-k", "ranks", env={"MORE": "3"})
    assert {(f["check"], f["phase"]) for f in run.tests["test_ranks"]["failures"]} == {
        ("max_peak", "rank 1/step/forward"),
        ("baseline", "rank 1/step/forward"),
        ("baseline", "rank 1/step"),
    }


@pytest.mark.simulated
def test_a_fixtures_child_brings_its_phases_and_the_simulators_notes(suite):
    suite.write('''
        import subprocess, sys

        PROGRAM = """if True:
            import torch, pytest_gpumem
            with pytest_gpumem.current().phase("load", max_peak=1):
                torch.ones(2**29, device="cuda").sum().item()
        """

        @pytest.fixture(scope="module")
        def prepared():
            subprocess.run([sys.executable, "-c", PROGRAM], check=True)

        def test_it(prepared, gpumem): pass
    ''')
    test = suite.run().tests["test_it"]
    assert [failure["phase"] for failure in test["failures"]] == ["fixture prepared/load"]
    assert any(note.endswith("read a skipped value") for note in test["fixtures"][0]["notes"])
