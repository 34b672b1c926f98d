"""`pytest-gpumem accept` over several jobs' results, and updates that are killed half way."""

import itertools
import shutil
import signal

import pytest
from support import without_gaps

from pytest_gpumem import cli

SOURCE = """
import os

@pytest.mark.gpumem
@pytest.mark.parametrize("model", ["a", "b", "c"])
@pytest.mark.parametrize("size", [1, 2])
def test_it(model, size):
    alloc(size + int(os.environ.get("MORE", 0)))
"""

# Python's audit events precede each opening, renaming and removal of a file.
KILLED_AT = """
import os, signal, sys
from pytest_gpumem import baselines, cli

steps = iter(range(int(sys.argv.pop(1)), -1, -1))

def step(event, arguments):
    if event.startswith(("open", "os.")) and "baselines/" in str(arguments[:1]):
        if event != "os.kill" and "pytest_gpumem" not in str(arguments[0]) and not next(steps):
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(step)
sys.exit(cli.main())
"""


@pytest.fixture
def job(suite):
    """Runs part of the suite as a CI job would, and returns the name of its artifact."""
    suite.write(SOURCE)

    def run(name, *options):
        suite.run(*options)
        return (suite.path / "results.json").rename(suite.path / name).name

    return run


def test_overlapping_shards_give_the_baselines_of_one_run(suite, job):
    job("whole.json", "--gpumem-update-baselines", "--gpumem-baselines=whole")
    shards = job("1.json", "-k", "1 or 2-a"), job("2.json", "-k", "2", "--gpumem-strict")
    assert cli.main(["accept", *shards]) == 0
    assert len(suite.baselines()) == 3
    assert without_gaps(suite.baselines()) == without_gaps(suite.baselines("whole"))


def test_conflicting_shards_are_named_and_change_nothing(suite, job, monkeypatch, capsys):
    first = job("1.json")
    monkeypatch.setenv("MORE", "1")
    second = job("2.json", "-k", "2-b")
    assert cli.main(["accept", first, second]) == cli.ERROR
    error = capsys.readouterr().err
    assert "test_it.py::test_it[2-b]" in error
    assert "2,097,152 B" in error
    assert "3,145,728 B" in error
    assert not suite.baselines()


def test_an_update_killed_at_any_step_leaves_every_file_whole(suite, job, project, monkeypatch):
    job("old.json", "--gpumem-update-baselines", "--gpumem-baselines=old")
    monkeypatch.setenv("MORE", "1")
    results = suite.path / job("new.json", "--gpumem-update-baselines", "--gpumem-baselines=new")
    old, new = suite.baselines("old"), suite.baselines("new")
    updated = set()
    for step in itertools.count(step=2):
        shutil.copytree(suite.path / "old", project.path / "baselines", dirs_exist_ok=True)
        process = project.command("-c", KILLED_AT, str(step), "accept", str(results))
        files = project.baselines()
        assert files.keys() == old.keys()
        assert all(files[path] in (old[path], new[path]) for path in files)
        updated.add(sum(files[path] == new[path] for path in files))
        if process.returncode != -signal.SIGKILL:
            break
    assert process.returncode == 0, process.stdout
    assert updated == {0, 1, 2, 3}
