"""The workflows and recipes that users copy. Their shell steps run here, on real repositories."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import yaml
from support import COMPLETE, UPDATE

ROOT = Path(__file__).parents[2]
WORKFLOWS = ROOT / ".github/workflows"
GATES = ("gpumem-simulated", "gpumem-gpu")


def workflow(name):
    return yaml.safe_load((WORKFLOWS / f"{name}.yml").read_text())


def step(name, job, title):
    [found] = (
        s for s in workflow(name)["jobs"][job]["steps"] if s.get("name", "").startswith(title)
    )
    return found["run"]


def bash(script, folder, **variables):
    """As GitHub runs a step."""
    path = {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    env = os.environ | path | {name: str(value) for name, value in variables.items()}
    command = ["bash", "-e", "-c", script]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_the_workflows_pass_actionlint():
    lint = subprocess.run(["actionlint", *WORKFLOWS.glob("*.yml")], capture_output=True, text=True)
    assert lint.returncode == 0, lint.stdout + lint.stderr


def test_each_gate_has_its_own_check_and_runs_in_a_merge_queue():
    assert len({workflow(name)["jobs"]["gate"]["name"] for name in GATES}) == 2
    assert all("merge_group" in workflow(name)[True] for name in GATES)  # YAML reads `on` as true


@pytest.mark.parametrize("result", ["success", "failure", "skipped", "cancelled"])
def test_the_gpu_check_passes_only_if_the_gate_did(result, tmp_path):
    script = step("gpumem-gpu", "gate", "Pass only")
    assert (bash(script, tmp_path, RESULT=result).returncode == 0) == (result == "success")


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not on PATH")
def test_accepting_a_pull_requests_run_turns_it_green(suite, git, tmp_path):
    """The gate measured the merge, which has a change from main that the branch lacks."""
    source = "from sizes import OTHER\ndef test_it(gpumem): alloc({} + OTHER)\n"
    suite.write(source.format(10) + "def test_gone(gpumem): alloc(1)")
    suite.write("OTHER = 0", "sizes.py", prelude="")
    suite.run(UPDATE)
    git.diverge(
        lambda: suite.write("OTHER = 50", "sizes.py", prelude=""),
        lambda: suite.write(source.format(20)),
    )
    git("clone", "--bare", ".", str(origin := tmp_path / "origin"))
    git("switch", "--detach")
    git("merge", "--no-ff", "other")
    git("push", str(origin), "HEAD:refs/pull/1/merge")
    assert suite.run(COMPLETE).ret == 1
    (artifact := tmp_path / "results/gpumem-gpu").mkdir(parents=True)
    shutil.copy(suite.path / "results.json", artifact)

    git("clone", "--no-local", "--branch=other", str(origin), str(runner := tmp_path / "runner"))
    summary, head = tmp_path / "summary.md", git("rev-parse", "other").strip()
    variables = {"RUN": 1, "GITHUB_RUN_NUMBER": 2, "RUNNER_TEMP": tmp_path}
    variables["GITHUB_STEP_SUMMARY"] = summary
    check_out = step("gpumem-accept", "accept", "Check out")
    assert "neither this commit nor" in bash(check_out, runner, GITHUB_SHA="0", **variables).stdout
    for title in ("Check out", "Update", "Push"):
        done = bash(step("gpumem-accept", "accept", title), runner, GITHUB_SHA=head, **variables)
        assert (done.returncode, "warning" in done.stderr) == (0, False), done.stderr
    git("pull", "--ff-only", str(origin), "gpumem/accept-1-2")
    assert suite.run(COMPLETE).ret == 0

    git("switch", "--detach", "main")
    git("merge", "--no-ff", "FETCH_HEAD")
    for name, job in zip(GATES, ("gate", "measure"), strict=True):
        script = step(name, job, "Show what").replace(".venv/bin/", "")
        bash(script, suite.path, BASE="HEAD^", GITHUB_STEP_SUMMARY=summary)
    assert summary.read_text().count("GPU memory baselines: 1 grew, 1 removed") == 3


def test_the_bisect_recipe_finds_the_commit_that_grew(suite, git):
    for number, mib in enumerate([10, 10, 30]):
        suite.write(f"def test_step(gpumem): alloc({mib})", "test_model.py")
        git.commit(f"Change {number}")
    git("tag", "v1.2", "HEAD~2")
    [recipe] = re.findall(
        r"```sh\n(git switch .*?)```", (ROOT / "docs/recipes.md").read_text(), re.S
    )
    done = bash(recipe, suite.path)
    assert f"{git('rev-parse', 'main').strip()} is the first bad commit" in done.stdout, done
