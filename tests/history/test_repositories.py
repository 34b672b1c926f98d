"""`diff` and `log` on clones, formats and files of every kind."""

import csv
import io
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from baselines.recording import store_at
from history.stored import FILE, line, store
from markdown_it import MarkdownIt
from report.samples import AWKWARD
from support import MiB

FORMATS = Path(__file__).parents[1] / "formats"


def statuses(run):
    return run.out.splitlines()[0].rpartition(": ")[2]


def test_what_grew_comes_first_and_by_model(git, cli):
    store(git, line("test_a", 10), line("test_b", 10), line("test_c", 50))
    store(git, line("test_d", 10), file="big/int8/nvidia-l4", commit="Record")
    store(git, line("test_a", 12), line("test_b", 20), line("test_c", 5), line("a.py::test_e", 99))
    store(git, line("test_d", 15), file="big/int8/nvidia-l4")
    outline = [each.strip() for each in cli("diff").out.splitlines()[1:] if "peak" not in each]
    assert [each.removeprefix("test_it.py::") for each in outline if each] == [
        *("Grew:", "org/name, nf4, on nvidia-l4", "test_b", "test_a"),
        *("big, int8, on nvidia-l4", "test_d"),
        *("Added:", "org/name, nf4, on nvidia-l4", "a.py::test_e"),
        *("Improved:", "org/name, nf4, on nvidia-l4", "test_c"),
    ]
    assert "| `org/name, nf4, on nvidia-l4` | 2 | +10.00 MiB |" in cli("diff", "--markdown").out


@pytest.mark.parametrize(
    ("after", "totals", "status"),
    [
        ([line("test_a", 11), line("test_a", 4, "load")], "1 grew.", 0),
        ([line("test_a", 11 + 1 / MiB), line("test_a", 4, "load")], "1 grew.", 1),
        ([line("test_a", 10), line("test_a", 9, "loading")], "1 grew.", 1),
        ([line("test_a", 10), line("test_a", 4, "loading")], "1 changed.", 0),
        (
            [line("test_a", 10), line("test_a", 4, "load"), line("test_a", 2, "m", fixture=True)],
            "1 grew.",
            1,
        ),
        ([line("test_a", 10, gpus=2, peak=[20 * MiB, 1], residual=[0, 0])], "1 grew.", 1),
        ([line("test_a", 3, residual=512), line("test_a", 4, "load")], "1 improved.", 0),
        ([line("test_a", 10, corrections={"peak": 5 * MiB})], "1 grew.", 1),
        ([line("test_a", 10, bits=16), line("test_a", 4, "load")], "1 changed.", 0),
        ([line("test_a", 10, ticket="x"), line("test_a", 4, "load")], "no change.", 0),
        ([line("moved.py::test_a", 10), line("moved.py::test_a", 4, "load")], "1 renamed.", 0),
        ([], "1 removed.", 0),
    ],
)
def test_each_kind_of_change(git, cli, after, totals, status):
    store(git, line("test_a", 10), line("test_a", 4, "load"), commit="Record")
    store(git, *after)
    run = cli("diff", "--fail-above=1MiB")
    assert (statuses(run), run.status) == (totals, status)


@pytest.mark.parametrize(
    ("number", "totals", "status"),
    [(979, "1 lost capacity.", 1), (980, "1 changed.", 0), (2000, "1 improved.", 0)],
)
def test_for_a_capacity_the_fall_is_the_regression(git, cli, number, totals, status):
    store(git, line("test_a", 10, capacities={"tokens": 1000}), commit="Record")
    store(git, line("test_a", 10, capacities={"tokens": number}))
    run = cli("diff", "--fail-above=0")
    assert (statuses(run), run.status) == (totals, status)


def test_a_renamed_model_and_a_moved_folder_hide_no_growth(git, cli):
    store(git, line("test_a", 10), folder="server/figures", commit="Record").unlink()
    store(git, line("test_a", 20), folder="gpu", file="new--name/nf4/nvidia-l4")
    shown = cli("diff").out
    assert "from 10.00 MiB to 20.00 MiB" in shown
    assert "renamed from test_it.py::test_a under org/name, nf4" in shown
    assert statuses(cli("diff", "--baselines=gpu")) == "1 added."
    git.commit()
    assert "test_it.py::test_a [new/name, nf4" in cli("log").out


@pytest.mark.parametrize("seed", range(3))
def test_the_log_replays_to_the_last_version(git, cli, seed):
    """Each change starts where the one before it ended, whatever happens to its neighbours."""
    chance, sizes = random.Random(seed), {}
    for number in range(12):
        for name in chance.sample("abcdef", 2):
            sizes[f"{name}.py::test_{name}"] = chance.choice([0, 1, 2, 3, 4])
        store(git, *(line(*each) for each in sizes.items() if each[1]), commit=str(number))
    replayed = {}
    for row in reversed(list(csv.DictReader(io.StringIO(cli("log", "--csv").out)))):
        if row["figure"] == "peak":
            assert replayed.get(row["nodeid"], "") == row["old"]
            replayed[row["nodeid"]] = row["new"]
    assert {k: int(v) // MiB for k, v in replayed.items() if v} == {
        k: v for k, v in sizes.items() if v
    }


@pytest.mark.parametrize("project", ["project-1", "project-2"])
def test_older_formats_are_read_and_converting_them_is_no_change(git, cli, project):
    shutil.copytree(FORMATS / project / "baselines", folder := git.path / "baselines")
    git.commit("Record")
    [file] = folder.glob("test_it.py/none/*.json")
    stored = json.loads(file.read_text())
    name, entries = next(iter(stored["tests"].items()))
    entries["1 gpu"]["peak"] += 7 * MiB
    file.write_text(json.dumps(stored, indent=2))
    assert statuses(cli("diff")) == "1 grew."
    git.commit("Grow")
    with store_at(folder).editing([]):
        pass
    assert (file.exists(), statuses(cli("diff"))) == (False, "no change.")
    git.commit("Convert")
    shown = cli("log", name).out
    assert [each.split()[2] for each in shown.splitlines() if each[:1].strip()] == [
        "Grow",
        "Record",
    ]
    assert "+7.00 MiB" in shown
    assert statuses(cli("diff", "HEAD~2")) == "1 grew."


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=1, sort_keys=True).encode(),
        lambda text: json.dumps(json.loads(text), ensure_ascii=False).encode(),
    ],
)
def test_a_file_that_another_tool_saved_reads_like_a_clean_one(git, cli, save):
    path = store(git, line("test_é", 10), commit="Record")
    path.write_bytes(save(text := path.read_text()))
    assert statuses(cli("diff")) == "no change."
    path.write_bytes(save(text.replace(str(10 * MiB), str(20 * MiB))))
    assert statuses(cli("diff")) == "1 grew."


def test_damage_stops_a_diff_and_costs_the_log_only_that_version(git, cli):
    path = store(git, line("test_a", 10), commit="Record")
    path.write_text("<<<<<<< ours\n" + path.read_text())
    run = cli("diff")
    assert (run.status, f"{FILE}.jsonl, line 1: has merge conflict markers" in run.err) == (2, True)
    git.commit("Damage")
    store(git, line("test_a", 20), commit="Mend")
    run = cli("log")
    assert (run.status, "merge conflict markers" in run.err) == (0, True)
    assert "from 10.00 MiB to 20.00 MiB" in run.out
    store(git, line("test_a", 20, residual="much"))
    assert "residual must be a whole number of bytes" in cli("diff").err


def test_other_json_files_are_left_alone(git, cli):
    (folder := git.path / "baselines/bert/glue").mkdir(parents=True)
    (folder / "scores.json").write_text('{"format": 9, "tests": {"accuracy": 1}}')
    git.commit()
    assert "No baselines are committed here." in cli("diff").out
    assert cli("diff", "--fail-above=0").status == cli("log").status == 2
    (folder / "samples.jsonl").write_text('{"test": "x", "section": 3}\n')
    store(git, line("test_a", 10))
    assert statuses(cli("diff")) == "1 added."


def test_shallow_clones_and_unknown_revisions_get_a_clear_error(git, cli, tmp_path, monkeypatch):
    store(git, line("test_a", 10), commit="Record")
    git("switch", "-c", "work")
    store(git, line("test_a", 20), commit="Grow")
    for words in (["nowhere"], ["--", "--output=x"], ["HEAD^{tree}"]):
        run = cli("diff", *words)
        assert (run.status, f"git knows no revision {words[-1]!r}" in run.err) == (2, True)
    assert "no committed baseline matches 'test_b'" in cli("log", "test_b").err
    git("clone", "--depth=1", git.path.as_uri(), str(tmp_path / "shallow"))
    git("clone", git.path.as_uri(), str(tmp_path / "whole"))
    git("branch", "--move", "main", "trunk")
    assert "no branch named main or master; name a revision" in cli("diff").err
    assert statuses(cli("diff", "trunk")) == "1 grew."
    monkeypatch.chdir(tmp_path / "whole/baselines")  # it has only origin/main
    assert statuses(cli("diff")) == "1 grew."
    monkeypatch.chdir(tmp_path / "shallow")
    for words in (["diff"], ["diff", "HEAD^"], ["log"]):
        run = cli(*words)
        assert (run.status, "shallow" in run.err, "fetch-depth: 0" in run.err) == (2, True, True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert "not a git repository" in cli("log").err


def test_outside_text_stays_text(git, cli):
    name, phase = f"::error::{AWKWARD}", "\n::error::planted ##[error]"
    store(git, line(name, 1), line(name, 1, phase), commit="=::error::subject ##[error]")
    store(git, line(name, 1), line(name, 9, phase))
    for text in (cli("diff").out, cli("log").out):
        assert [each for each in text.splitlines() if each.lstrip().startswith("::")] == []
        assert "##[" not in text
    assert ",'=::error::subject" in cli("log", "--csv").out
    blocks = MarkdownIt("commonmark").enable("table").parse(cli("diff", "--markdown").out)
    leaves = (leaf for block in blocks for leaf in block.children or ())
    assert {leaf.type for leaf in leaves if "error" in leaf.content} == {"code_inline"}


def test_a_word_after_a_bare_option_is_a_path_only_with_its_suffix(git, cli):
    store(git, line("test_a", 10), commit="Record")
    assert cli("diff", "--markdown", "main").out.startswith("## GPU memory baselines: no change")
    assert cli("log", "--csv", "test_a").out.startswith("commit,")
    cli("log", "--csv", "log.csv", "test_a")
    assert git("status", "--short") == "?? log.csv\n"
    assert "'voodoo2' is not a GPU" in cli("fit", "--csv", "qwen3-8b", "--gpu=voodoo2").err


def test_neither_command_imports_torch_or_pytest(git):
    store(git, line("test_a", 10), commit="Record")
    program = (
        "import sys; from pytest_gpumem.cli import main; "
        "assert main(['diff']) == main(['log']) == 0; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=git.path, text=True)
    assert {"torch", "pytest", "pandas"} & set(loaded.split()) == set()


@pytest.mark.parametrize("project", ["project-1", "project-2", "project-3"])
def test_compare_says_that_it_was_given_baselines(cli, project):
    file = next((FORMATS / project).glob("baselines/*/*/*.json*"))
    run = cli("compare", file, file)
    assert (run.status, "is a baseline file" in run.err, "diff`" in run.err) == (2, True, True)


def test_a_renamed_case_is_followed_though_its_old_entry_stays(git, cli):
    module, kept = git.path / "test_it.py", [line("test_a[small]", 1), line("test_a[large]", 10)]
    module.write_text('test_a("small", "large")')
    store(git, *kept, commit="Record")
    store(git, *kept, line("test_a[larger]", 30))
    for cases, totals, status in (('"larger"', "1 grew.", 1), ('"large", "larger"', "1 added.", 0)):
        module.write_text(f'test_a("small", {cases})')
        run = cli("diff", "--fail-above=5%")
        assert (statuses(run), run.status) == (totals, status)


def test_what_an_import_newly_leaves_is_growth_in_a_recorded_module(git, cli):
    row = {"test": "test_it.py::(import)", "section": "", "kind": "import", "residual": 300 * MiB}
    store(git, line("test_a", 10), commit="Record")
    store(git, line("test_a", 10), row)
    run = cli("diff", "--fail-above=5%", "--markdown")
    assert (run.status, "❌ **Fails `--fail-above`:** `test_it.py::(import)`" in run.out) == (
        1,
        True,
    )
    assert cli("log").status == 0
    git.commit("Hold more")
    assert "grew: test_it.py::(import)" in cli("log").out
    store(git, row | {"test": "test_new.py::(import)"}, file="test_new.py/none/nvidia-l4")
    assert statuses(cli("diff")) == "1 added."


def test_neither_a_gain_nor_a_fallback_nor_another_card_is_misread(git, cli):
    path = store(git, line("test_a", 100), commit="Record")
    store(git, line("test_a", 50, residual=1024))
    assert cli("diff", "--fail-above=5%").status == 0
    store(git, line("test_a", 0))
    assert statuses(cli("diff")) == "1 changed."
    path.unlink()
    store(git, line("test_a", 300), file="org--name/nf4/nvidia-t4")
    assert (cli("diff").status, cli("diff", "--fail-above=5%").status) == (0, 2)
