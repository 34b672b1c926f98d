"""Every report is worded from one result."""

import pickle
import xml.etree.ElementTree as ElementTree

import pytest
from report.samples import sample, save
from support import checks_failed, fresh_gpu

from pytest_gpumem import Figures, Measurement, load_results
from pytest_gpumem.checks.section import WHOLE_TEST, Section, SectionId
from pytest_gpumem.judge.attempt import Attempt, Baseline, Filing, Identity, Policy
from pytest_gpumem.judge.verdict import judge, preview


def junit_verdicts(suite):
    return [
        (case.get("name"), [p.get("value") for p in case.iter("property") if p.get("name") == key])
        for case in ElementTree.parse(suite.path / "junit.xml").iter("testcase")
        for key in ["gpumem.verdict"]
    ]


@pytest.mark.simulated
def test_junit_knows_of_a_fault_that_came_after_the_verdict(suite):
    suite.write("""
        import atexit, os

        pytestmark = pytest.mark.gpumem(max_peak="1 GiB", baseline=False)

        @pytest.mark.gpumem(isolate=True)
        def test_dies_at_exit():
            alloc(1)
            atexit.register(os._exit, 3)

        def test_breaks_cuda(request):
            alloc(1)
            request.addfinalizer(pytest_gpumem.simulator.inject_error)
    """)
    run = suite.run_fresh(*fresh_gpu(), "--junitxml=junit.xml")
    assert [checks_failed(test) for test in run.tests.values()] == [["crash"], ["cuda error"]]
    assert junit_verdicts(suite) == [(name, ["failed"]) for name in run.tests]
    checks = ElementTree.parse(suite.path / "junit.xml").findall(
        ".//*[@name='gpumem.failed_checks']"
    )
    assert [each.get("value") for each in checks] == ["crash", "cuda error"]


@pytest.mark.parametrize("grown", ["fixture", "phase"])
def test_a_phase_and_a_fixture_of_one_name_are_told_apart(suite, grown):
    source = """
        @pytest.fixture(scope="module")
        def model():
            return alloc({fixture})

        def test_it(model, gpumem):
            alloc(100)
            with gpumem.phase("model"):
                alloc({phase})
    """
    sizes = {"fixture": 4, "phase": 4}
    suite.write(source.format(**sizes))
    suite.run("--gpumem-update-baselines")
    suite.write(source.format(**sizes | {grown: 40}))
    run = suite.run("-v")
    failures = run.tests["test_it"]["failures"]
    assert {key for f in failures for key in sizes if f[key] == "model"} == {grown}
    rows = {"phase": "  model ", "fixture": "fixture model "}
    shown = {k: next(line for line in run.outlines if line.startswith(rows[k])) for k in rows}
    assert [kind for kind, row in shown.items() if row.endswith("failed")] == [grown]
    [checks] = load_results(suite.path / "results.json", rows="phases")["failed_checks"]
    assert checks == ("baseline" if grown == "phase" else "")


def test_older_results_blame_no_phase_for_its_namesake(tmp_path):
    failure = {"check": "baseline", "phase": "serve", "message": "peak in fixture 'serve' rose"}
    path = save(tmp_path / "r.json", sample("test_estimate", failures=[failure]))
    phases = load_results(path, rows="phases").set_index("phase")
    assert phases.loc["serve", "failed_checks"] == ""


def test_judging_changes_nothing_that_it_is_given():
    def section(id, peak):
        return Section(id, Measurement(id.name, {0: Figures(peak, 0)}), {"max_peak": 2**21})

    attempt = Attempt(
        Identity("t.py::t", "t.py", 1, None, None),
        section(WHOLE_TEST, 2**22),
        phases=[section(SectionId("phase", "load"), 2**22)],
        ran_to_end=True,
    )
    entry = {"peak": 0, "residual": 0, "phases": {"gone": {"peak": 0, "residual": 0}}}
    given = attempt, Baseline(Filing("gpu", 1), "gpu.json", {"1 gpu": entry}), Policy(strict=True)
    before = pickle.dumps(given)
    judgement = judge(*given, preview(*given))
    assert [f.check for f in judgement.failures] == ["max_peak", "max_peak", "baseline", "baseline"]
    assert judge(*given) == judgement
    assert pickle.dumps(given) == before
