"""The hooks that the plugin offers, and its debug log."""

import pytest
from support import MiB


@pytest.mark.parametrize("options", [[], ["-n", "1"]], ids=["plain", "xdist"])
def test_the_controller_receives_each_result_once(suite, options):
    hook = """
        def pytest_gpumem_result(result):
            with open("got", "a") as file:
                print(result["nodeid"], result["peak"], file=file)
    """
    suite.write(hook, "conftest.py", prelude="")
    suite.write("def test_it(gpumem): alloc(1)\ndef test_unmarked(): pass")
    suite.run(*options).assert_outcomes(passed=2)
    assert (suite.path / "got").read_text() == f"test_it.py::test_it {MiB}\n"


def test_a_fact_of_the_environment_is_recorded_and_named_when_it_changes(suite):
    for version, mib, options in ((1, 1, ["--gpumem-update-baselines"]), (2, 9, [])):
        hook = f"def pytest_gpumem_environment(): return {{'kernels': {version}}}"
        suite.write(hook, "conftest.py", prelude="")
        suite.write(f"def test_it(gpumem): alloc({mib})")
        run = suite.run(*options)
    assert "Hint: since the baseline was recorded, kernels was 1 and is 2." in run.text


def test_what_the_release_hook_drops_is_no_residual(suite):
    suite.write("def test_it(gpumem): KEPT.append(alloc(1))")
    assert suite.run().tests["test_it"]["residual"] == MiB
    hook = "def pytest_gpumem_release(item): item.module.KEPT.clear()"
    suite.write(hook, "conftest.py", prelude="")
    assert suite.run().tests["test_it"]["residual"] == 0


def test_the_debug_log_is_silent_unless_asked_for(suite):
    suite.write("def test_it(gpumem): alloc(1)")
    logging = "--log-file=log", "--log-file-level=DEBUG"
    suite.run(*logging)
    assert "pytest_gpumem" not in (suite.path / "log").read_text()
    suite.run(*logging, "--gpumem-debug")
    assert f"test_it: no baseline, with a peak of {MiB} B" in (suite.path / "log").read_text()
