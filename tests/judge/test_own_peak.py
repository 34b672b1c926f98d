"""Freeing older memory hides nothing, and a small model's growth shows."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import pytest
from baselines.recording import store_at
from support import COMPLETE, STRICT, UPDATE, KiB, MiB, checks_failed, codes, failed, figures, phase

from pytest_gpumem import cli, load_results

RELEASED = Path(__file__).parents[1] / "formats" / "project-1"

SWAP = """
    @pytest.fixture(scope="module")
    def engine():
        return {{"cache": alloc(64)}}

    def test_it(engine, gpumem):
        with gpumem.phase("swap"):
            {0}
"""


def test_it_counts_only_a_sections_own_blocks(suite):
    suite.write("""
        def test_it(gpumem):
            older = alloc(8)
            with gpumem.phase("outer") as outer:
                first = alloc(2)
                with gpumem.phase("inner"):
                    del older, first
                    a = torch.ones(512, 512, device="cuda")
                    a @ a
                alloc(3)
            assert outer.own_peak == outer.devices[0].own_peak == 4 * MiB
    """)
    run = suite.run()
    run.assert_outcomes(passed=1)
    test = run.tests["test_it"]
    assert figures(test, "own_peak") + figures(phase(test, "outer/inner"), "own_peak") == (10, 2)
    assert list(load_results(suite.path / "results.json")["own_peak"]) == [10 * MiB]


@pytest.mark.parametrize(
    ("now", "figure"),
    [
        ("del engine['cache']; engine['cache'] = alloc(8)", None),
        ("del engine['cache']; engine['cache'] = alloc(8); alloc(40)", "own_peak"),
        ("engine['cache'] = alloc(8)", "peak"),  # the old one now outlives the new one's making
        ("KEPT.append(engine.pop('cache')); engine['cache'] = alloc(8)", "peak"),
    ],
)
def test_freeing_an_older_cache_hides_nothing(suite, now, figure):
    suite.write(SWAP.format("del engine['cache']; engine['cache'] = alloc(8)"))
    suite.run(UPDATE)
    suite.write(SWAP.format(now))
    failures = suite.run(STRICT).tests["test_it"]["failures"]
    assert [f["message"].split()[0] for f in failures][:1] == ([figure] if figure else [])


@pytest.mark.parametrize(("leak", "fails"), [(1 / 16, False), (1 / 16 + 1 / MiB, True)])
def test_a_leak_under_the_peak_and_behind_a_free_is_caught(suite, leak, fails):
    suite.write(SWAP.format("del engine['cache']; alloc(30)"))
    suite.run(UPDATE)
    suite.write(SWAP.format(f"del engine['cache']; alloc(30); KEPT.append(alloc({leak}))"))
    run = suite.run(STRICT)
    assert (run.ret, "64.00 KiB held by KEPT" in run.text) == (fails, fails)


@pytest.mark.parametrize(("extra", "failures"), [(64 * KiB, []), (64 * KiB + 1, ["baseline"])])
def test_its_tolerance_has_a_floor_of_64_kib(suite, extra, failures):
    suite.write("def test_it(gpumem): alloc(0.125)")
    suite.run(UPDATE)
    suite.write(f"def test_it(gpumem): alloc(0.125 + {extra} / MiB)")
    assert checks_failed(suite.run().tests["test_it"]) == failures


def test_its_limit_holds_to_the_byte(suite):
    suite.write("""
        @pytest.mark.parametrize("limit", [MiB, MiB - 1])
        def test_it(gpumem, limit):
            older = alloc(4)
            with gpumem.phase("work", max_own_peak=limit, max_peak=0):
                del older
                alloc(1)
    """)
    assert sorted(map(checks_failed, suite.run().tests.values())) == [[], ["max_own_peak"]]


def test_a_test_that_keeps_it_from_being_measured_fails(suite):
    source = """
        def test_it(gpumem):
            torch.cuda.init()
            torch.cuda.memory._record_memory_history({0}, stacks="python")
            alloc(1)
            torch.cuda.memory._record_memory_history(None)
    """
    suite.write("def test_it(gpumem): alloc(1)")
    suite.run(UPDATE)
    suite.write(source.format("'all'"))
    run = suite.run()
    assert (codes(run), run.tests["test_it"]["own_peak"]) == ({"test_it": ["lost_figures"]}, None)


@pytest.mark.parametrize("profiled_builds", [True, False])
def test_a_buffer_that_the_profile_builds_is_no_room_for_later_work(suite, profiled_builds):
    suite.write(f"""
        def run(state, mib):
            if not state:
                state["buffer"] = alloc(50)
            alloc(mib)

        @pytest.mark.parametrize("extra", [0, 1])
        @pytest.mark.parametrize("fresh", [False, True])
        def test_it(gpumem, extra, fresh):
            state, other = {{}}, {{}}
            if not {profiled_builds}:
                run(state, 0), run(other, 0)
            estimate = gpumem.profile(lambda: run(state, 10))
            with gpumem.phase("serve", estimate=estimate):
                run(other if fresh else state, 10 + extra / MiB)
    """)
    assert failed(suite.run()) == {"test_it[False-1]", "test_it[True-1]"}


def as_migrated(entry):
    groups = entry.keys() & {"phases", "fixtures"}
    inner = {g: {name: as_migrated(record) for name, record in entry[g].items()} for g in groups}
    return entry | inner | {"migrated_from": 1}


@pytest.mark.simulated
class TestTheFirstReleasesFiles:
    """project-1 was recorded, and its results saved, by commit 1080551."""

    @pytest.fixture(autouse=True)
    def project(self, suite):
        shutil.copytree(RELEASED, suite.path, dirs_exist_ok=True)
        (suite.path / "suite.txt").rename(suite.path / "test_it.py")

    @pytest.mark.parametrize(("extra", "status"), [(0, 0), (MiB, 0), (MiB + 1, 1)])
    def test_they_gate_as_they_did(self, suite, monkeypatch, extra, status):
        monkeypatch.setenv("EXTRA", str(extra))
        before, run = suite.baselines(), suite.run(COMPLETE)
        assert (run.ret, len(failed(run)), suite.baselines()) == (status, 3 * status, before)

    @staticmethod
    def entries(suite):
        with store_at(suite.path / "baselines").editing([]) as document:
            return {key.nodeid: entry for key, entry in document.items()}

    def test_an_update_keeps_every_entry_and_brings_the_new_figure(self, suite):
        [before] = (json.loads(data) for data in suite.baselines().values())
        suite.run(UPDATE, "-k", "training")
        after = self.entries(suite)
        updated, recorded = (
            after.pop("test_it.py::test_training"),
            before["tests"].pop("test_it.py::test_training")["1 gpu"],
        )
        assert (
            after == {test: as_migrated(by["1 gpu"]) for test, by in before["tests"].items()} != {}
        )
        assert updated["peak"] == recorded["peak"] > updated["own_peak"]
        assert suite.run(COMPLETE).ret == 0

    def test_their_results_are_accepted_and_compared(self, suite):
        before = self.entries(suite)
        shutil.rmtree(suite.path / "baselines")
        assert cli.main(["accept", "released.json"]) == 0
        assert self.entries(suite) == before
        assert suite.run(STRICT).ret == 0
        # They come from torch 2.14, and 2.11 gives cuBLASLt another 1 MiB of workspace.
        grew = importlib.metadata.version("torch").startswith("2.11.")
        assert cli.main(["compare", "released.json", "results.json", "--fail-above=0"]) == grew


def test_a_higher_load_does_not_hide_a_rise_that_sits_on_a_workspace(suite):
    source = """
        def test_it(gpumem):
            alloc(12)
            square = torch.ones(8, 8, device="cuda")
            held = alloc({})
            square @ square
    """
    suite.write(source.format(6))
    suite.run(UPDATE)
    suite.write(source.format(7))
    assert suite.run().ret == 0
    suite.write(source.format(8))
    run = suite.run()
    assert run.ret == 1
    assert "peak on cuda:0 in the whole test rose by 2.00 MiB" in run.text
