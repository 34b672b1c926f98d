"""What only a new process can show: no GPU, blank counters, and what the plugin leaves alone."""

import pytest
from support import KEEPS_WORKSPACES, MiB, fresh_gpu

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

TESTS = """
    @pytest.mark.gpumem(max_peak=1)
    def test_marked():
        pass

    @pytest.fixture
    def model():
        return alloc(1)

    def test_fixture(model, gpumem):
        pass
"""


def test_an_unmarked_suite_imports_nothing_heavy(suite):
    suite.write("def test_it(): pass", prelude="")
    suite.write(
        """
        import sys

        def pytest_unconfigure():
            heavy = {"torch", "pandas", "pynvml", "numpy", "jinja2", "plotly", "ctypes"}
            heavy |= {f"pytest_gpumem.{m}" for m in ("hooks.wiring", "config.spec", "simulator")}
            print("imported:", sorted(heavy & set(sys.modules)))
        """,
        "conftest.py",
        prelude="",
    )
    run = suite.run_fresh(report=False)
    run.assert_outcomes(passed=1)
    assert "imported: []" in run.text


@pytest.mark.parametrize("asks", ["pass", "request.getfixturevalue('gpumem')"])
def test_a_measured_test_wakes_the_plugin_with_no_option_given(suite, asks):
    marked = "@pytest.mark.gpumem" if asks == "pass" else ""
    suite.write(f"{marked}\ndef test_it(request): {asks}\ndef test_other(): assert 0")
    run = suite.run_fresh(report=False, env=NO_GPU)
    run.stdout.fnmatch_lines(
        ["gpumem: 0 gated, 0 with no baseline, 1 not measured", "*short test summary info*"]
    )


def test_without_a_gpu_nothing_is_measured(suite):
    suite.write(TESTS)
    run = suite.run_fresh("-rs", "--gpumem-update-baselines", env=NO_GPU)
    run.assert_outcomes(passed=1, skipped=1)
    assert [(t["verdict"], t["peak"]) for t in run.tests.values()] == [("not measured", None)] * 2
    run.stdout.fnmatch_lines(
        [
            "not measured: no CUDA GPU was found; --gpumem-simulate=*",
            "ERROR: no baseline was recorded, since nothing was measured",
            "gpumem: 0 gated, 0 with no baseline, 2 not measured",
            "SKIPPED*gpumem: no CUDA GPU was found; --gpumem-simulate=*",
        ]
    )
    assert suite.baselines() == {}


def test_strict_fails_on_a_machine_whose_gpu_has_gone(suite):
    suite.write(TESTS.replace("max_peak=1", ""))
    suite.run("--gpumem-update-baselines")
    assert suite.run("--gpumem-strict").ret == 0
    run = suite.run_fresh("--gpumem-strict", env=NO_GPU)
    run.assert_outcomes(failed=1, errors=1)
    assert "not measured: no CUDA GPU was found" in run.text


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "bypasses torch's counters"),
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", "does not count requested bytes"),
    ],
)
def test_blank_counters_read_not_measured(suite, variable, value, reason):
    suite.write(TESTS)
    run = suite.run_fresh(*fresh_gpu(), env={variable: value})
    assert (run.tests["test_marked"]["verdict"], run.tests["test_marked"]["peak"]) == (
        "not measured",
        None,
    )
    assert reason in run.text


def test_counters_blanked_during_a_test_read_not_measured(suite):
    suite.write("""
        pytestmark = pytest.mark.gpumem(max_peak="1 GiB", baseline=False)

        @pytest.fixture
        def uncached():
            torch.cuda.init()  # or the switch does nothing
            torch.cuda.memory.caching_allocator_enable(False)
            yield
            torch.cuda.memory.caching_allocator_enable(True)

        def test_throughout(uncached):
            alloc(1)

        def test_for_a_moment():
            torch.cuda.memory.caching_allocator_enable(False)
            alloc(2048)
            torch.cuda.memory.caching_allocator_enable(True)

        def test_afterwards():
            alloc(1)
    """)
    run = suite.run("--gpumem-strict")
    run.assert_outcomes(failed=2, passed=1)
    assert [test["peak"] for test in run.tests.values()] == [None, None, MiB]
    assert run.tests["test_throughout"]["verdict"] == "not measured"
    assert run.tests["test_for_a_moment"]["verdict"] == "not measured"


def test_switching_caching_off_for_a_childs_sake_blanks_nothing(suite):
    import torch

    if not hasattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled"):
        pytest.skip("this torch cannot say whether it has read the variable")
    suite.write("""
        @pytest.mark.gpumem
        def test_it(monkeypatch):
            alloc(1)
            monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    """)
    assert suite.run().tests["test_it"]["peak"] == MiB


@pytest.mark.parametrize(
    ("call", "lost"),
    [
        ("_cuda_resetPeakMemoryStats", ["peak", "residual", "collected", "reserved", "non_torch"]),
        ("_cuda_memoryStats", ["peak", "residual", "collected", "reserved", "non_torch"]),
        ("_cuda_clearCublasWorkspaces", ["residual"] if KEEPS_WORKSPACES else []),
        ("_cuda_hasPrimaryContext", []),
        ("_cuda_record_memory_history", []),
        ("_cuda_memorySnapshot", []),
        ("_cuda_ipc_collect", []),
    ],
)
def test_a_private_call_that_goes_missing_costs_only_its_figure(suite, monkeypatch, call, lost):
    import torch

    suite.write("@pytest.mark.gpumem\ndef test_it(): KEPT.append(alloc(1))")
    known = suite.run().tests["test_it"]
    monkeypatch.delattr(torch._C, call)
    run = suite.run("--gpumem-trace", "-v")
    run.assert_outcomes(passed=1)
    for figure in ("peak", "residual", "collected"):
        assert run.tests["test_it"][figure] == (None if figure in lost else known[figure])
    if call in ("_cuda_record_memory_history", "_cuda_memorySnapshot"):
        assert "offers no allocator history" in run.text


def test_the_plugin_opens_no_context(suite, two_gpus):
    suite.write("""
        import os, pynvml

        pytestmark = pytest.mark.gpumem(max_reserved="1GiB", max_non_torch="1GiB", estimate="1GiB")

        def contexts():
            return [torch._C._cuda_hasPrimaryContext(device) for device in (0, 1)]

        def test_1_on_the_cpu(gpumem):
            with gpumem.phase("idle", estimate=gpumem.profile(lambda: torch.ones(4))):
                pass

        def test_2_fork_is_still_safe():
            assert not torch.cuda.is_initialized()
            if (pid := os.fork()) == 0:
                os._exit(torch.cuda._is_in_bad_fork())
            assert os.waitpid(pid, 0)[1] == 0

        def test_3_on_the_second_card():
            with torch.cuda.device(1):
                a = torch.ones(512, 512, device="cuda")
                KEPT.append(a @ a)
                a.record_stream(torch.cuda.Stream())

        def test_4_the_first_is_untouched():
            assert contexts() == [False, True]
    """)
    run = suite.run_fresh(*fresh_gpu("a100-40gb:2"), "--gpumem-trace", "-p", "no:randomly")
    run.assert_outcomes(passed=4)
    assert run.tests["test_3_on_the_second_card"]["devices"]["1"]["residual"] == MiB
    assert len({test["gpu"] for test in run.tests.values()}) == 1


def test_torch_imported_too_early_is_named(suite):
    suite.write(
        "import sys, types\nsys.modules['torch'] = types.ModuleType('torch')",
        "early.py",
        prelude="",
    )
    run = suite.run_fresh("-p", "early", "--gpumem-simulate=h100-80gb")
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert "torch was imported before the simulator could start" in run.text
