"""What imports, collection and unmarked tests leave on the card."""

import pytest
from support import COMPLETE, STRICT, UPDATE, MiB, failed

from pytest_gpumem import cli

MEASURED = "\ndef test_measured(gpumem): alloc(1)"
SOURCES = {
    "import": ("test_it.py", "TABLE = alloc({0})", "test_it.py::(import)"),
    "conftest": ("conftest.py", "TABLE = alloc({0})", "conftest.py::(import)"),
    "parameter": (
        "test_it.py",
        "@pytest.mark.parametrize('x', [alloc({0})])\ndef test_x(x): pass",
        "test_it.py::(import)",
    ),
    "unmarked": (
        "test_it.py",
        "def test_x(): KEPT.append(alloc({0}))",
        "test_it.py::test_x::(left behind)",
    ),
}


def rows(run):
    return {test["nodeid"]: test for test in run.results["tests"] if test["kind"] != "test"}


def write(suite, kind, mib):
    file, source, _ = SOURCES[kind]
    suite.write(MEASURED)
    suite.write(source.format(mib) + MEASURED * (file == "test_it.py"), file)


@pytest.mark.parametrize("kind", SOURCES)
def test_it_is_listed_and_then_gated_to_the_tolerance(suite, kind):
    write(suite, kind, 0)
    suite.run(UPDATE)
    write(suite, kind, 8)
    listed, row = suite.run(STRICT), SOURCES[kind][2]
    # A test module was surely watched as it was recorded, so there no row means no memory.
    expected = (1, "failed") if row == "test_it.py::(import)" else (0, "no baseline")
    assert (listed.ret, rows(listed)[row]["verdict"]) == expected
    assert (rows(listed)[row]["residual"], rows(listed)[row]["peak"]) == (8 * MiB, None)
    assert suite.run(COMPLETE).ret == 1

    suite.run(UPDATE)
    write(suite, kind, 8.16)
    assert suite.run(COMPLETE).ret == 0
    write(suite, kind, 8.16 + 1 / MiB)
    grown = suite.run()
    assert (grown.ret, rows(grown)[row]["verdict"]) == (1, "failed")
    assert f"ERROR: {row}: this " in grown.text
    assert suite.run("--gpumem-report-only").ret == 0

    write(suite, kind, 0)
    suite.run(UPDATE)
    assert not any(row.encode() in data for data in suite.baselines().values())


def test_garbage_temporaries_and_workspaces_get_no_row_and_workspaces_stay(suite):
    suite.write("""
        cycle = [alloc(4)]
        cycle.append(cycle)
        del cycle

        def multiply():
            torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")

        def test_measured(gpumem): alloc(1)

        def test_leaves_garbage():
            cycle = [alloc(4)]
            cycle.append(cycle)
            multiply()

        def test_counts_on_the_workspace():
            before = torch.cuda.memory_allocated()
            multiply()
            assert torch.cuda.memory_allocated() == before

        class TestKeepsItOnSelf:
            def test_it(self):
                self.model = alloc(4)

        def test_fails():
            held = alloc(4)
            assert False
    """)
    run = suite.run()
    run.assert_outcomes(passed=4, failed=1)
    assert rows(run) == {}


def test_a_helper_is_imported_by_whichever_module_comes_first(suite):
    suite.write("TABLE = alloc(8)", "helper.py")
    for name in "ab":
        suite.write("from helper import TABLE" + MEASURED, f"test_{name}.py")
    suite.run(UPDATE)
    alone = suite.run(COMPLETE, "test_b.py")
    assert (alone.ret, list(rows(alone))) == (0, ["test_b.py::(import)"])


def test_rows_reach_the_controller_every_report_and_pruning(suite):
    write(suite, "unmarked", 8)
    suite.write("TABLE = alloc(8)", "test_other.py")
    run = suite.run("-n", "1", "--gpumem-html=report.html", "--gpumem-markdown=report.md")
    assert len(rows(run)) == 2
    assert all("(left behind)" in (suite.path / f"report.{e}").read_text() for e in ("html", "md"))
    assert cli.main(["accept", "results.json"]) == 0
    assert "0 added, 0 changed, 3 unchanged;" in suite.run(UPDATE, "--gpumem-prune-baselines").text
    assert failed(suite.run(COMPLETE)) == set()
    suite.write(MEASURED)
    (suite.path / "test_other.py").unlink()
    assert "2 pruned" in suite.run("--gpumem-prune-baselines").text
