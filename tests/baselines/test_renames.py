"""A test under a new name is paired with the baseline of its old one."""

import random
import re

import pytest
from baselines.repository import Git, isolate_git
from support import STRICT, UPDATE, MiB

from pytest_gpumem.baselines.likeness import Name, pair_up
from pytest_gpumem.cli import main
from pytest_gpumem.data.sizes import format_size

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
    "peak rose from 20.00 MiB to 30.00 MiB, +10.00 MiB (+50.0%); the pairing is a guess",
    "GREW, perhaps renamed: test_it.py::test_sizes[40] -> test_it.py::test_sizes[large]: "
    "peak rose from 40.00 MiB to 60.00 MiB, +20.00 MiB (+50.0%); the pairing is a guess",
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
    assert (plain.ret, strict.ret) == (1, 1)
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


def test_pairs_go_by_names_and_order_and_a_guess_reassures_nobody(suite):
    def cases(function, **sizes):
        mark = f"@pytest.mark.parametrize('n', {[*sizes.values()]}, ids={[*sizes]})\n"
        return f"{mark}def {function}(gpumem, n): alloc(n)\n"

    suite.write(
        cases("test_rotated", a=2, b=4, c=8)
        + cases("test_batch", **{"2": 2, "4": 4, "16": 16})
        + cases("test_short", small=2, large=8)
        + cases("test_grid", x=2, y=4)
        + "def test_encode(gpumem): alloc(10)\ndef test_load(gpumem): alloc(5)"
    )
    suite.run(UPDATE)
    suite.write(
        cases("test_rotated", z=4, y=8, x=2)
        + cases("test_batch", small=4, medium=4, large=16)
        + cases("test_short", s=2, l=8)
        + cases("test_grid", **{"x-1": 2, "x-2": 4, "y-1": 4, "y-2": 4})
        + cases("test_encode", a=10, b=30)
        + "def test_load_cold(gpumem): alloc(9)\ndef test_load_warm(gpumem): alloc(5)"
    )
    expected = {
        "rotated[z]": ("GREW", "rotated[a]"),
        "rotated[y]": ("GREW", "rotated[b]"),
        "rotated[x]": ("", "rotated[c]"),
        "batch[small]": ("GREW", "batch[2]"),
        "batch[medium]": ("", "batch[4]"),
        "batch[large]": ("", "batch[16]"),
        "short[s]": ("", "short[small]"),
        "short[l]": ("", "short[large]"),
        "grid[x-1]": ("", "grid[x]"),
        "grid[x-2]": ("GREW", "grid[x]"),
        "grid[y-1]": ("", "grid[y]"),
        "grid[y-2]": ("", "grid[y]"),
        "encode[a]": ("", "encode"),
        "encode[b]": ("GREW", "encode"),
        "load_cold": ("GREW", "load"),
        "load_warm": ("", "load"),
    }
    suite.pytester.makeconftest("def pytest_collection_modifyitems(items): items.reverse()")
    for args in ([], ["-n", "1"]):
        lines = pairs(suite.run(*args).outlines)
        found = (re.match(r"(GREW|).*?::test_(\S+) -> .*?::test_(\S+):", line) for line in lines)
        assert {each[3]: (each[1], each[2]) for each in found} == expected
        assert all("the pairing is a guess" in line for line in lines)
        assert not any("the same figures" in line for line in lines)
    [alone] = pairs(suite.run("-k", "medium").outlines)
    assert alone.endswith(
        "[4] -> test_it.py::test_batch[medium]: was 4.00 MiB; "
        "the pairing is a guess, so it may have grown"
    )


def test_a_cut_list_claims_only_what_was_measured(suite):
    source = """
        @pytest.fixture(scope="module")
        def weights(): return alloc(16)

        @pytest.mark.parametrize("n", range(12))
        def test_{}(gpumem, weights, n): alloc(1)
    """
    suite.write(source.format("step"))
    suite.run(UPDATE)
    suite.write(source.format("steps"))
    assert "and 2 more renames, within the tolerance" in suite.run().text
    text = suite.run(PRUNE, "--collect-only").text
    assert "and 2 more renames, not measured in this run" in text
    assert "test_steps[0]: not measured in this run, and was 1.00 MiB" in text


def test_a_line_gives_the_tables_figures_or_says_what_it_leaves_out(suite):
    multiply = "torch.ones(8, 8, device='cuda') @ torch.ones(8, 8, device='cuda')"
    source = "def test_{}(gpumem): kept = alloc({}); {}\n"
    suite.write(source.format("both", 4, multiply) + source.format("newly", 4, ""))
    suite.run(UPDATE)
    suite.write(source.format("both_2", 8, multiply) + source.format("newly_2", 8, multiply))
    run = suite.run()
    both, newly = pairs(run.outlines)
    assert run.tests["test_both_2"]["peak"] > 9 * MiB
    assert f" to {format_size(run.tests['test_both_2']['peak'])}, +4.00 MiB" in both
    assert "peak, leaving out cuBLAS's workspaces and what depends on timing, rose from 4" in newly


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
    old = [Name.of(nodeid, "none") for nodeid in nodeids]
    new = [Name.of(rename(nodeid), "none", place) for place, nodeid in enumerate(shuffled)]
    found = {nodeids[i]: shuffled[j] for i, j, _ in pair_up(old, new)}
    assert found == {nodeid: nodeid for nodeid in nodeids}
