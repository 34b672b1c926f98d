"""Recorded tests that are no longer collected fail a complete run, if that is sure."""

import re
import shlex

import pytest
from support import COMPLETE, STRICT, UPDATE

BEFORE = """
    pytestmark = pytest.mark.gpumem
    def test_stays(): alloc(1)
    def test_decode(): alloc(1)
    def test_deleted(): alloc(1)

    class TestAttention:
        def test_forward(self): alloc(1)

    @pytest.mark.parametrize("model", ["a", "b"])
    def test_case(model): alloc(1)
"""
AFTER = (
    BEFORE.replace("test_decode", "check_decode")
    .replace("def test_deleted", "# ")
    .replace("TestAttention", "AttentionTests")
    .replace(', "b"', "")
)
ONE = "def test_one(gpumem): alloc(1)\n"
IN_FILE = [
    f"test_it.py::{name}"
    for name in ("TestAttention::test_forward", "test_case[b]", "test_decode", "test_deleted")
]
MOVED = ["sub/test_models.py::test_one"]


def gone(run):
    lists = re.findall(r"no longer collected, though they have a baseline: (.*?); ", run.text)
    return [name for names in lists for name in names.split(", ")]


@pytest.fixture
def shrunk(suite):
    suite.write(BEFORE)
    suite.write(ONE, "sub/test_kept.py")
    models = suite.write(ONE, "sub/test_models.py")
    suite.run(UPDATE)
    suite.write(AFTER)
    models.rename(models.with_name("models_tests.py"))
    return suite


def test_a_complete_run_fails_until_its_command_has_pruned_them(shrunk):
    shrunk.path.joinpath("baselines").rename(shrunk.path / "my figures")
    folder = "--gpumem-baselines=my figures"
    for args in ([], [STRICT], [COMPLETE, "--gpumem-report-only"], [COMPLETE, UPDATE]):
        run = shrunk.run(folder, *args)
        assert (run.ret, gone(run)) == (0, MOVED + IN_FILE)
    for args in (["-n", "1"], []):
        run = shrunk.run(folder, COMPLETE, *args)
        assert (run.ret, gone(run)) == (1, MOVED + IN_FILE)
    [command] = re.findall(r"ERROR: --gpumem-complete: no longer .* `pytest (.*)`", run.text)
    assert "5 pruned" in shrunk.run(*shlex.split(command)).text
    run = shrunk.run(folder, COMPLETE)
    assert (run.ret, gone(run)) == (0, [])


def test_a_narrowed_run_answers_only_for_what_it_asked_for(shrunk):
    expected = {
        "test_it.py": IN_FILE,
        "sub": MOVED,
        "sub/test_kept.py": [],
        "test_it.py::test_stays": [],
        "test_it.py::test_case": ["test_it.py::test_case[b]"],
        "-m gpumem -k stays": MOVED + IN_FILE,
        "--ignore=sub": IN_FILE,
        "--ignore-glob=*models.py": IN_FILE,
        "--ignore=test_it.py": MOVED,
        "--deselect=test_it.py::test_de --deselect=sub": IN_FILE[:2],
        "--lf": [],
    }
    for args, names in expected.items():
        run = shrunk.run(COMPLETE, *args.split())
        assert (args, run.ret, gone(run)) == (args, int(bool(names)), names)


def test_what_was_only_left_out_or_is_another_cards_is_not_gone(suite):
    for name in ("it", "skipped", "ignored", "removed"):
        suite.write(ONE + ONE.replace("one", "two"), f"test_{name}.py")
    gpu = suite.run(UPDATE).tests["test_one"]["gpu"]
    suite.write("pytest.importorskip('absent')", "test_skipped.py")
    suite.pytester.makeconftest("collect_ignore = ['test_ignored.py']")
    (suite.path / "test_removed.py").unlink()
    [file] = suite.path.glob("baselines/test_removed.py/*/*.json")
    file.with_name("other.json").write_text(file.read_text().replace(gpu, "other"))
    file.unlink()
    for args in ([], ["--doctest-modules"], ["-n", "1"]):
        run = suite.run(COMPLETE, "-k", "one", *args)
        assert (run.ret, gone(run)) == (0, [])


def test_a_second_collector_of_a_file_does_not_hide_the_first_ones_tests(suite):
    suite.write(ONE + ONE.replace("one", "two"))
    suite.run(UPDATE)
    suite.pytester.makeconftest("""
        import pytest

        class Lint(pytest.File):
            def collect(self): return []

        @pytest.hookimpl(trylast=True)
        def pytest_collect_file(file_path, parent):
            return Lint.from_parent(parent, path=file_path)
    """)
    run = suite.run(COMPLETE, "-k", "one")
    assert (run.ret, gone(run)) == (0, [])


def test_what_the_first_conftest_leaves_needs_no_file_in_the_root(suite):
    suite.write("KEPT.append(alloc(4))", "tests/conftest.py")
    suite.write(ONE, "tests/test_it.py")
    suite.run(UPDATE)
    recorded = suite.baselines()
    assert "conftest.py" in {name.partition("/")[0] for name in recorded}
    suite.run("--gpumem-prune-baselines", "--collect-only")
    assert suite.baselines() == recorded
    run = suite.run(COMPLETE)
    assert (run.ret, gone(run)) == (0, [])


def test_the_environment_may_pick_the_model(suite, monkeypatch):
    source = """
        import os
        MODEL = os.environ["MODEL"]

        @pytest.mark.gpumem(model=MODEL)
        def test_marked(): alloc(1)

        @pytest.mark.parametrize("model", [MODEL])
        @pytest.mark.parametrize("n", {})
        def test_case(gpumem, model, n): alloc(1)
    """
    suite.write(source.format([1, 2]))
    for model in "ab":
        monkeypatch.setenv("MODEL", model)
        suite.run(UPDATE)
    run = suite.run(COMPLETE)
    assert (run.ret, gone(run)) == (0, [])
    assert "picks the model: test_it.py::test_case[1-a], test_it.py::test_case[2-a]" in run.text
    suite.write(source.format([1]))
    run = suite.run(COMPLETE)
    assert (run.ret, gone(run)) == (1, ["test_it.py::test_case[2-b]"])


def test_a_long_list_is_cut_and_says_so(suite):
    source = "@pytest.mark.parametrize('n', range({}))\ndef test_it(gpumem, n): alloc(1)"
    suite.write(source.format(13))
    suite.run(UPDATE)
    suite.write(source.format(1))
    cut = gone(suite.run(COMPLETE))
    assert (len(cut), cut[-1].endswith("] and 2 more")) == (10, True)
    assert len(gone(suite.run(COMPLETE, "-v"))) == 12
