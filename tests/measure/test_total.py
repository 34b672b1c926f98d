"""Whether it fits: memory counted from zero, and the room that is left on the card."""

import pytest
import torch
from support import GiB, MiB, checks_failed, figures, phase

from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.measure.cuda import nvml


@pytest.fixture
def older():
    """What this process holds already."""
    torch.cuda.init()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


def test_total_counts_imports_fixtures_and_earlier_tests(suite, older):
    suite.write(
        f"""
        TABLE = alloc(1)

        @pytest.fixture(scope="class")
        def weights():
            return alloc(16)

        @pytest.fixture(scope="class")
        def converted():
            wide = alloc(32)
            return alloc(8)

        class TestShared:
            @pytest.mark.gpumem(max_total={older} + 25 * MiB)
            def test_fits(self, weights, gpumem):
                KEPT.append(alloc(2))
                with gpumem.phase("step") as step:
                    alloc(6)
                assert step.total == step.devices[0].total == {older} + 25 * MiB

            @pytest.mark.gpumem(max_total={older} + 25 * MiB - 1, max_peak=6 * MiB)
            def test_a_byte_over(self, weights):
                alloc(6)

        class TestLoading:
            @pytest.mark.parametrize("limit", [
                pytest.param(0, marks=pytest.mark.gpumem(max_total={older} + 43 * MiB)),
                pytest.param(1, marks=pytest.mark.gpumem(max_total={older} + 43 * MiB - 1)),
            ])
            def test_loading(self, converted, limit):
                alloc(1)

        def teardown_module():
            global TABLE
            TABLE = KEPT.clear()
        """
    )
    run = suite.run()
    tests = {name.partition("::")[2]: t for name, t in run.tests.items() if t["kind"] == "test"}
    assert {n: ((t["total"] - older) / MiB, checks_failed(t)) for n, t in tests.items()} == {
        "test_fits": (25, []),
        "test_a_byte_over": (25, ["max_total"]),
        "test_loading[0]": (12, []),
        "test_loading[1]": (12, ["max_total"]),
    }
    assert figures(phase(tests["test_fits"], "step"), "peak") == (6,)
    assert f"or earlier tests hold {format_size(older + 19 * MiB)}." in run.text
    holders = (
        "16.00 MiB was made by fixture weights, 2.00 MiB is held by KEPT in test_it.py, "
        "1.00 MiB is held by TABLE in test_it.py"
    )
    assert f"Of that, {holders}.\n" in tests["test_a_byte_over"]["failures"][0]["message"]
    assert tests["test_loading[1]"]["failures"][0]["fixture"] == "converted"
    assert run.parseoutcomes() == {"passed": 2, "failed": 2}


def test_the_first_user_and_a_phase_name_the_fixture_and_a_vain_limit_has_a_note(suite):
    suite.write("""
        from pytest_gpumem.measure.cuda import cards

        CAPACITY = cards.visible()[0].memory

        @pytest.fixture(scope="module")
        def weights():
            return torch.nn.Linear(4096, 4096, bias=False, device="cuda")

        @pytest.mark.gpumem(max_total=MiB)
        def test_first(weights, gpumem):
            with gpumem.phase("step", max_total=MiB):
                alloc(1)

        @pytest.mark.parametrize("excess", [0, 1])
        def test_capacity(gpumem, excess):
            with gpumem.phase("step", max_total=CAPACITY + excess):
                alloc(1)
    """)
    run = suite.run()
    run.assert_outcomes(failed=1, passed=2)
    said = [failure["message"] for failure in run.tests["test_first"]["failures"]]
    assert ["Of that, 64.00 MiB was made by fixture weights" in each for each in said] == [True] * 2
    assert run.tests["test_capacity[0]"]["notes"] == []
    [note] = run.tests["test_capacity[1]"]["notes"]
    assert "is above the card's capacity" in note


def test_total_suits_no_baseline(suite):
    suite.write("@pytest.mark.gpumem(also_gate=['total'])\ndef test_it(): pass")
    assert "'total' is not one of collected, reserved, non_torch, managed" in suite.run().text


@pytest.mark.simulated
def test_thirty_gib_do_not_pass_for_a_24_gb_card(suite, older):
    suite.write(
        """
        @pytest.fixture(scope="module")
        def weights():
            return alloc(15 << 10)

        @pytest.mark.gpumem
        def test_before():
            alloc(1)

        @pytest.mark.gpumem(max_peak="24 GB", max_reserved="24 GB", max_total="24 GB")
        def test_step(weights):
            step = alloc(15 << 10)
            print("the driver has", torch.cuda.mem_get_info()[0])
        """
    )
    run = suite.run("--gpumem-trace")
    torch.cuda.empty_cache()
    test = run.tests["test_step"]
    assert (checks_failed(test), test["total"]) == (["max_total"], older + 30 * GiB)
    assert "Held at the peak:\n    15.00 GiB  test_it.py" in test["failures"][0]["message"]
    card = test["cards"]["0"]
    assert f"the driver has {card['room']}\n" in run.text
    assert max(card["levels"]) == [test["total"], card["reserved"]]
    room = f"{format_size(card['room'])} of {format_size(card['capacity'])}"
    assert f"least room: {room} on cuda:0, in test_it.py::test_step" in run.text


@pytest.mark.simulated
def test_room_says_when_most_of_it_is_only_cached(suite, older):
    suite.write("""
        def test_unmarked():
            alloc(15 << 10)

        @pytest.mark.gpumem
        def test_growing():
            for mib in range(100, 600, 100):
                alloc(mib)
    """)
    run = suite.run("-v")
    assert f"(at most {format_size(older + 500 * MiB)} in use, the rest cached)" in run.text
    assert run.tests["test_growing"]["cards"]["0"]["reserved"] < 2048 * MiB


def test_room_is_an_upper_bound_where_nvml_is_blind(suite, monkeypatch):
    monkeypatch.setattr(nvml, "processes_on", lambda card: {})
    suite.write("@pytest.mark.gpumem\ndef test_it(): alloc(1)")
    run = suite.run()
    card = run.tests["test_it"]["cards"]["0"]
    assert (card["room"], card["lacks_context"]) == (card["capacity"] - card["reserved"], True)
    assert "least room: at most " in run.text


FRAGMENTS = """
import sys, torch
take = lambda mib: torch.empty(int(mib * 2**20), dtype=torch.uint8, device="cuda")
weights, kept = take(64), []
print(flush=True)
for line in sys.stdin:
    for cycle in range(20):
        a, b = take(91), take(45.5)
        kept.append(take(2))
        del a, b
    print(flush=True)
"""


@pytest.mark.simulated
def test_a_server_takes_room_while_idle_and_has_its_own_settings(suite, older):
    suite.write(
        f"""
        import os, subprocess, sys

        @pytest.fixture(scope="module")
        def server():
            settings = {{"PYTORCH_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:128"}}
            with subprocess.Popen(
                [sys.executable, "-c", {FRAGMENTS!r}], env=os.environ | settings, bufsize=0,
                stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            ) as process:
                process.stdout.readline()
                yield process

        @pytest.mark.gpumem(max_total=0)
        def test_idle(server):
            held = alloc(2)
            print("the driver has", torch.cuda.mem_get_info()[0])

        @pytest.mark.gpumem(max_reserved=200 * MiB)
        def test_in_the_child(server):
            alloc(1)
            server.stdin.write(b"\\n")
            server.stdout.readline()

        @pytest.mark.gpumem(max_reserved=200 * MiB)
        def test_here():
            for size in (60, 80, 100):
                alloc(size)
        """
    )
    run = suite.run()
    idle, child, here = (run.tests[f"test_{name}"] for name in ("idle", "in_the_child", "here"))
    assert idle["total"] == older + 66 * MiB
    assert f"the driver has {idle['cards']['0']['room']}\n" in run.text
    assert checks_failed(child) == checks_failed(here) == ["max_reserved"]
    assert "expandable_segments" not in str([child["failures"], child["hints"]])
    assert "max_split_size_mb:128" in child["hints"][0]
    assert "expandable_segments:True may cure" in here["hints"][0]
