"""Baseline files as people save, damage, name and outgrow them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

import pytest
from baselines.recording import record, store_at
from hypothesis import given, settings
from hypothesis import strategies as st
from report.samples import sample
from support import MiB

from pytest_gpumem.baselines.entries import figures_of
from pytest_gpumem.baselines.layout import file_of, gpu_name
from pytest_gpumem.data import jsonfile

UPDATE, STRICT, PRUNE = "--gpumem-update-baselines", "--gpumem-strict", "--gpumem-prune-baselines"
FORMATS = Path(__file__).parents[1] / "formats"

seeded = settings(derandomize=True, max_examples=100, database=None, deadline=None)
names = st.text("ab-/._%2DFpy \\~é", min_size=1, max_size=7) | st.text(min_size=1, max_size=200)


@pytest.fixture
def file(suite):
    suite.write("@pytest.mark.gpumem(model='m')\ndef test_it(): alloc(4)")
    suite.run(UPDATE)
    [name] = suite.baselines()
    return suite.path / "baselines" / name


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"\n{text}\n \n".encode(),
        lambda text: json.dumps(
            json.loads(text, object_pairs_hook=lambda p: dict(p[::-1]))
        ).encode(),
        lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
        lambda text: json.dumps(json.loads(text), indent=2).encode(),
    ],
    ids=["bom", "utf-16", "crlf", "blank-lines", "other-order", "decimal-points", "indented"],
)
def test_another_way_of_saving_reads_the_same(suite, file, save):
    saved = save(file.read_text())
    file.write_bytes(saved)
    baseline = suite.run(STRICT).tests["test_it"]["baseline"]
    assert {name: size for name, size in baseline.items() if size} == {
        "peak": 4 * MiB,
        "own_peak": 4 * MiB,
        "reserved": 20 * MiB,
        "reserved_residual": 20 * MiB,
    }
    suite.run(UPDATE)
    assert file.read_bytes() == saved


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "<<<<<<< HEAD\n{", "line 2: has merge conflict markers"),
        ('"}\n', "", "line 2: the file is cut short"),
        ("{", '{"format": 4, ', 'line 2: "format" is 4, and this version reads up to 3'),
        ("4194304", '"4 MiB"', 'line 2: peak must be a whole number of bytes, not "4 MiB"'),
        ("4194304", "4.5", "line 2: peak must be a whole number of bytes, not 4.5"),
        ("4194304", "-1", "line 2: peak must be a whole number of bytes"),
        ('"peak"', '"Peak"', 'line 2: has no "peak"'),
        ('"peak"', '"peak": 1, "peak"', "line 2: the key 'peak' appears twice"),
        ('"gpus": 1', '"gpus": 2', "line 2: peak must be 2 whole numbers of bytes"),
        ('"test"', '"tests"', 'line 2: has no "test"'),
        ("test_it.py::test_it", "test_it.py::test_a", "line 2: repeats line 1"),
    ],
)
def test_damage_is_named_and_never_overwritten(suite, file, old, new, message):
    line = file.read_text()
    damaged = line.replace("::test_it", "::test_a") + line.replace(old, new, 1)
    file.write_text(damaged)
    suite.write("def test_other(gpumem): alloc(1)", "test_other.py")
    gate, update = suite.run(), suite.run(UPDATE)
    gate.assert_outcomes(failed=1, passed=1)
    assert update.ret == pytest.ExitCode.TESTS_FAILED
    for run in (gate, update):
        assert str(file) in run.text
        assert message in run.text
    assert file.read_text() == damaged
    assert len(suite.baselines()) == 2


def test_updates_at_the_same_moment_lose_no_entry(tmp_path):
    shards = [[sample(nodeid=f"t.py::test_{number}")] for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda shard: record(shard, tmp_path), shards))
    assert len(store_at(tmp_path).tests_on(sample()["gpu"])) == 16


@pytest.mark.parametrize("writes", range(4))
def test_an_update_that_is_killed_while_it_converts_loses_nothing(tmp_path, monkeypatch, writes):
    shutil.copytree(FORMATS / "project-2/baselines", tmp_path, dirs_exist_ok=True)
    [gpu], steps = store_at(tmp_path).cards(), iter(range(writes))

    def figures():
        tests = store_at(tmp_path).tests_on(gpu).items()
        return {test: figures_of(entries["1 gpu"]) for test, entries in tests}

    def unless_killed(path, text, write=jsonfile.write_atomically):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        write(path, text)

    before = figures()
    monkeypatch.setattr(jsonfile, "write_atomically", unless_killed)
    with pytest.raises(KeyboardInterrupt):
        record([], tmp_path)
    assert (len(before), figures()) == (4, before)


def test_names_that_differ_only_in_case_share_a_file_and_no_figure(suite, monkeypatch):
    suite.write("""
        import os

        @pytest.mark.gpumem(model=os.environ["MODEL"])
        def test_it(): alloc(40 if os.environ["MODEL"].islower() else 4)
    """)
    for options in (UPDATE, "--gpumem-complete"):
        for model in ("Llama", "llama"):
            monkeypatch.setenv("MODEL", model)
            assert suite.run(options).ret == 0
    assert (len(suite.baselines()), [line["peak"] for line in suite.lines()]) == (
        1,
        [4 * MiB, 40 * MiB],
    )


def test_more_child_processes_are_recorded_though_no_figure_moved(tmp_path):
    def changed(children):
        processes = [{"pid": pid, "command": "serve.py"} for pid in range(children)]
        return len(record([sample(processes=processes)], tmp_path).changed)

    assert [changed(count) for count in (1, 3, 2)] == [0, 1, 0]


def test_format_1_still_opens_whole():
    entries = store_at(FORMATS / "baselines-1").entries("org--name/nf4/nvidia-a10g", "t.py::test")
    assert entries["1 gpu"]["phases"]["load"] == {"peak": 3, "residual": 2, "migrated_from": 1}
    assert entries["1 gpu"]["sites"]["peak"] == {"t.py in test: load()": 5}
    assert entries["2 gpus"]["fixtures"]["model"] == {
        "peak": [9, 7],
        "residual": [8, 0],
        "migrated_from": 1,
    }


@seeded
@given(names, names)
def test_any_name_stays_inside_the_folder(model, quant):
    path = file_of("t.py::t", model, quant, "gpu")
    parts = PurePosixPath(path).parts
    assert len(parts) == 3 == len(path.split("/"))
    assert not any(part.startswith(".") or "\\" in part or len(part) > 128 for part in parts)


@seeded
@given(st.lists(names, unique=True, min_size=2, max_size=10))
def test_no_two_names_share_a_file(models):
    variants = {*models, *(m.replace("/", "--") for m in models), *(f"{m}.py" for m in models)}
    paths = {file_of("t.py::t", model, None, "gpu") for model in variants}
    modules = {file_of(f"{model}.py::t", None, None, "gpu") for model in models}
    assert len(paths) == len(variants)
    assert not paths & modules


def test_gpu_names():
    assert (
        gpu_name(["NVIDIA A100-SXM4-40GB MIG 1g.5gb"], False) == "nvidia-a100-sxm4-40gb-mig-1g.5gb"
    )
    assert gpu_name(["Tesla T4", "NVIDIA L4", "Tesla T4"], True) == "nvidia-l4+tesla-t4-simulated"


def recorded_tests(suite):
    return {line["test"] for line in suite.lines()}


class TestPrune:
    @pytest.fixture(autouse=True)
    def recorded(self, suite):
        suite.write("def test_stays(gpumem): pass\ndef test_goes(gpumem): pass")
        for module in ("deleted", "skipped", "ignored"):
            suite.write("def test_it(gpumem): pass", f"sub/test_{module}.py")
        suite.run(UPDATE)
        suite.write("def test_stays(gpumem): pass")
        suite.write("pytest.importorskip('absent')", "sub/test_skipped.py")
        suite.write("collect_ignore = ['sub/test_ignored.py']", "conftest.py")
        (suite.path / "sub/test_deleted.py").unlink()

    @pytest.mark.parametrize("args", [[], ["-n", "1"], [".", "--collect-only"]])
    def test_drops_only_tests_that_are_gone_for_every_card(self, suite, args):
        [file] = (suite.path / "baselines/test_it.py/none").iterdir()
        gpu, notes = file.stem, file.with_name("other.txt")
        file.with_name("other.jsonl").write_text(file.read_text().replace(gpu, "other"))
        notes.write_text("test_goes")
        run = suite.run(PRUNE, *args)
        assert (run.ret, "3 pruned" in run.text) == (0, True)
        assert recorded_tests(suite) == {
            "test_it.py::test_stays",
            "sub/test_skipped.py::test_it",
            "sub/test_ignored.py::test_it",
        }
        assert notes.read_text() == "test_goes"
        assert not (suite.path / "baselines/sub--test_deleted.py").exists()

    @pytest.mark.parametrize(
        "args",
        [["test_it.py"], ["-k", "stays"], ["--ignore=sub"], ["--lf"], ["test_it.py::test_stays"]],
    )
    def test_is_refused_for_part_of_the_suite(self, suite, args):
        before = suite.baselines()
        run = suite.run(PRUNE, *args)
        assert run.ret != 0
        assert "--gpumem-prune-baselines refused" in run.text
        assert suite.baselines() == before

    def test_is_refused_after_a_collection_error(self, suite):
        before = suite.baselines()
        suite.write("import absent", "test_broken.py")
        assert "refused: collection had errors" in suite.run(PRUNE).text
        assert suite.baselines() == before
