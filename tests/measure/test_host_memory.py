"""Pinned and unified memory: figures that belong to no one card."""

import pytest
import torch
from support import PRELUDE, STRICT, UPDATE, MiB, checks_failed, failed, figures, phase

from pytest_gpumem.measure.cuda import history

PINS = f"""{PRELUDE}
def pin(mib):
    return torch.empty(int(mib * MiB), dtype=torch.uint8, pin_memory=True)

"""
PINNED = ("pinned", "pinned_residual")


@pytest.fixture(params=["replayed", "traced", "counted"])
def options(request, monkeypatch):
    """An older torch keeps no history of pinned memory."""
    if request.param == "counted":
        monkeypatch.setattr(history, "HAS_PINNED", False)
    elif not history.HAS_PINNED:
        pytest.skip("this torch keeps no history of pinned memory")
    return ["--gpumem-trace"] * (request.param == "traced")


def test_pinned_memory_is_counted_as_rounded_whatever_is_cached(suite, options):
    suite.write(
        """
        pytestmark = pytest.mark.gpumem

        @pytest.mark.parametrize("turn", [1, 2])
        def test_rounded(turn):
            stores = [pin(5) for _ in range(5)]

        def test_one_size_reuses_its_block():
            for _ in range(5):
                pin(4)

        def test_another_size_cannot():
            pin(4), pin(8)
            pin(2)

        def test_copied():
            pin(4).to("cuda", non_blocking=True)

        def test_cycle():
            cycle = [pin(4)]
            cycle.append(cycle)

        def test_registered():
            store, cudart = torch.empty(5 * MiB, dtype=torch.uint8), torch.cuda.cudart()
            for size in (5 * MiB, 5 * MiB, 3 * MiB):
                assert not int(cudart.cudaHostRegister(store.data_ptr(), size, 0))
                assert not int(cudart.cudaHostUnregister(store.data_ptr()))

        def test_resets_hide_nothing():
            pin(16)
            torch._C._host_emptyCache()
            pin(8)
            torch.cuda.reset_peak_host_memory_stats()
            torch.cuda.reset_accumulated_host_memory_stats()

        def test_phases(gpumem):
            with gpumem.phase("keep") as keep:
                KEPT.append(pin(3))
            with gpumem.phase("pass"):
                pin(8)
            assert (keep.pinned, keep.pinned_residual) == (4 * MiB, 4 * MiB)

        def test_nothing():
            alloc(1)

        def test_frees_older():
            KEPT.clear()
        """,
        prelude=PINS,
    )
    run = suite.run(*options)
    assert run.ret == 0
    assert {name: figures(test, *PINNED) for name, test in run.tests.items()} == {
        "test_rounded[1]": (40, 0),
        "test_rounded[2]": (40, 0),
        "test_one_size_reuses_its_block": (4, 0),
        "test_another_size_cannot": (14, 0),
        "test_copied": (4, 0),
        "test_cycle": (4, 0),
        "test_registered": (5, 0),
        "test_resets_hide_nothing": (16, 0),
        "test_phases": (12, 4),
        "test_nothing": (0, 0),
        "test_frees_older": (0, -4),
    }
    assert figures(phase(run.tests["test_phases"], "pass"), *PINNED) == (8, 0)


def test_limits_fail_once_however_many_cards_there_are(suite):
    suite.write(
        """
        @pytest.mark.gpumem(max_pinned=8 * MiB, max_pinned_residual=0)
        def test_at_the_limit():
            pin(8)

        @pytest.mark.gpumem(max_pinned=8 * MiB)
        def test_a_byte_more():
            pin(8 + 1 / MiB)

        @pytest.mark.gpumem(max_pinned_residual=MiB)
        def test_kept():
            KEPT.append(pin(2))

        def teardown_module():
            KEPT.clear()
        """,
        prelude=PINS,
    )
    run = suite.run()
    assert {name: checks_failed(test) for name, test in run.tests.items()} == {
        "test_at_the_limit": [],
        "test_a_byte_more": ["max_pinned"],
        "test_kept": ["max_pinned_residual"],
    }
    assert "pinned in the whole test is 16.00 MiB" in run.text
    assert "rounds each block up to a power of two" in run.text


def test_without_a_history_pinned_memory_is_not_zero(suite):
    if not history.HAS_PINNED:
        pytest.skip("this torch needs no history for it")
    suite.write(
        """
        @pytest.mark.gpumem(max_pinned=MiB)
        def test_it():
            torch.cuda.memory._record_memory_history(stacks="python")
            pin(4)
            torch.cuda.memory._record_memory_history(None)
        """,
        prelude=PINS,
    )
    torch.cuda.init()
    run = suite.run("-v")
    assert [run.tests["test_it"][name] for name in PINNED] == [None, None]
    assert run.text.count("pinned, pinned_residual not measured: the program was recording") == 1
    assert "max_pinned was not checked" in run.text


GATED = """
    pytestmark = pytest.mark.gpumem

    @pytest.fixture(scope="module")
    def staging():
        return pin({staging})

    def test_step():
        alloc(1), pin({step})

    def test_began_to_pin():
        alloc(1), {began}

    def test_with_fixture(staging):
        alloc(1)

    def test_loader():
        batches = torch.zeros(8, MiB // 4)
        loader = torch.utils.data.DataLoader(batches, {batch}, num_workers=1, pin_memory=True)
        for batch in loader:
            batch.cuda()[:1].clone()
            break
"""


@pytest.mark.filterwarnings("ignore:.*fork")
def test_baselines_gate_pinned_memory(suite):
    before = {"staging": 4, "step": 4, "began": "None", "batch": 1}
    suite.write(GATED.format(**before), prelude=PINS)
    assert suite.run(UPDATE).ret == 0
    same = suite.run(STRICT, "-v")
    assert same.ret == 0
    assert "depends on how far a DataLoader's thread" in same.text

    after = before | {"staging": 5, "step": 5, "began": "pin(2)"}
    suite.write(GATED.format(**after), prelude=PINS)
    run = suite.run()
    assert failed(run) == {"test_step", "test_began_to_pin", "test_with_fixture"}
    assert "pinned in the whole test rose by 4.00 MiB (+100.0%)" in run.text
    assert "pinned in fixture 'staging' rose by 4.00 MiB" in run.text


def test_a_fixture_that_begins_to_pin_needs_a_baseline(suite):
    source = GATED.partition("    def test_loader")[0]
    suite.write(source.format(staging="1 / MiB", step=0, began="None"), prelude=PINS)
    suite.run(UPDATE)
    assert suite.run(STRICT).ret == 0
    suite.write(source.format(staging=4, step=0, began="None"), prelude=PINS)
    assert failed(suite.run(STRICT)) == {"test_with_fixture"}


PAGED = """
import torch, bitsandbytes
weight = torch.nn.Parameter(torch.zeros(512, 512, device="cuda"))
weight.grad = torch.zeros_like(weight)
bitsandbytes.optim.PagedAdamW32bit([weight]).step()
"""


@pytest.mark.parametrize("counted_by", ["the simulator", "bitsandbytes"])
def test_a_paged_optimizer_is_not_free(suite, monkeypatch, counted_by):
    pytest.importorskip("bitsandbytes")
    if counted_by == "bitsandbytes":  # as on a real card
        monkeypatch.setattr("pytest_gpumem.measure.cuda.managed._simulators_count", lambda: None)
    suite.write(
        f"""
        @pytest.mark.parametrize("limit", [2 * MiB, 2 * MiB - 1])
        def test_paged(gpumem, limit):
            with gpumem.phase("step", max_managed=limit):
                exec({PAGED!r}, {{}})
        """
    )
    run = suite.run("-v")
    assert failed(run) == {f"test_paged[{2 * MiB - 1}]"}
    assert {test["managed"] for test in run.tests.values()} == {2 * MiB}
    assert "2.00 MiB of unified memory" in run.text


def test_a_childs_memory_counts_and_ends_with_it(suite):
    pytest.importorskip("bitsandbytes")
    program = PAGED + "kept = torch.empty(5 << 20, dtype=torch.uint8, pin_memory=True)"
    suite.write(
        f"""
        import subprocess, sys

        @pytest.mark.gpumem(max_pinned=9 * MiB)
        def test_child():
            own = pin(2)
            subprocess.run([sys.executable, "-c", {program!r}], check=True)
        """,
        prelude=PINS,
    )
    test = suite.run().tests["test_child"]
    assert figures(test, *PINNED, "managed") == (10, 0, 2)
    [failure] = test["failures"]
    assert failure["message"].count("8.00 MiB  process") == 1
    assert failure["message"].count("2.00 MiB  process") == 1


def test_batches_of_varying_length_share_one_block(suite):
    suite.write("""
        def test_it(gpumem):
            alloc(1)
            with gpumem.phase("load"):
                for n in range(50):
                    torch.empty(5 * MiB + n * 1024, dtype=torch.uint8, pin_memory=True)
    """)
    [load] = suite.run().tests["test_it"]["phases"]
    assert (load["pinned"], load["pinned_residual"]) == (8 * MiB, 0)


def test_what_a_compiler_pins_for_tuning_is_charged_to_nobody(suite, monkeypatch):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def pin(mib):
        import torch

        return torch.empty(mib * MiB, dtype=torch.uint8, pin_memory=True)

    # The tuner copies each argument that its kernel changes.
    monkeypatch.setattr(CachingAutotuner, "autotune_to_one_config", lambda mib: pin(mib).numel())
    suite.write("""
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        @pytest.mark.parametrize("is_cold", [True, False])
        def test_it(gpumem, is_cold):
            alloc(1)
            own = torch.empty(2 * MiB, dtype=torch.uint8, pin_memory=True)
            if is_cold:
                CachingAutotuner.autotune_to_one_config(32)
    """)
    assert [test["pinned"] for test in suite.run().tests.values()] == [2 * MiB] * 2


def test_pinned_garbage_from_before_a_test_hides_no_leak(suite):
    suite.write("""
        import gc

        def test_unmarked():
            alloc(1)
            cycle = [torch.empty(8 * MiB, dtype=torch.uint8, pin_memory=True)]
            cycle.append(cycle)
            gc.collect()  # which makes it old, so that only a full collection will free it

        @pytest.mark.gpumem
        def test_leaks():
            KEPT.append(torch.empty(8 * MiB, dtype=torch.uint8, pin_memory=True))
            gc.collect()

        def teardown_module():
            KEPT.clear()
    """)
    assert suite.run().tests["test_leaks"]["pinned_residual"] == 8 * MiB
