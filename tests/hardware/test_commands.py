"""The doctor, `make hardware` and the replay, as a user runs them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from quick import once

from pytest_gpumem import cli, simulator
from pytest_gpumem.hardware.probes import PROBES

ROOT = Path(__file__).parents[2]
RECORDINGS = sorted((ROOT / "recordings").glob("*.json"))


@pytest.fixture(scope="module")
def doctor(command, tmp_path_factory):
    def examine():
        path = tmp_path_factory.mktemp("doctor") / "found.json"
        return command("doctor", f"--json={path}", gpu="h100-80gb"), json.loads(path.read_text())

    return once(tmp_path_factory, "doctor", examine)


@pytest.mark.simulated
@pytest.mark.parametrize("name", [step.name for step in PROBES])
def test_a_probe_passes_on_a_sound_machine(doctor, name):
    done, recording = doctor
    step = recording["steps"][name]
    refused = name == "ipc" and "not supported on pytest-gpumem's simulated GPU" in step["seen"]
    assert step["status"] == ("skipped" if refused else "ok"), step
    assert step["seen"] in done.stdout


@pytest.mark.simulated
def test_the_doctor_trusts_the_simulator_and_says_that_it_is_one(doctor):
    done, recording = doctor
    assert (done.returncode, recording["simulated"], recording["pending"]) == (0, True, [])
    assert "SIMULATED NVIDIA H100" in recording["made_on"]
    assert "SIMULATED NVIDIA H100" in done.stdout
    assert "a real NVIDIA" not in done.stdout


def test_where_cuda_does_not_start_the_doctor_fails_and_skips_the_rest(command, tmp_path):
    done = command("doctor", f"--json={tmp_path / 'found.json'}", CUDA_VISIBLE_DEVICES="")
    first, meaning, *rest = done.stdout.splitlines()
    assert done.returncode == 1
    assert first.split()[:2] == ["FAILED", "cuda"]
    assert "Nothing can be measured here" in meaning
    assert sum(line.endswith("needs CUDA") for line in rest) == len(PROBES) - 1
    assert ("pytest --gpumem-simulate=" in done.stdout) == bool(simulator.active())
    assert "CUDA never started" in command("replay", tmp_path / "found.json").stderr


@pytest.mark.simulated
def test_make_hardware_needs_no_installation_and_a_crash_loses_nothing(tmp_path):
    checkout, python = tmp_path / "check out", tmp_path / "bare/bin/python"
    shutil.copytree(ROOT / "pytest_gpumem", checkout / "pytest_gpumem")
    shutil.copy(ROOT / "Makefile", checkout)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    [site] = (tmp_path / "bare").glob("lib/*/site-packages")
    for entry in Path(pytest.__file__).parents[1].iterdir():
        if not any(name in entry.name for name in ("gpumem", "plotly", "bitsandbytes", "pandas")):
            (site / entry.name).symlink_to(entry)

    make = ["make", "--silent", "hardware", f"PYTHON={python}"]
    with subprocess.Popen(
        [python, "-m", "pytest_gpumem", "simulate", "l4", "--", *make],
        cwd=checkout,
        env=simulator.without_simulation(os.environ) | {"PYTHONPATH": "", "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert any("counters" in line for line in process.stdout)
        os.killpg(process.pid, signal.SIGKILL)

    recording = json.loads((checkout / "recording.json").read_text())
    assert "pytest-gpumem" not in recording["versions"]
    assert [step["status"] for step in recording["steps"].values()][:3] == ["ok"] * 3
    assert "compiled: layers and backward" in recording["pending"]


@pytest.mark.simulated
def test_a_replay_finds_a_planted_difference(command, tmp_path):
    path, steps = tmp_path / "recording.json", "workspaces|attention: (flash|math)"
    # The replay must take the card and this setting from the recording.
    done = command(
        "trial", f"--json={path}", "-k", steps, gpu="t4", CUBLAS_WORKSPACE_CONFIG=":1024:2"
    )
    assert done.returncode == 0, done.stdout
    recording = json.loads(path.read_text())
    assert recording["steps"]["workspaces"]["figures"]["workspace"] == 2 << 20
    recording["steps"]["attention: math"]["figures"]["peak"] += 1
    path.write_text(json.dumps(recording))

    done = command("replay", path)
    heading, *lines, _, totals = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert "recorded on a SIMULATED Tesla T4" in heading
    assert lines[:2] == ["equal cuda", "equal workspaces"]
    assert lines[2].startswith("DIFFERS attention: math peak: recorded")
    assert lines[2].endswith("(-1)")
    assert lines[3] == "not compared attention: flash skipped: needs compute capability 8.0"
    assert totals == "2 equal, 0 explained, 1 not compared, 1 differs."


@pytest.mark.simulated
@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.name)
def test_the_simulator_agrees_with_each_committed_recording(command, path):
    done = command("replay", path)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert path.stem.endswith("-simulated") == json.loads(path.read_text())["simulated"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trial", "-k", "("], "is not a regular expression"),
        (["trial", "-k", "atention"], "matches no step. They are: cuda; footprint;"),
        (["trial", "--json=file.py"], "would overwrite Python source"),
        (["doctor", "--json=file.py/found.json"], "part of that path is a file"),
        (["replay", "absent.json"], "absent.json: no such file"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(
    words, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("file.py").touch()
    assert cli.main(words) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, os.listdir()) == ("", ["file.py"])  # noqa: PTH208
