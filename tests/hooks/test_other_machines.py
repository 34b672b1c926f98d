"""One ini file and one set of baselines, for machines with a card, with none, or with no CUDA."""

import os

import pytest
from support import COMPLETE, UPDATE, MiB, codes

from pytest_gpumem import simulator
from pytest_gpumem.simulator import native

pytestmark = pytest.mark.simulated

REAL = "nvidia-a100-sxm4-40gb"
AGAINST = "--gpumem-against=a100-40gb"
SOURCE = """
    def test_plain(gpumem): alloc({0})

    def test_fft(gpumem):
        with gpumem.phase("transform"):
            torch.fft.fft(torch.empty(1 << 12, device="cuda"))
            alloc({0})
        KEPT.append(alloc({1}))
"""


@pytest.fixture
def nightly(suite):
    """Baselines under a real card's name, whose kernels took memory outside torch."""
    suite.write(SOURCE.format(10, 1))
    suite.run(UPDATE)
    suite.edit_lines(lambda line: line.update(non_torch=2000 * MiB))
    for file in list(suite.path.glob("baselines/*/*/*")):
        file.with_name(f"{REAL}.jsonl").write_text(file.read_text().replace("-simulated", ""))
        file.unlink()
    return suite.baselines()


@pytest.mark.parametrize("card", ["a100-40gb", REAL, "NVIDIA A100-SXM4-40GB"])
def test_a_simulated_card_is_held_to_a_real_ones_baselines(suite, nightly, card):
    run = suite.run(f"--gpumem-against={card}", COMPLETE, "--gpumem-markdown=summary.md")
    assert (run.ret, {test["gated"] for test in run.tests.values()}) == (0, {True})
    test = run.tests["test_plain"]
    assert (test["gpu"], test["against"]) == (f"{REAL}-simulated", REAL)
    assert (test["baseline"]["peak"], test["baseline"]["non_torch"]) == (10 * MiB, None)
    for text in (run.text, (suite.path / "summary.md").read_text()):
        assert (
            f"held to the baselines of {REAL}; non_torch was not compared, nor the peaks of 1"
            in text
        )
    assert suite.baselines() == nightly


def test_only_what_the_simulator_does_not_model_goes_uncompared(suite, nightly):
    suite.write(SOURCE.format(20, 1))
    run = suite.run(AGAINST)
    assert codes(run) == {"test_plain": ["rose"]}
    assert "unmodelled" in [note["code"] for note in run.tests["test_fft"]["coded_notes"]]
    suite.write(SOURCE.format(1, 3))
    run = suite.run(AGAINST, COMPLETE)
    assert list(codes(run)) == ["test_fft"]
    assert {failure["figure"] for failure in run.tests["test_fft"]["failures"]} == {"residual"}


def test_renames_and_deleted_tests_are_seen_in_the_other_cards_baselines(suite, nightly):
    suite.write("def test_plainly(gpumem): alloc(20)")
    run = suite.run(AGAINST, COMPLETE, "-n", "1")
    assert codes(run) == {"test_plainly": ["rose"]}
    assert "test_it.py::test_fft" in run.results["errors"][0]
    assert run.tests["test_plainly"]["coded_notes"][0]["code"] == "renamed_and_grew"


def test_it_never_writes_them(suite, nightly, cli):
    suite.write(SOURCE.format(20, 1))
    for option in (UPDATE, "--gpumem-prune-baselines"):
        assert suite.run(AGAINST, option).ret == pytest.ExitCode.USAGE_ERROR
    suite.run(AGAINST)
    assert "only a run on that card" in cli("accept", "results.json").err
    assert suite.baselines() == nightly
    assert suite.run("-o", "gpumem_against=a100-40gb", UPDATE).ret == 0
    assert nightly.items() < suite.baselines().items()


def test_a_card_with_no_baselines_is_an_error_and_not_a_pass(suite, nightly):
    run = suite.run("--gpumem-against=l4")
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert f"filed under nvidia-l4; there are some for {REAL}" in run.text
    assert suite.run("-o", "gpumem_against=l4", "--gpumem-against=off").ret == 0


AUTO = """
    @pytest.mark.gpumem(max_peak="1 MiB")
    def test_marked():
        torch.cuda.is_available() and alloc(2)

    def test_with_the_fixture(gpumem): pass
"""


def test_auto_simulates_where_there_is_no_card(suite):
    suite.write(AUTO)
    run = suite.run_fresh("-o", "gpumem_simulate=auto:l4:2")
    run.assert_outcomes(passed=1, failed=1)
    assert run.results["environment"]["simulated"] == "l4:2"


def test_auto_takes_the_cards_that_are_there(suite):
    """To a program that is not told of the simulation, its NVML is a real one's."""
    suite.write("def test_it(): pass", prelude="")
    variables = (native.MACHINE_VARIABLE, native.LEDGER_VARIABLE)
    env = {name: os.environ[name] for name in variables} | {
        "LD_LIBRARY_PATH": str(native.folder() / "nvml")
    }
    run = suite.run_fresh("--gpumem-simulate=auto:l4", env=env)
    assert (run.ret, run.results["environment"]["simulated"]) == (0, None)
    run = suite.run("--gpumem-simulate=auto:l4")
    assert (run.ret, run.results["environment"]["simulated"]) == (0, simulator.active().spec)


def test_auto_carries_on_unmeasured_where_it_cannot_simulate(suite, tmp_path):
    suite.write(AUTO)
    env = {"CC": "no-such-compiler", "PYTEST_GPUMEM_CACHE": str(tmp_path)}
    run = suite.run_fresh("--gpumem-simulate=l4", env=env)
    assert (run.ret, "With auto:l4," in run.text) == (pytest.ExitCode.USAGE_ERROR, True)
    run = suite.run_fresh("--gpumem-simulate=auto:l4", env=env)
    run.assert_outcomes(passed=1, skipped=1)
    assert "none can be simulated" in run.text
    assert "nothing was gated" in run.outlines[-1]


def test_auto_refuses_a_misspelt_card_on_every_machine(suite):
    run = suite.run("--gpumem-simulate=auto:voodoo2")
    assert (run.ret, "'voodoo2' is not a GPU" in run.text) == (pytest.ExitCode.USAGE_ERROR, True)
