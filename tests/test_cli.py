"""The pytest-gpumem command."""

import csv
import io
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from report.samples import FORMAT_1, failure, many, sample, save
from support import MiB

from pytest_gpumem import simulator
from pytest_gpumem.cli import main

COMMAND = Path(sysconfig.get_path("scripts"), "pytest-gpumem")


@pytest.fixture
def cli(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return cli


@pytest.fixture
def compare(cli, tmp_path):
    def compare(old, new, *options):
        return cli("compare", save(tmp_path / "old", *old), save(tmp_path / "new", *new), *options)

    return compare


def installed(*words, **options):
    environ = simulator.without_simulation(os.environ)
    return subprocess.run([COMMAND, *words], env=environ, capture_output=True, text=True, **options)


def test_report_shows_failures_and_the_table(cli):
    run = cli("report", FORMAT_1)
    assert run.status == 0
    assert "FAILED test_layers.py::test_cache\n    residual on cuda:0" in run.out
    assert "GPU memory on nvidia-a100-sxm4-40gb-simulated" in run.out
    assert "4 gated (2 failed)" in run.out


def test_report_to_stdout_prints_nothing_else(cli):
    run = cli("report", FORMAT_1, FORMAT_1, "--csv=-", "--rows=phases")
    phases = [row["phase"] for row in csv.DictReader(io.StringIO(run.out))]
    assert (len(phases), phases.count("serve")) == (22, 2)


def test_one_unwritable_report_does_not_stop_the_others(cli, tmp_path):
    run = cli("report", FORMAT_1, f"--markdown={tmp_path}", "--csv=r.csv")
    assert run.status == 2
    assert f"cannot write the markdown report to {tmp_path}: Is a directory" in run.err
    assert (tmp_path / "r.csv").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: COMMAND"),
        ("report r.json gone.json", "gone.json: no such file"),
        ("compare r.json cut.json", "cut.json, line 2: the file is cut short"),
        ("accept r.json cut.json", "cut.json, line 2: the file is cut short"),
        ("report r.json --html ./r.json", "would overwrite a results file"),
        ("report r.json --markdown=x --csv=x", "would overwrite the csv report"),
        ("report r.json --markdown=- --csv=-", "only one report can go to standard output"),
        ("report --html cut.json r.json", "would overwrite a JSON file, cut.json"),
        ("compare r.json r.json --fail-above lots", "'lots' is not a size or a percentage"),
        ("simulate a100-40gb --value-limit 1.5 -- true", "'1.5' is not a size"),
        ("simulate a100-40gb python x.py", "put `--` before the command"),
        ("simulate a100-40gb", "no command to run"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(cli, tmp_path, words, message):
    data = save(tmp_path / "r.json", sample()).read_bytes()
    (tmp_path / "cut.json").write_bytes(data[:100])
    run = cli(*words.split())
    assert (run.status, run.out) == (2, "")
    assert message in run.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut.json", "r.json"]
    assert (tmp_path / "r.json").read_bytes() == data


def test_a_report_on_stdout_is_utf8_in_any_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert installed("report", FORMAT_1, "--markdown=-", encoding="utf-8").stdout.startswith(
        "## ❌"
    )


def test_a_failure_with_no_message_is_still_shown(cli, tmp_path):
    path = save(tmp_path / "r.json", sample(verdict="failed", failures=[failure("")]))
    assert "FAILED test_layers.py::test_steady" in cli("report", path).out


def test_a_closed_pipe_is_no_traceback(tmp_path):
    save(tmp_path / "r.json", *many(2000, timeline={}, trace=None, fixtures=[]))
    script = ["sh", "-c", '"$0" report r.json --markdown - | head -n 1', COMMAND]
    run = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True)
    assert ("2,000 passed" in run.stdout, run.stderr) == (True, "")


def test_compare_lists_the_largest_rise_first(compare):
    old = [sample(nodeid=name) for name in ("same", "small", "large", "less", "gone", "blind")]
    peaks = {"same": 8 * MiB, "small": 8 * MiB + 1, "large": 12 * MiB, "less": 1, "blind": None}
    new = [sample(nodeid=name, peak=peak) for name, peak in (peaks | {"fresh": 1}).items()]
    run = compare(old, new)
    assert run.status == 0
    assert [line for line in run.out.splitlines() if line[:1].islower()] == [
        "grew: large",
        "grew: small",
        "not measured: blind",
        "shrank: less",
        "removed: gone",
        "added: fresh",
    ]
    assert "8.00 MiB -> 12.00 MiB  +4.00 MiB (+50.0%)" in run.out


def test_compare_names_the_card_and_version_that_differ(compare):
    old = sample(environment={"torch": "2.11", "cuda": "13.0"})
    new = sample(environment={"torch": "2.14", "cuda": "13.0"}, gpu="nvidia-l4")
    assert compare([old], [new]).out.splitlines() == [
        "gpus: nvidia-a100-sxm4-40gb-simulated -> nvidia-l4",
        "torch: 2.11 -> 2.14",
        "",
        "Tests and phases: 1 same. The old figures come from a simulated GPU.",
    ]


def test_compare_matches_merged_runs_by_card(compare):
    tests = [sample(gpu="a", peak=1), sample(gpu="b", peak=2), sample(gpu="b", peak=3)]
    assert "Tests and phases: 3 same." in compare(tests, [*tests[1:], tests[0]]).out


def test_compare_names_the_line_that_grew_though_it_moved(compare):
    new = sample(peak=11 * MiB)
    new["trace"]["peak"][0] |= {"size": 11 * MiB, "line": 50}
    assert "+3.00 MiB  test_layers.py:50 in block  return torch" in compare([sample()], [new]).out


def test_compare_csv_has_every_figure_and_phase(compare):
    new = sample("test_estimate", non_torch=None)
    new["phases"][0]["peak"] -= 5
    run = compare([sample("test_estimate")], [new], "--csv=-")
    rows = {row["phase"]: row for row in csv.DictReader(io.StringIO(run.out))}
    assert (rows["load"]["peak_old"], rows["load"]["peak_change"]) == (str(32 * MiB), "-5")
    assert [rows[""][f"non_torch_{end}"] for end in ("old", "new", "change")] == ["0", "", ""]


@pytest.mark.parametrize(
    ("limit", "changes", "status"),
    [
        ("25%", {"peak": 10 * MiB}, 0),
        ("25%", {"peak": 10 * MiB + 1}, 1),
        ("1 MiB", {"residual": MiB}, 0),
        ("1 MiB", {"residual": MiB + 1}, 1),
        ("1 GiB", {"residual": None}, 1),
        ("1 GiB", {"peak": 0, "failures": [failure("ran out", "out of memory")]}, 1),
        ("1 GiB", {"nodeid": "another"}, 2),
    ],
)
def test_fail_above(compare, limit, changes, status):
    others = [sample(nodeid="other")] if status == 1 else []
    run = compare([sample(), *others], [sample(**changes), *others], "--fail-above", limit)
    assert run.status == status


def test_fail_above_sees_a_card_that_is_not_the_busiest(compare):
    def on_cards(*peaks):
        devices = {str(i): {"peak": peak * MiB, "residual": 0} for i, peak in enumerate(peaks)}
        return [sample(peak=max(peaks) * MiB, devices=devices, gpus_used=len(peaks))]

    assert compare(on_cards(10, 1), on_cards(1, 10), "--fail-above=0").status == 0
    run = compare(on_cards(10, 1), on_cards(10, 9), "--fail-above=10%")
    assert run.status == 1
    assert "test_steady (card 2, busiest first)\n    peak      1.00 MiB -> 9.00 MiB" in run.out


def test_freeing_an_earlier_tests_memory_is_no_figure_to_keep_up(compare):
    assert compare([sample(residual=-5 * MiB)], [sample(residual=0)], "--fail-above=0").status == 0


def test_a_sweep_point_that_ran_out_is_no_gain(compare):
    new = sample("test_sweep")
    new["sweeps"][0]["points"][0]["out_of_memory"] = True
    new["phases"][0]["peak"] = 0
    run = compare([sample("test_sweep")], [new], "--fail-above=1GiB")
    assert "sweep[tokens=4096,width=2] (ran out of memory in new)" in run.out
    assert (run.status, "shrank" in run.out) == (1, False)


def test_accept_records_only_what_passed_its_limits(cli, tmp_path):
    assert cli("accept", FORMAT_1, "--baselines=figures").status == 0
    recorded = "".join(path.read_text() for path in (tmp_path / "figures").rglob("*.jsonl"))
    assert ("test_new" in recorded, "test_cache" in recorded) == (True, False)


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ([{}, {"peak": 5, "devices": {"0": {"peak": 5, "residual": 0}}}], "conflicting figures"),
        ([{"recordable": False}], "nothing to accept"),
    ],
)
def test_accept_refuses(cli, tmp_path, tests, message):
    run = cli("accept", save(tmp_path / "r.json", *(sample(**changes) for changes in tests)))
    assert (run.status, message in run.err) == (2, True)
    assert not (tmp_path / "baselines").exists()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("pytest.ini", "[pytest]\ngpumem_baselines = gpu/figures"),
        ("tox.ini", "[pytest]\ngpumem_baselines = x\naddopts = -q --gpumem-baselines=gpu/figures"),
        ("pyproject.toml", "[tool.pytest.ini_options]\ngpumem_baselines = 'gpu/figures'"),
        ("setup.cfg", "[tool:pytest]\naddopts = --gpumem-baselines=gpu/figures"),
    ],
)
def test_accept_writes_where_pytest_reads(suite, monkeypatch, capsys, name, settings):
    (suite.path / "tox.ini").unlink()
    (suite.path / name).write_text(settings)
    suite.write("def test_it(gpumem): alloc(1)", "sub/test_it.py")
    suite.run("--gpumem-strict").assert_outcomes(failed=1)
    monkeypatch.chdir("sub")
    capsys.readouterr()
    assert main(["accept", "../results.json"]) == 0
    out, err = capsys.readouterr()
    assert (out.startswith("../gpu/figures/sub--test_it.py/none/"), err) == (True, "")
    suite.run("--gpumem-strict").assert_outcomes(passed=1)


def test_accept_warns_outside_the_project(cli):
    run = cli("accept", FORMAT_1)
    assert (run.status, "none of these tests is under" in run.err) == (0, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [("[pytest", "pytest.ini:1"), ("[pytest]\ngpumem_baselines = 'x'", "has quotes or a comment")],
)
def test_accept_guesses_no_folder_from_damaged_settings(cli, tmp_path, settings, message):
    (tmp_path / "pytest.ini").write_text(settings)
    run = cli("accept", FORMAT_1)
    assert (run.status, message in run.err) == (2, True)
    assert list(tmp_path.iterdir()) == [tmp_path / "pytest.ini"]


def test_simulate_passes_on_the_cards_the_arguments_and_the_status():
    program = (
        "import sys, pynvml; from pytest_gpumem import simulator; pynvml.nvmlInit(); "
        "print(pynvml.nvmlDeviceGetCount(), simulator.active().value_limit, sys.argv[1:]); exit(7)"
    )
    python = [sys.executable, "-c", program, "--", "--help"]
    run = installed("simulate", "h100-80gb:3", "--value-limit=1KiB", "--", *python)
    assert (run.returncode, run.stdout) == (7, "3 1024 ['--', '--help']\n"), run.stderr


def test_simulate_lists_the_cards_when_one_is_unknown():
    run = installed("simulate", "voodoo2", "--", "true")
    assert run.returncode == 2
    assert "a100-40gb" in run.stderr


def test_compare_sees_a_wider_fixture_and_takes_no_crash_for_a_gain(suite, capsys):
    source = """
        @pytest.fixture(scope="module")
        def model():
            return alloc({0})

        def test_serves(model, gpumem):
            pass

        def test_crashes(gpumem):
            assert {0} == 5
            alloc(8)
    """
    for name, mib in (("old", 5), ("new", 20)):
        suite.write(source.format(mib))
        suite.run(f"--gpumem-json={name}.json")
    capsys.readouterr()
    assert main(["compare", "old.json", "new.json", "--fail-above=1%"]) == 1
    shown = capsys.readouterr().out
    assert "grew: test_it.py::test_serves > fixture model" in shown
    assert "not measured: test_it.py::test_crashes (failed in new)" in shown
