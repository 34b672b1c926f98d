"""Each way of starting and ending a child. The programs are in scenarios/."""

import pytest
from support import PYTHON, MiB, checks_failed, phase

from pytest_gpumem import simulator

SUM = "sum of separate peaks"


def notes(section):
    return "\n".join(section["notes"])


def peaks(section):
    return [
        {int(device): figures["peak"] / MiB for device, figures in process["devices"].items()}
        for process in section["processes"]
    ]


def assert_exact(test):
    marks = test["notes"]
    if not simulator.active():  # only the simulator states what a child's new context costs
        marks = [note for note in marks if not note.startswith("non_torch not measured")]
    assert (test["outcome"], test["verdict"], marks) == ("passed", "passed", [])
    assert (test["peak"], test["residual"]) == (48 * MiB, 0)


@pytest.mark.parametrize(
    "start",
    [
        *("fork", "multiprocessing_fork", "spawn", "forkserver", "pool", "subprocess"),
        *("grandchild", "daemon", "mocked_json"),
    ],
)
def test_a_child_counts_to_the_byte_however_it_is_started(tests, start):
    assert_exact(tests[start])
    assert peaks(tests[start]) == [{0: 48}]


@pytest.mark.parametrize(
    "end",
    [
        *(f"leaves[{how}]" for how in ("exit", "exception", "os._exit", "exec", "own SIGKILL")),
        *(f"signalled[{k}-{s}]" for k in ("kill", "killpg") for s in ("SIGTERM", "SIGKILL")),
        "handles_sigterm",
    ],
)
def test_a_child_counts_to_the_byte_however_it_ends(tests, end):
    assert_exact(tests[end])


def test_a_child_that_runs_out_of_memory_is_exact_and_marked(tests):
    test = tests["out_of_memory"]
    assert (test["verdict"], test["peak"], test["residual"]) == ("passed", 48 * MiB, 0)
    assert "an allocation ran out of memory" in notes(test)


def test_a_child_killed_without_warning_keeps_what_was_known(tests):
    test = tests["killed_from_outside"]
    assert (test["verdict"], test["peak"], test["residual"]) == ("passed", 48 * MiB, 0)
    assert "lower bound" in notes(test)
    assert "lower bound" in notes(test["processes"][0])


def test_a_process_is_named_without_its_arguments(strict_run):
    assert strict_run.tests["subprocess"]["processes"][0]["command"] == f"{PYTHON} work.py"
    assert f"({PYTHON} work.py) cuda:0" in strict_run.text


def test_a_pytest_that_a_test_starts_counts_and_still_measures_for_itself(tests):
    assert tests["pytest"]["outcome"] == "passed"
    assert peaks(tests["pytest"]) == [{0: 32}, {0: 16}]


def test_children_that_ran_one_after_the_other_are_not_summed(tests):
    assert_exact(tests["one_after_the_other"])
    assert peaks(tests["one_after_the_other"]) == [{0: 20}, {0: 48}, {0: 30}]


@pytest.mark.parametrize(("name", "each"), [("side_by_side", [20, 28]), ("both", [16, 32])])
def test_peaks_that_may_have_coincided_are_summed_and_marked(tests, name, each):
    assert tests[name]["peak"] == 48 * MiB
    assert peaks(tests[name]) == [{0: mib} for mib in each]
    assert SUM in notes(tests[name])


def test_peaks_that_did_coincide_are_not_marked(tests):
    assert_exact(tests["held_side_by_side"])
    assert phase(tests["held_side_by_side"], "both")["residual"] == 48 * MiB


def test_a_card_has_pytests_number_for_it_and_not_the_childs(tests):
    assert peaks(tests["other_card"]) == [{1: 48}]


@pytest.mark.parametrize("name", ["stopped", "holds_the_gil"])
def test_a_child_that_cannot_answer_is_not_measured_and_hangs_nothing(tests, name):
    test = tests[name]
    assert (test["verdict"], test["outcome"], test["peak"]) == ("not measured", "failed", None)
    assert checks_failed(test) == ["strict"]
    assert "stopped, or did not answer" in notes(test)
    assert_exact(tests["after_all_that"])


def test_a_child_that_never_rests_is_read_as_it_is_and_marked(tests):
    assert tests["busy"]["peak"] == 49 * MiB
    assert "still at work" in notes(tests["busy"])


@pytest.mark.parametrize("name", ["fork_keeps_its_garbage_collector", "cuda_is_still_untouched"])
def test_forking_is_left_as_it_was(tests, name):
    assert (tests[name]["outcome"], tests[name]["processes"]) == ("passed", [])
