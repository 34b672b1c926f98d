"""A test under a new name is paired with the baseline of its old one."""

import random

import pytest
from baselines.repository import Git, isolate_git
from support import STRICT, UPDATE

from pytest_gpumem.baselines.likeness import Name, pair_up
from pytest_gpumem.cli import main

PRUNE = "--gpumem-prune-baselines"

BEFORE = """
    pytestmark = pytest.mark.gpumem

    def test_stays(): alloc(1)
    def test_generate(): alloc(10)
    def test_prefill(): alloc(11)
    def test_wrapped(): alloc(12)

    @pytest.mark.parametrize("mib", [20, 40])
    def test_sizes(mib): alloc(mib)

    @pytest.mark.gpumem(model="old")
    def test_filed(): alloc(13)

    def test_phases(gpumem):
        alloc(64)
        with gpumem.phase("decode"): alloc(14)
"""
AFTER = """
    pytestmark = pytest.mark.gpumem

    def test_stays(): alloc(1)
    def test_generate_greedily(): alloc(30)
    def test_prefills(): alloc(11)

    class TestIt:
        def test_wrapped(self): alloc(6)

    @pytest.mark.parametrize("mib", [30, 60], ids=["small", "large"])
    def test_sizes(mib): alloc(mib)

    @pytest.mark.gpumem(model="new")
    def test_filed(): alloc(26)

    def test_phases(gpumem):
        alloc(64)
        with gpumem.phase("decoding"): alloc(28)
"""
PAIRS = [
    "GREW, likely renamed: test_it.py::test_generate -> test_it.py::test_generate_greedily: "
    "peak rose from 10.00 MiB to 30.00 MiB, +20.00 MiB (+200.0%)",
    "likely renamed: test_it.py::test_prefill -> test_it.py::test_prefills: the same figures",
    "likely renamed: test_it.py::test_wrapped -> test_it.py::TestIt::test_wrapped: "
    "peak fell from 12.00 MiB to 6.00 MiB, -6.00 MiB (-50.0%)",
    "GREW, perhaps renamed: test_it.py::test_sizes[20] -> test_it.py::test_sizes[small]: "
    "peak rose from 20.00 MiB to 30.00 MiB, +10.00 MiB (+50.0%)",
    "GREW, perhaps renamed: test_it.py::test_sizes[40] -> test_it.py::test_sizes[large]: "
    "peak rose from 40.00 MiB to 60.00 MiB, +20.00 MiB (+50.0%)",
    "GREW, likely renamed: test_it.py::test_filed under old/none -> under new/none: "
    "peak rose from 13.00 MiB to 26.00 MiB, +13.00 MiB (+100.0%)",
    "GREW, likely renamed: phase 'decode' -> phase 'decoding': peak of phase 'decoding' "
    "rose from 14.00 MiB to 28.00 MiB, +14.00 MiB (+100.0%) [test_it.py::test_phases]",
    "GREW, likely renamed: test_moved.py::test_load -> sub/test_moved.py::test_load: "
    "peak rose from 15.00 MiB to 45.00 MiB, +30.00 MiB (+200.0%)",
]


def pairs(lines):
    return sorted(line for line in lines if " renamed: " in line)


@pytest.fixture
def git(suite, monkeypatch):
    isolate_git(monkeypatch)
    return Git(suite.path)


@pytest.fixture
def renamed(suite, git):
    """A branch that renames in every way, and makes most of those tests grow."""
    suite.write(BEFORE)
    suite.write("def test_load(gpumem): alloc(15)", "test_moved.py")
    suite.run(UPDATE)
    git.commit()
    git("switch", "-c", "tidy")
    (suite.path / "sub").mkdir()
    git("mv", "test_moved.py", "sub")
    suite.write("def test_load(gpumem): alloc(45)", "sub/test_moved.py")
    suite.write(AFTER)
    git.commit()
    return suite


def test_gating_and_updating_name_each_pair_and_its_change(renamed, git):
    plain, strict = renamed.run("--gpumem-markdown=r.md"), renamed.run(STRICT)
    assert (plain.ret, strict.ret) == (0, 1)
    assert pairs(plain.outlines) == pairs(strict.outlines) == sorted(PAIRS)
    assert PAIRS[0] in plain.tests["test_generate_greedily"]["notes"]
    assert "GREW, likely renamed" in (renamed.path / "r.md").read_text()
    assert git("status", "--porcelain", "baselines") == ""

    assert pairs(renamed.run(UPDATE, PRUNE).outlines) == sorted(PAIRS)
    folders = {name.partition("/")[0] for name in renamed.baselines()}
    assert folders == {"new", "test_it.py", "sub--test_moved.py"}
    after = renamed.run("--gpumem-complete")
    assert (after.ret, pairs(after.outlines)) == (0, [])

    git.commit()
    git("switch", "main")
    assert renamed.run("--gpumem-complete").ret == 0


def test_workers_find_the_same_pairs_in_an_update_that_prunes_nothing(renamed):
    run = renamed.run(UPDATE, "-n", "1")
    assert pairs(run.outlines) == sorted(PAIRS)
    assert "check them before you commit. --gpumem-prune-baselines drops" in run.text


def test_part_of_the_suite_names_its_own_pairs_and_no_others(renamed):
    assert pairs(renamed.run("test_it.py::test_generate_greedily").outlines) == [PAIRS[0]]
    assert pairs(renamed.run("sub").outlines) == [PAIRS[-1]]
    assert pairs(renamed.run("-k", "stays").outlines) == []


def test_accept_names_the_pairs_too(renamed, capsys):
    renamed.run()
    capsys.readouterr()
    assert main(["accept", "results.json"]) == 0
    named = pairs(capsys.readouterr().out.splitlines())
    assert named == sorted(pair.removesuffix(" [test_it.py::test_phases]") for pair in PAIRS)


def test_pruning_alone_gives_the_figures_that_it_drops(renamed):
    run = renamed.run(PRUNE, "--collect-only")
    assert "test_generate_greedily: not measured in this run, and was 10.00 MiB" in run.text
    assert "7 pruned" in run.text


def test_a_test_that_was_only_left_out_is_nobodys_old_name(suite):
    old = "def test_step(gpumem): alloc(4)\n"
    for name in ("it", "skipped", "elsewhere"):
        suite.write(old, f"test_{name}.py")
    suite.run(UPDATE)
    suite.write(old + "def test_steps(gpumem): alloc(8)")
    suite.write("pytest.importorskip('absent')\n" + old, "test_skipped.py")
    suite.write(old, "test_new.py")
    for args in ([], ["-k", "steps"], ["test_it.py::test_steps", "test_new.py"], ["--lf"]):
        run = suite.run(*args)
        assert run.tests["test_steps"]["verdict"] == "no baseline"
        assert (pairs(run.outlines), "unused baselines" in run.text) == ([], False)


def test_a_test_that_moved_out_of_a_file_that_is_not_run(suite):
    stays = "def test_stays(gpumem): alloc(1)\n"
    suite.write(stays + "def test_moves(gpumem): alloc(4)")
    suite.run(UPDATE)
    suite.write(stays)
    suite.write("def test_moves(gpumem): alloc(8)", "test_new.py")
    [line] = pairs(suite.run("test_new.py").outlines)
    assert line.startswith("GREW, likely renamed: test_it.py::test_moves -> test_new.py::test_mo")


def test_growth_is_judged_by_the_tolerance_and_an_unlike_test_is_listed(suite):
    suite.write("def test_edge(gpumem): alloc(100)\ndef test_over(gpumem): alloc(100)")
    suite.write("def test_apples(gpumem): alloc(3)", "test_a.py")
    suite.run(UPDATE)
    suite.write("def test_edges(gpumem): alloc(102)\ndef test_overs(gpumem): alloc(102 + 1 / MiB)")
    (suite.path / "test_a.py").unlink()
    suite.write("def test_quinces(gpumem): alloc(9)", "test_b.py")
    run = suite.run()
    over, edge = pairs(run.outlines)
    assert over.startswith("GREW, likely renamed: test_it.py::test_over ->")
    assert edge.startswith("likely renamed: test_it.py::test_edge ->")
    assert "taken the place of one: test_a.py::test_apples (3.00 MiB)" in run.text
    assert "GREW" not in suite.run("-o", "gpumem_tolerance=5%").text


@pytest.mark.parametrize(
    "rename",
    [
        lambda nodeid: f"tests/{nodeid}",
        lambda nodeid: nodeid.replace(".py", "_gpu.py"),
        lambda nodeid: nodeid.replace("::", "::TestAll::"),
        lambda nodeid: nodeid.replace("[", "_memory["),
        lambda nodeid: nodeid.replace("[", "[cuda-"),
    ],
    ids=["folder", "file", "class", "function", "parameter"],
)
def test_a_whole_suite_that_is_renamed_is_paired_right(rename):
    rng = random.Random(0)
    nodeids = [
        f"test_{model}.py::test_{action}[{dtype}-{batch}]"
        for model in ("llama", "gemma", "qwen")
        for action in ("train", "generate", "generate_batch", "load")
        for dtype in ("fp16", "bf16")
        for batch in (1, 8, 16)
    ]
    shuffled = rng.sample(nodeids, len(nodeids))
    old = [Name.of(nodeid, "none", rng.randrange(100)) for nodeid in nodeids]
    new = [Name.of(rename(nodeid), "none", rng.randrange(100)) for nodeid in shuffled]
    found = {nodeids[i]: shuffled[j] for i, j, _ in pair_up(old, new)}
    assert found == {nodeid: nodeid for nodeid in nodeids}
