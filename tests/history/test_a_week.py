"""A week of branches, recorded by real runs, as `diff`, `log` and the summary show it."""

import csv
import io
from pathlib import Path

import pytest
from support import COMPLETE, KEEPS_WORKSPACES, UPDATE, MiB

SOURCE = """
    @pytest.mark.gpumem(model="org/name", quant="nf4")
    def test_step():
        weights = alloc(6)
        batch = alloc(4)

    def test_serve(gpumem):
        alloc(40)
        gpumem.capacity("tokens", 1000)

    def test_decode(gpumem): alloc(20)
    def test_obsolete(gpumem): alloc(5)
"""
TRACE = "--gpumem-trace"


@pytest.fixture
def team(suite, git, cli):
    class Team:
        def branch(self, name, old, new):
            git("switch", "-c", name, "main")
            module = suite.path / "test_it.py"
            assert old in module.read_text()
            module.write_text(module.read_text().replace(old, new))

        def gate(self):
            """The exit status and the job's summary."""
            run = suite.run(COMPLETE, TRACE, "--gpumem-markdown=summary.md")
            return run.ret, (suite.path / "summary.md").read_text()

        def accept(self, subject):
            """Accept the failed run, see the gate turn green, and return the diff."""
            assert cli("accept", "--prune", "results.json").status == 0
            status, summary = self.gate()
            assert (status, summary[:4]) == (0, "## ✅")
            git.commit(subject)
            return cli("diff").out.splitlines()

        def merge(self, name):
            git("switch", "main")
            git("merge", "--no-ff", f"--message=Merge {name}", name)

    (suite.path / ".gitignore").write_text("results.json\nsummary.md\n.pytest_cache\n")
    suite.write(SOURCE)
    suite.run(UPDATE, TRACE)
    git.commit("Record")
    return Team()


def test_a_week_of_branches(team, git, cli, suite, many_runs):
    team.branch("rise", "batch = alloc(4)", "batch = alloc(24)")
    status, summary = team.gate()
    assert (status, summary[:26]) == (1, "## ❌ GPU memory: 1 failed,")
    lines = team.accept("Use larger batches")
    assert lines[0].endswith(": 1 grew.")
    assert lines[3].startswith("  org/name, nf4, on ")
    assert [line.strip() for line in lines[4:]] == [
        "test_it.py::test_step",
        "peak rose from 10.00 MiB to 30.00 MiB, +20.00 MiB (+200.0%)",
        "+20.00 MiB  test_it.py in alloc: return torch.empty(int(mib * MiB), dtype=torch.uint8, "
        "device=device)",
    ]
    assert cli("diff", "--markdown").out.startswith("## 📈 GPU memory baselines: 1 grew\n")
    assert [cli("diff", f"--fail-above={by}").status for by in ("199%", "200%")] == [1, 0]

    team.branch("gain", "alloc(40)", "alloc(8)")
    status, summary = team.gate()
    assert (status, "1 improved but not recorded" in summary.splitlines()[0]) == (1, True)
    assert ("### Improvements to record" in summary, "### Failures" in summary) == (True, False)
    lines = team.accept("Serve with less")
    team.merge("rise")  # main moves on, and this branch is not charged with that
    git("switch", "gain")
    assert cli("diff").out.splitlines() == lines
    assert lines[0].endswith(": 1 improved.")
    assert "peak fell from 40.00 MiB to 8.00 MiB" in lines[-1]
    assert cli("diff", "--fail-above=0").status == 0
    git("merge", "main")
    assert cli("diff").out.splitlines()[1:] == lines[1:]
    team.merge("gain")
    assert cli("diff").out.endswith(": no change.\n")

    team.branch("rename", "test_decode(gpumem): alloc(20)", "test_decoding(gpumem): alloc(25)")
    status, summary = team.gate()
    assert (status, "test_decode -> test_it.py::test_decoding" in summary) == (1, True)
    lines = team.accept("Rename")
    assert (lines[0][-9:], lines[-2].strip()) == (
        ": 1 grew.",
        "renamed from test_it.py::test_decode",
    )
    team.merge("rename")

    team.branch("delete", "def test_obsolete", "# ")
    status, summary = team.gate()
    assert (status, summary.splitlines()[0]) == (1, "## ❌ GPU memory: the run failed; 3 passed")
    assert "test_it.py::test_obsolete; bring them back" in summary
    assert "kept for want of --prune: test_it.py::test_obs" in cli("accept", "results.json").out
    lines = team.accept("Delete")
    assert (lines[0][-12:], lines[-1].strip()) == (": 1 removed.", "peak 5.00 MiB")
    team.merge("delete")

    team.branch("capacity", "1000", "900")
    assert team.gate()[0] == 1
    assert team.accept("Hold fewer")[-1].strip() == "capacity 'tokens': 1,000 -> 900 (-10.0%)"
    assert cli("diff", "--fail-above=1GiB").status == 1
    team.merge("capacity")

    def history(*pattern, figure="peak"):
        rows = csv.DictReader(io.StringIO(cli("log", "--csv", *pattern).out))
        return [
            (row["subject"], row["status"], row["nodeid"][17:], row["new"])
            for row in rows
            if row["figure"] == figure
        ]

    assert history()[:5] == [
        ("Merge capacity", "lost capacity", "serve", str(8 * MiB)),
        ("Merge delete", "removed", "obsolete", ""),
        ("Merge rename", "grew", "decoding", str(25 * MiB)),
        ("Merge gain", "improved", "serve", str(8 * MiB)),
        ("Merge rise", "grew", "step", str(30 * MiB)),
    ]
    assert [row[:3] for row in history("decoding")] == [
        ("Merge rename", "grew", "decoding"),
        ("Record", "added", "decode"),
    ]
    assert [row[0] for row in history("org/*/nf4")] == ["Merge rise", "Record"]
    assert [row[3] for row in history(figure="capacity tokens")] == ["900", "1000"]
    head = git("log", "-1", "--format=%h %cs %s", "--abbrev=7")
    assert cli("log", "test_serve").out.startswith(head)


def test_a_rename_is_followed_though_its_old_entry_was_not_pruned(team, git, cli, suite):
    team.branch("rename", "test_decode(gpumem): alloc(20)", "test_decoding(gpumem): alloc(25)")
    suite.run(UPDATE)
    assert "peak rose from 20.00 MiB to 25.00 MiB" in cli("diff").out
    git.commit()
    assert "added: test_it.py::test_decode " in cli("log", "decoding").out


def test_accept_drops_the_entry_of_a_test_that_has_opted_out(team):
    team.branch(
        "out", "def test_obsolete", "@pytest.mark.gpumem(baseline=False)\ndef test_obsolete"
    )
    assert team.gate()[0] == 1
    assert team.accept("Opt out")[0].endswith(": 1 removed.")


@pytest.mark.simulated
def test_diff_names_the_kind_of_memory_that_grew(suite, git, cli):
    source = """
        @pytest.mark.gpumem(model="tiny-mlp", quant="fp32")
        def test_train():
            model = torch.nn.Sequential(torch.nn.Linear(1024, 1024, device="cuda"))
            optimizer = torch.optim.{}(model.parameters(), lr=0.1)
            model(torch.ones(1, 1024, device="cuda")).sum().backward()
            optimizer.step()
            alloc(64)
    """
    for optimizer in ("SGD", "AdamW"):
        git.commit()
        suite.write(source.format(optimizer))
        suite.run(UPDATE, TRACE)
    shown = cli("diff").out
    assert "+8.01 MiB  optimizer state" in shown
    assert "+8.01 MiB  test_it.py in test_train: optimizer.step()" in shown
    # The manual quotes a current torch. An older one's workspaces give other sizes.
    manual = (Path(__file__).parents[2] / "docs/review.md").read_text()
    assert KEEPS_WORKSPACES or shown.partition("\n")[2] in manual


def test_results_record_their_commit_and_accept_warns_of_another(team, git, cli, suite):
    measured = git("rev-parse", "HEAD").strip()
    assert suite.run().results["environment"]["commit"] == measured
    assert cli("accept", "results.json").err == ""
    git.commit()
    assert f"measured commit {measured[:7]}" in cli("accept", "results.json").err


@pytest.mark.parametrize("narrowing", [["test_it.py"], ["test_it.py", "-k", "step", "-n", "1"]])
def test_accept_prunes_every_card_within_the_paths_that_were_run(team, suite, cli, narrowing):
    other = suite.write("def test_other(gpumem): alloc(1)", "test_other.py")
    suite.run(UPDATE)
    [file] = suite.path.glob("baselines/test_it.py/none/*[!s].jsonl")
    file.with_name("nvidia-l4.jsonl").write_text(file.read_text().replace(file.stem, "nvidia-l4"))
    other.unlink()
    team.branch("delete", "def test_obsolete", "# ")
    assert suite.run(COMPLETE, *narrowing).ret == 1
    assert "2 pruned" in cli("accept", "--prune", "results.json").out
    names = {line["test"].partition("::")[2] for line in suite.lines()}
    assert names == {"test_step", "test_serve", "test_decode", "test_other"}
    assert suite.run(COMPLETE, "test_it.py").ret == 0


def test_accepting_names_a_new_fixture_and_keeps_what_gates_a_broken_rename(suite, cli):
    suite.write("""
        def test_a(gpumem): alloc(1)
        def test_old(gpumem): alloc(10)
    """)
    suite.run(UPDATE)
    suite.write("""
        @pytest.fixture(scope="module")
        def model(): return alloc(200)

        def test_a(gpumem, model): alloc(1)
        def test_old2(gpumem): assert alloc(30) is None
    """)
    suite.run()
    said = cli("accept", "--prune", "results.json").out
    assert "peak of fixture 'model' of test_it.py::test_a: 200.00 MiB" in said
    assert "the same figures" not in said
    assert suite.line("test_old")["peak"] == 10 * MiB
