"""No report is green when the run is red, and none is red when it is green."""

import random
import re
import shutil
from xml.etree import ElementTree

import pytest
from support import COMPLETE, UPDATE, checks_failed

SOURCE = """
    import os
    def on(fault): return fault in os.environ.get("FAULTS", "").split()

    KEPT.append(alloc(9 if on("import") else 1))

    @pytest.fixture(scope="module")
    def model():
        yield alloc(1)
        alloc(30 if on("teardown") else 1)

    def test_stays(gpumem, model):
        alloc(30 if on("rise") else 1 if on("gain") else 10)
        assert not on("assertion")

    def test_may_skip(gpumem):
        if on("skip"): pytest.skip()
        alloc(1)

    def test_unmeasured():
        assert not on("unmeasured")
        if on("exit"): pytest.exit("enough")
"""
CONFTEST = """
    import os, sys
    def pytest_sessionfinish(session):
        if "another-plugin" in os.environ.get("FAULTS", ""):
            session.exitstatus = 7
        sys.modules["test_it"].KEPT.clear()  # or it would stay in this process for later tests
"""
FAULTS = (
    *("import", "teardown", "rise", "gain", "assertion", "skip", "unmeasured", "exit"),
    *("another-plugin", "deleted", "collection", "unwritable", "deselected"),
)
MODES = [COMPLETE], [COMPLETE], [], ["--gpumem-report-only"]


def colours(suite, run):
    """By report, whether it is red."""
    junit = ElementTree.parse(suite.path / "out/junit.xml").find("testsuite")
    counted = int(junit.get("errors")) + int(junit.get("failures"))
    assert bool(counted) == bool(junit.findall("*/error") + junit.findall("*/failure"))
    saved = run.results
    assert saved["exit_status"] == run.ret
    found = {
        "json": bool(saved["errors"]) or any(t["outcome"] == "failed" for t in saved["tests"]),
        "markdown": (suite.path / "out/summary.md").read_text().startswith("## ❌"),
    }
    if (page := suite.path / "out/report.html").exists():
        found["html"] = 'id="failed"' in page.read_text()
    if saved["tests"]:  # the JUnit file of a run that selects nothing is pytest's own business
        found["junit"] = bool(counted)
    if not run.parseoutcomes().keys() & {"failed", "errors"} and saved["tests"]:
        found["annotations"] = any(line.startswith("::error ") for line in run.outlines)
    return found


def test_every_report_agrees_with_the_exit_status(suite, monkeypatch, many_runs):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    suite.write(SOURCE)
    suite.write(CONFTEST, "conftest.py", prelude="")
    suite.write("def test_extra(gpumem): alloc(1)", "test_extra.py")
    suite.run(UPDATE).assert_outcomes(passed=4)
    chance, statuses = random.Random(28), []
    scenarios = [([], []), *(([fault], [COMPLETE]) for fault in FAULTS)]
    scenarios += [
        (chance.sample(FAULTS, chance.randint(1, 3)), chance.choice(MODES)) for _ in range(16)
    ]
    for faults, mode in scenarios:
        monkeypatch.setenv("FAULTS", " ".join(faults))
        extra = "import missing" if "collection" in faults else "def test_extra(gpumem): alloc(1)"
        suite.write("" if "deleted" in faults else extra, "test_extra.py")
        shutil.rmtree(suite.path / "out", ignore_errors=True)
        page = "test_it.py/report.html" if "unwritable" in faults else "out/report.html"
        run = suite.run(
            *("--gpumem-markdown=out/summary.md", "--junitxml=out/junit.xml"),
            *(f"--gpumem-html={page}", *mode, *["-k", "nothing"] * ("deselected" in faults)),
        )
        found = colours(suite, run)
        assert found == dict.fromkeys(found, run.ret != 0), (faults, mode)
        statuses.append(int(run.ret))
    assert (statuses[0], all(statuses[1 : 1 + len(FAULTS)])) == (0, True)
    assert {0, 1, 2, 7} <= set(statuses[1:])


def test_saved_errors_reach_the_reports_that_are_made_later(suite, cli):
    suite.write("def test_a(gpumem): alloc(1)\ndef test_gone(gpumem): alloc(1)")
    suite.run(UPDATE, "--gpumem-json=green.json")
    suite.write("def test_a(gpumem): alloc(1)")
    assert suite.run(COMPLETE).ret == 1
    assert "ERROR: --gpumem-complete: no longer" in cli("report", "results.json").out
    assert cli("report", "green.json", "results.json", "--markdown=-").out.startswith("## ❌")


def test_an_improvement_reads_as_one(suite, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    suite.write("def test_it(gpumem): alloc(40)")
    suite.run(UPDATE)
    suite.write("def test_it(gpumem): alloc(4)")
    for options, title in (([], "✅ GPU memory: 1 improved"), ([COMPLETE], "1 improved but not")):
        run = suite.run("--gpumem-markdown=summary.md", *options)
        assert title in (suite.path / "summary.md").read_text().splitlines()[0]
        assert "1 test improved; record the gain" in run.text
    assert "title=GPU memory improved" in run.text


@pytest.mark.parametrize("options", [[], ["-v"]])
def test_phase_names_stay_text_in_junit_and_in_the_log(suite, monkeypatch, options):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    names = [
        "\x1b[1mbold",
        "line\n::error::planted\n",
        "::error::planted",
        "##[error]",
        "\x07\uffff",
    ]
    suite.write(f"""
        @pytest.mark.gpumem(max_peak=1)
        def test_it(gpumem):
            for name in {names!a}:
                with gpumem.phase(name):
                    alloc(2)
    """)
    run = suite.run("--junitxml=junit.xml", "--gpumem-report-only", "--color=no", *options)
    properties = ElementTree.parse(suite.path / "junit.xml").iter("property")
    found = [each.get("name") for each in properties if each.get("name").endswith(".own_peak")]
    assert found[1:3] == [
        rf"gpumem.phase.{n}.own_peak" for n in (r"\x1b[1mbold", r"line\n::error::planted\n")
    ]
    commands = [line for line in run.outlines if re.search(r"^\s*::|##\[|\x1b", line)]
    assert [line.split()[0] for line in commands] == ["::warning"]


@pytest.mark.simulated
def test_under_dist_each_one_workers_pass_never_replaces_anothers_failure(suite):
    """The worker that passes waits until the controller has the failure."""
    suite.write("""
        import os, pathlib, time

        @pytest.mark.gpumem(max_peak="2 MiB")
        def test_it():
            fails = os.environ["PYTEST_XDIST_WORKER"] == "gw0"
            alloc(3 if fails else 1)
            while not (fails or pathlib.Path("failed").exists()):
                time.sleep(0.05)
    """)
    conftest = """
        import pathlib
        def pytest_runtest_logreport(report):
            if hasattr(report, "node") and report.when == "teardown":
                pathlib.Path("failed").touch()
    """
    suite.write(conftest, "conftest.py", prelude="")
    run = suite.run("--tx=2*popen", "--dist=each")
    run.assert_outcomes(passed=1, failed=1)
    assert checks_failed(run.tests["test_it"]) == ["max_peak"]
