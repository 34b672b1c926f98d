"""Recording baselines, and the gate against them."""

import json

import pytest
from support import MiB, checks_failed, fresh_gpu, without_gaps

from pytest_gpumem import cli
from pytest_gpumem.data.results import notes_with_code

UPDATE, STRICT = "--gpumem-update-baselines", "--gpumem-strict"

SIZED = """
    import os

    def size(name, default):
        return eval(os.environ.get(name, str(default)))

    @pytest.fixture(scope="module")
    def weights():
        alloc(size("FIXTURE", 0))

    @pytest.mark.gpumem(model="org/name")
    @pytest.mark.parametrize("quant", ["fp16", "nf4"])
    def test_it(quant, gpumem, weights):
        alloc(size("PEAK", 100))
        with gpumem.phase("decode"):
            alloc(size("PHASE", 10))
        KEPT.append(alloc(size("LEAK", 0)))
"""


@pytest.fixture
def recorded(suite):
    suite.write(SIZED)
    suite.run(UPDATE).assert_outcomes(passed=2)
    return suite


def test_files_are_per_model_quant_and_gpu(recorded):
    run = recorded.run(STRICT)
    assert run.ret == 0
    gpu = run.tests["test_it[nf4]"]["gpu"]
    assert gpu.endswith("-simulated") == bool(fresh_gpu())
    files = recorded.baselines()
    assert list(files) == [f"org--name/fp16/{gpu}.jsonl", f"org--name/nf4/{gpu}.jsonl"]
    test, decode = map(json.loads, files[f"org--name/nf4/{gpu}.jsonl"].splitlines())
    assert (test["section"], test["peak"]) == ("", 100 * MiB)
    assert list(decode.items()) == [
        ("test", "test_it.py::test_it[nf4]"),
        ("section", "decode"),
        ("gpus", 1),
        *{"peak": 10 * MiB, "residual": 0, "collected": 0, "reserved": 10 * MiB}.items(),
        *{"non_torch": 0, "own_peak": 10 * MiB, "pinned": 0, "pinned_residual": 0}.items(),
        *{"managed": 0, "reserved_residual": decode["reserved_residual"]}.items(),
        *{"found": decode["found"], "file": f"org--name/nf4/{gpu}"}.items(),
    ]


@pytest.mark.parametrize(
    ("variable", "edge", "outcome"),
    # The phase's own_peak has the tighter tolerance: 2% of 10 MiB. tests/judge has the 1 MiB.
    [("PEAK", 102, "failed"), ("PHASE", 10 + 209715 / MiB, "failed"), ("LEAK", 1 / 16, "errors")],
)
def test_the_tolerance_is_the_larger_of_two_percent_and_a_floor(
    recorded, monkeypatch, variable, edge, outcome
):
    monkeypatch.setenv(variable, str(edge))
    recorded.run().assert_outcomes(passed=2)
    monkeypatch.setenv(variable, f"{edge} + 1 / MiB")
    run = recorded.run()
    assert run.parseoutcomes()[outcome] == 2
    assert checks_failed(run.tests["test_it[nf4]"]) == ["baseline"]
    assert "--gpumem-update-baselines and commit" in run.text


def test_phases_inherit_the_tolerance(recorded, monkeypatch):
    monkeypatch.setenv("PHASE", "10 + 1 / MiB")
    recorded.write(SIZED.replace('model="org/name"', 'model="org/name", tolerance=0'))
    recorded.run().assert_outcomes(failed=2)


def test_a_wider_fixture_is_gated(suite, monkeypatch):
    suite.write(SIZED)
    monkeypatch.setenv("FIXTURE", "20")
    suite.run(UPDATE)
    suite.run(STRICT).assert_outcomes(passed=2)
    monkeypatch.setenv("FIXTURE", "40")
    run = suite.run()
    run.assert_outcomes(failed=2)
    assert "peak on cuda:0 in fixture 'weights' rose by 20.00 MiB (+100.0%)" in run.text


def test_a_figure_well_below_its_baseline_is_good_news(recorded, monkeypatch):
    def gains(run):
        return list(notes_with_code(run.tests["test_it[nf4]"], "improved").values())

    monkeypatch.setenv("PEAK", "95")
    assert gains(recorded.run()) == []
    monkeypatch.setenv("PEAK", "50")
    run = recorded.run(STRICT)
    assert run.ret == 0
    assert gains(run) == [{"figure": "peak", "actual": 50 * MiB, "baseline": 100 * MiB}]
    assert "2 tests improved; record the gain" in run.text
    complete = recorded.run("--gpumem-complete")
    assert checks_failed(complete.tests["test_it[nf4]"]) == ["complete"]
    assert "record the gain" in complete.tests["test_it[nf4]"]["failures"][0]["message"]


def test_other_versions_are_shown_and_rewrite_nothing(recorded, monkeypatch):
    recorded.edit_lines(lambda line: line.get("environment", {}).update(torch="1.0"))
    before = recorded.baselines()
    assert "0 added, 0 changed, 2 unchanged; 0 files written" in recorded.run(UPDATE).text
    assert recorded.baselines() == before
    monkeypatch.setenv("PEAK", "200")
    run = recorded.run()
    run.assert_outcomes(failed=2)
    assert "Hint: since the baseline was recorded, torch was 1.0 and is" in run.text


def test_an_update_changes_only_the_tests_that_ran(recorded, monkeypatch):
    fp16, nf4 = without_gaps(recorded.baselines()).values()
    monkeypatch.setenv("PEAK", "200")
    recorded.run(UPDATE, STRICT, "-k", "nf4").assert_outcomes(passed=1, deselected=1)
    now = list(without_gaps(recorded.baselines()).values())
    assert now == [fp16, nf4.replace(b"%d" % (100 * MiB), b"%d" % (200 * MiB))]


def test_only_a_whole_passing_test_is_recorded(suite):
    suite.write("""
        import unittest

        pytestmark = pytest.mark.gpumem

        @pytest.fixture
        def breaks():
            yield
            raise OSError

        def test_passes(): alloc(1)
        def test_fails(): assert False
        def test_skips(): pytest.skip()
        def test_teardown_fails(breaks): pass

        @pytest.mark.xfail
        def test_xfails(): assert False

        @pytest.mark.gpumem(max_peak=1)
        def test_breaches(): alloc(1)

        @pytest.mark.gpumem(max_residual=1)
        def test_leaks(): KEPT.append(alloc(1))

        @pytest.mark.gpumem(baseline=False)
        def test_opts_out(gpumem):
            with gpumem.phase("inherits"): alloc(1)

        class Case(unittest.TestCase):
            def test_fails(self): self.fail()
            def test_skips(self): self.skipTest("no")

        def test_interrupted(): raise KeyboardInterrupt
    """)
    suite.run(UPDATE, no_reraise_ctrlc=True)
    [name] = suite.baselines()
    assert name.startswith("test_it.py/none/")
    assert [line["test"] for line in suite.lines()] == ["test_it.py::test_passes"]


def test_which_card_is_no_part_of_the_key_and_how_many_is(suite, two_gpus, monkeypatch):
    suite.write("""
        import os

        def test_it(gpumem):
            held = [alloc(mib, device) for device, mib in eval(os.environ["USE"]).items()]
    """)

    def verdict(use, *args):
        monkeypatch.setenv("USE", repr(use))
        return suite.run(*args).tests["test_it"]["verdict"]

    verdict({0: 8}, UPDATE)
    assert [verdict({1: 8}), verdict({1: 16}), verdict({0: 8, 1: 2}), verdict({0: 6, 1: 2})] == [
        "passed",
        "failed",
        "failed",
        "no baseline",
    ]
    verdict({0: 8, 1: 2}, UPDATE)
    assert [verdict({0: 2, 1: 8}), verdict({0: 8, 1: 4}), verdict({0: 8})] == [
        "passed",
        "failed",
        "passed",
    ]


def test_strict_fails_a_missing_baseline(recorded):
    recorded.write(SIZED.replace('"decode"', '"prefill"'))
    recorded.write("def test_new(gpumem): alloc(1)", "test_new.py")
    recorded.run().assert_outcomes(passed=3)
    run = recorded.run(STRICT)
    run.assert_outcomes(failed=3)
    assert {test["verdict"] for test in run.tests.values()} == {"no baseline"}
    assert "no baseline for phase 'prefill' in baselines/org--name/nf4/" in run.text
    assert "no baseline for this test in baselines/test_new.py/none/" in run.text


def test_a_silent_fall_back_to_the_cpu_fails(suite):
    model = """
        def test_it(gpumem):
            torch.nn.Linear(256, 256).to({0!r})(torch.ones(256, device={0!r}))
    """
    suite.write(model.format("cuda"))
    suite.run(UPDATE)
    suite.write(model.format("cpu"))
    run = suite.run()
    run.assert_outcomes(failed=1)
    assert [failure["code"] for failure in run.tests["test_it"]["failures"]] == ["used_no_gpu"]


@pytest.mark.parametrize(
    "source",
    [
        "def test_it(): pass",
        "@pytest.mark.skip\ndef test_it(gpumem): pass",
        "@pytest.mark.gpumem(baseline=False)\ndef test_it(): alloc(1)",
    ],
)
def test_strict_fails_a_run_that_gated_no_test(suite, source):
    suite.write(source)
    assert suite.run().ret == suite.run(STRICT, "--collect-only").ret == 0
    run = suite.run(STRICT)
    assert run.ret == pytest.ExitCode.TESTS_FAILED
    assert "this run gated no test" in run.text


def test_strict_fails_a_skip_for_want_of_gpus(suite):
    suite.write("@pytest.mark.gpumem(gpus=64)\ndef test_it(): pass")
    run = suite.run("-rs")
    run.assert_outcomes(skipped=1)
    assert "it needs 64 GPUs" in run.text
    suite.run(STRICT).assert_outcomes(errors=1)


def test_workers_record_and_gate_as_a_plain_run_does(recorded, monkeypatch):
    assert recorded.run(UPDATE, "-n", "2", "--gpumem-baselines=by-workers").ret == 0
    assert without_gaps(recorded.baselines("by-workers")) == without_gaps(recorded.baselines())
    monkeypatch.setenv("PEAK", "200")
    recorded.run("-n", "1").assert_outcomes(failed=2)


def test_a_run_from_a_subfolder_finds_the_same_baselines(suite, monkeypatch):
    suite.write("def test_it(gpumem): alloc(1)", "sub/test_it.py")
    suite.run(UPDATE)
    monkeypatch.chdir(suite.path / "sub")
    assert suite.run(STRICT).ret == 0


def test_a_run_that_only_reports_says_so(suite):
    suite.write("def test_it(gpumem): alloc(1)")
    run = suite.run("--gpumem-strict", "-o", "gpumem_report_only=true")
    assert (run.ret, "report-only: no check failed a test" in run.text) == (0, True)


def test_an_update_names_what_it_left_out(suite):
    suite.write("@pytest.mark.parametrize('n', range(6))\ndef test_it(gpumem, n): assert n == 1")
    names = ", ".join(f"test_it.py::test_it[{n}]" for n in (0, 2, 3))
    run = suite.run("--gpumem-update-baselines")
    assert f"failed, skipped or not measured: {names} and 2 more" in run.text


def test_an_update_leaves_alone_what_is_within_the_tolerance(recorded, monkeypatch):
    before = recorded.baselines()
    for size in ("102", "98"):
        monkeypatch.setenv("PEAK", size)
        assert "0 changed, 2 unchanged; 0 files written" in recorded.run(UPDATE).text
        assert recorded.baselines() == before
    monkeypatch.setenv("PEAK", "102 + 1 / MiB")
    assert "2 changed" in recorded.run(UPDATE).text
    monkeypatch.setenv("PEAK", "103")
    assert "2 changed" in recorded.run(UPDATE, "-o", "gpumem_tolerance=0.5%").text


@pytest.mark.parametrize("by", ["pytest", "accept"])
def test_an_update_lists_what_changed_with_growth_first(suite, capsys, by):
    source = """
        def test_a(gpumem): alloc({})
        def test_b(gpumem): alloc({})
        def test_c(gpumem):
            alloc({})
            with gpumem.phase("{}"): alloc(1)
    """
    suite.write(source.format(50, 10, 10, "load"))
    suite.run(UPDATE)
    suite.write(source.format(5, 20, 300, "serve"))
    if by == "pytest":
        lines = suite.run(UPDATE).outlines
    else:
        suite.run()
        capsys.readouterr()
        assert cli.main(["accept", "results.json"]) == 0
        lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if line.startswith(("grew", "shrank", "no longer"))] == [
        "grew: test_it.py::test_c: peak rose from 10.00 MiB to 300.00 MiB, +290.00 MiB",
        "grew: test_it.py::test_b: peak rose from 10.00 MiB to 20.00 MiB, +10.00 MiB (+100.0%)",
        "shrank: test_it.py::test_a: peak fell from 50.00 MiB to 5.00 MiB, -45.00 MiB (-90.0%)",
        "no longer recorded: phase 'load' of test_it.py::test_c",
    ]


def test_keys_that_users_add_outlive_an_update(recorded, monkeypatch):
    recorded.edit_lines(lambda line: line.update(why={"ticket": line["section"]}))
    monkeypatch.setenv("PEAK", "200")
    recorded.run(UPDATE)
    test, decode = (recorded.line("test_it[nf4]", section) for section in ("", "decode"))
    assert (test["peak"], test["why"], decode["why"]) == (
        200 * MiB,
        {"ticket": ""},
        {"ticket": "decode"},
    )


@pytest.mark.parametrize("trace", ["missing", "stale", "damaged"])
def test_a_trace_lies_beside_its_baseline_and_changes_no_verdict(suite, monkeypatch, trace):
    suite.write(SIZED)
    suite.run(UPDATE, "--gpumem-trace", "-k", "nf4")
    assert ("sites" in suite.lines()[0], "sites" in suite.lines(suffix=".traces.jsonl")[0]) == (
        False,
        True,
    )
    assert suite.run(STRICT, "-k", "nf4").tests["test_it[nf4]"]["baseline"]["kinds"]
    [file] = suite.path.glob("baselines/*/*/*.traces.jsonl")
    text = {"stale": file.read_text().replace('"peak": 1', '"peak": 2'), "damaged": "<<<<<<< HEAD"}
    file.write_text(text[trace]) if trace in text else file.unlink()
    run = suite.run("--gpumem-complete", "-k", "nf4")
    assert (run.ret, run.tests["test_it[nf4]"]["baseline"]["kinds"]) == (0, None)
    monkeypatch.setenv("PEAK", "200")
    suite.run("--gpumem-trace", "-k", "nf4").assert_outcomes(failed=1, deselected=1)
