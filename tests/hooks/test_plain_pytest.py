"""What a run does with no option: which tests it measures, and when it is strict."""

import pytest
from support import STRICT, UPDATE, codes, failed

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_a_test_with_a_baseline_is_measured_without_its_marker(suite):
    suite.write(
        "@pytest.mark.gpumem(model='m')\ndef test_a(): alloc(10)\ndef test_b(gpumem): alloc(10)"
    )
    suite.run(UPDATE)
    suite.write("def test_a(): alloc(20)\ndef test_b(): alloc(20)\ndef test_never(): alloc(20)")
    for args in ([], ["-m", "gpumem"], ["-n", "1"]):
        run = suite.run(*args)
        assert set(run.tests) == failed(run) == {"test_a", "test_b"}
    suite.run(report=False).assert_outcomes(failed=2, passed=1)  # nothing else wakes the plugin
    suite.write("@pytest.mark.gpumem(baseline=False)\ndef test_b(): alloc(20)")
    assert suite.run().ret == 0


def test_a_damaged_file_does_not_switch_off_unmarked_tests(suite):
    suite.write("def test_it(): alloc(10)")
    suite.run(UPDATE, "--gpumem-all")
    [file] = suite.path.glob("baselines/*/*/*")
    file.write_text(f"<<<<<<< ours\n{file.read_text()}")
    assert codes(suite.run()) == {"test_it": ["damaged_baseline"]}


@pytest.mark.parametrize(
    ("ci", "args", "status"),
    [
        ("true", [], 1),
        ("1", ["-n", "1"], 1),
        ("", [], 0),
        ("false", [], 0),
        ("0", [], 0),
        ("true", ["--gpumem-report-only"], 0),
        ("true", ["-o", "gpumem_strict=false"], 0),
        ("true", ["-k", "recorded"], 0),
        ("true", ["-k", "unmarked"], 0),
    ],
)
def test_ci_fails_a_test_with_no_baseline(suite, monkeypatch, ci, args, status):
    suite.write("def test_recorded(gpumem): alloc(1)\ndef test_unmarked(): pass")
    suite.run(UPDATE)
    suite.write("def test_new(gpumem): alloc(1)", "test_more.py")
    monkeypatch.setenv("CI", ci)
    assert suite.run(*args).ret == status


def test_a_project_with_no_baselines_needs_none_in_ci(suite, monkeypatch):
    suite.write(
        "@pytest.mark.gpumem(max_peak=MiB)\ndef test_a(): alloc(1)\ndef test_b(gpumem): alloc(1)"
    )
    (suite.path / "baselines/ppo/runs").mkdir(parents=True)
    (suite.path / "baselines/ppo/runs/scores.json").write_text('{"reward": 1}')
    monkeypatch.setenv("CI", "true")
    assert [suite.run().ret, suite.run("-k", "test_b").ret, suite.run(STRICT).ret] == [0, 0, 1]


@pytest.mark.parametrize(
    "guard",
    [
        "pytestmark = pytest.mark.gpumem",
        "pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='no GPU')",
        "if not torch.cuda.is_available(): pytest.skip(allow_module_level=True)",
    ],
    ids=["falls back", "skips", "skips its module"],
)
def test_a_lost_gpu_fails_in_ci_and_is_told_elsewhere(suite, guard):
    device = "'cuda' if torch.cuda.is_available() else 'cpu'"
    suite.write(f"{guard}\ndef test_it(): alloc(1, {device})")
    suite.write("def test_cpu(): pass", "test_cpu.py", prelude="")
    suite.run(UPDATE, "--gpumem-all", "test_it.py")
    at_home = suite.run_fresh(env=NO_GPU, report=False)
    assert at_home.ret == 0
    assert "nothing was gated" in at_home.outlines[-1]
    in_ci = suite.run_fresh(env=NO_GPU | {"CI": "true"}, report=False)
    assert in_ci.ret == 1
    assert "--gpumem-report-only" in in_ci.text
