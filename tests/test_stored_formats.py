"""Files that commit b86a422 wrote, on torch 2.14, still open whole. Never record them again."""

import json
import shutil
from pathlib import Path

import pytest
from baselines.recording import store_at
from support import COMPLETE, UPDATE, MiB, failed

from pytest_gpumem import cli, load_results
from pytest_gpumem.baselines.entries import figures_of, find_record, records
from pytest_gpumem.hardware.recording import read_recording

FORMATS = Path(__file__).with_name("formats")


def stored_project(suite, name):
    shutil.copytree(FORMATS / name, suite.path, dirs_exist_ok=True)
    (suite.path / "suite.txt").rename(suite.path / "test_it.py")
    return suite


@pytest.fixture
def project(suite):
    return stored_project(suite, "project-2")


@pytest.mark.simulated
@pytest.mark.parametrize(("extra", "failures"), [(0, 0), (2 * MiB, 4)])
def test_baselines_of_format_2_gate_on_any_torch(project, monkeypatch, extra, failures):
    monkeypatch.setenv("EXTRA", str(extra))
    before, run = project.baselines(), project.run(COMPLETE)
    assert (run.ret, len(failed(run))) == (min(failures, 1), failures)
    assert project.baselines() == before


def stored(project):
    with store_at(project.path / "baselines").editing([]) as document:
        return dict(document)


def test_their_results_open_and_give_the_same_baselines(project):
    converted = stored(project)
    shutil.rmtree(project.path / "baselines")
    assert cli.main(["accept", "released.json"]) == 0
    assert stored(project) == converted
    assert load_results(project.path / "released.json")["nodeid"].nunique() == 4


@pytest.mark.simulated
def test_an_update_converts_them_and_keeps_every_figure_and_trace(project):
    before = {}
    for file in project.path.glob("baselines/*/*/*.json"):
        before |= {test: by["1 gpu"] for test, by in json.loads(file.read_text())["tests"].items()}
    project.run(UPDATE, "-k", "pinned or shared")
    assert {Path(name).suffix for name in project.baselines()} == {".jsonl"}
    after = {key.nodeid: entry for key, entry in stored(project).items()}
    for test, entry in before.items():
        for kind, section, old in records(entry):
            new, kept = (
                find_record(after[test], kind, section),
                old.keys() - {"state", "phases", "fixtures"},
            )
            assert {name: new[name] for name in kept} == {name: old[name] for name in kept}
        assert figures_of(after[test]).items() >= figures_of(entry).items()
    assert list(project.line("test_shared[1]")["state"]["left"]) == ["table in test_it.py"]
    assert project.run(COMPLETE).ret == project.run(COMPLETE, "-k", "shared and 2").ret == 0


@pytest.mark.simulated
def test_their_shared_state_is_allowed_for(project):
    assert project.run(COMPLETE, "-k", "shared and 2").ret == 0


def test_a_recording_of_format_1_opens_whole():
    stored = json.loads((FORMATS / "recording-1.json").read_text())
    recording = read_recording(FORMATS / "recording-1.json")
    assert {name: vars(step) for name, step in recording.steps.items()} == stored["steps"]
    assert (recording.versions, recording.simulated) == (stored["versions"], True)


@pytest.fixture
def first_rules(suite):
    """Commit 4ad50db recorded these, before teardowns and the four wide figures were gated."""
    return stored_project(suite, "project-3")


@pytest.mark.simulated
@pytest.mark.parametrize(("extra", "failures"), [(0, 0), (2, 2)])
def test_baselines_of_the_first_rules_gate_what_they_have(
    first_rules, monkeypatch, extra, failures
):
    monkeypatch.setenv("EXTRA", str(extra))
    monkeypatch.setenv("CI", "true")
    for run in (first_rules.run(), first_rules.run(COMPLETE)):
        assert (run.ret, len(failed(run))) == (min(failures, 1), failures)


@pytest.mark.simulated
def test_an_update_gives_them_the_rest(first_rules):
    assert "2 tests with a baseline that gates fewer figures" in first_rules.run().text
    first_rules.run(UPDATE)
    assert first_rules.line("test_with_fixtures", "saver (teardown)")["peak"] == 300 * MiB
    assert first_rules.line("test_with_fixtures", "outside_torch")["non_torch"] == 300 * MiB
    assert first_rules.line("test_untidy")["collected"] == 300 * MiB
    assert "fewer figures" not in first_rules.run().text
