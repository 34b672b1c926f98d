"""`--gpumem-trace`."""

import pickle
import shlex

from support import MiB

TRACE = "--gpumem-trace"


def sites(trace, figure):
    return [(site["code"], site["size"] / MiB) for site in trace[figure]]


def test_lines_at_the_peak_and_in_the_residual(suite):
    suite.write("""
        def test_it(gpumem):
            KEPT.append(torch.empty(MiB // 4, device="cuda"))
            torch.empty(MiB, device="cuda")
            with gpumem.phase("build"):
                layer = torch.nn.Linear(2048, 1024, bias=False, device="cuda")
    """)
    test = suite.run(TRACE).tests["test_it"]
    kept = ('KEPT.append(torch.empty(MiB // 4, device="cuda"))', 1)
    layer = ('layer = torch.nn.Linear(2048, 1024, bias=False, device="cuda")', 8)
    assert (sites(test["trace"], "peak"), sites(test["trace"], "residual")) == (
        [layer, kept],
        [kept],
    )
    assert sites(test["phases"][0]["trace"], "peak") == [layer]
    first = test["trace"]["peak"][0]
    assert (first["file"], first["line"], first["function"]) == ("test_it.py", 17, "test_it")
    assert first["library"].startswith("torch/nn/modules/linear.py:")
    assert max(row[2] for row in test["timeline"]["0"]) == test["peak"] == 9 * MiB


def test_a_backward_pass_is_laid_at_the_line_that_started_it(suite):
    suite.write("""
        @pytest.mark.gpumem
        def test_it():
            weight = torch.zeros(MiB, device="cuda", requires_grad=True)
            loss = weight[:8].sum()
            loss.backward()
            KEPT.append(weight.grad)
    """)
    [site] = suite.run(TRACE).tests["test_it"]["trace"]["residual"]
    assert (site["code"], site["backward"], site["size"]) == ("loss.backward()", True, 4 * MiB)


def test_tracing_moves_no_figure(suite):
    suite.write("""
        @pytest.mark.gpumem
        def test_it():
            layer = torch.nn.Linear(64, 64, device="cuda")
            layer(torch.ones(8, 64, device="cuda")).sum().backward()
    """)
    plain, traced = (suite.run(*args).tests["test_it"] for args in ([], [TRACE]))
    assert (plain["peak"], plain["residual"]) == (traced["peak"], traced["residual"])
    assert [site["file"] for site in traced["trace"]["peak"]][-1] == "cuBLAS workspace"


def test_a_regression_leads_with_the_site_that_grew_though_lines_moved(suite):
    source = """{0}
        @pytest.mark.gpumem
        def test_it():
            weights = torch.empty(16 * MiB, device="cuda")
            cache = torch.empty(SIZE * MiB, device="cuda")
        SIZE = {1}
    """
    suite.write(source.format("", 1))
    suite.run(TRACE, "--gpumem-update-baselines")
    suite.write(source.format("\n\n\n", 2))
    run = suite.run(TRACE)
    run.stdout.fnmatch_lines(
        [
            "Grew since the baseline:",
            "*+4.00 MiB  test_it.py:19 in test_it",
            "*cache = *",
            "If that*",
        ],
        consecutive=True,
    )


def test_without_the_flag_a_failure_prints_the_command_that_has_it(suite):
    suite.write("""
        @pytest.mark.gpumem(max_peak=1)
        @pytest.mark.parametrize("name", ["it's long"])
        def test_it(name):
            alloc(1)
    """)
    line = next(line for line in suite.run().outlines if line.startswith("To see which lines"))
    _, *arguments = shlex.split(line.partition(": ")[2])
    rerun = suite.run(*arguments)
    rerun.assert_outcomes(failed=1)
    assert "Held at the peak:" in rerun.text
    assert "To see which lines" not in rerun.text


def test_the_allocation_that_ran_out_is_named_and_the_viewer_opens_the_snapshot(suite):
    from torch.cuda._memory_viz import trace_plot

    suite.write("""
        @pytest.mark.gpumem
        def test_it():
            held = alloc(4)
            torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    """)
    run = suite.run(TRACE)
    test = run.tests["test_it"]
    assert (test["trace"]["out_of_memory"]["line"], test["trace"]["out_of_memory"]["size"]) == (
        16,
        1 << 40,
    )
    run.stdout.fnmatch_lines(["out of memory: 1.00 TiB was asked for, after a peak of 4.00 MiB*"])
    [file] = suite.path.glob(".pytest_cache/d/gpumem/*.pickle")
    assert str(file.relative_to(suite.path)) in test["notes"][-1]
    snapshot = pickle.loads(file.read_bytes())
    assert {"alloc", "oom"} <= {event["action"] for event in snapshot["device_traces"][0]}
    assert "add_local_files" in trace_plot(snapshot)


def test_an_overflow_is_said_and_keeps_sites_out_of_the_baseline(suite, monkeypatch):
    monkeypatch.setattr("pytest_gpumem.measure.history.MAX_EVENTS", 30)
    suite.write("""
        @pytest.mark.gpumem
        @pytest.mark.parametrize("calls", [5, 20])
        def test_it(calls):
            for _ in range(calls):
                alloc(1)
    """)
    short, long = (
        suite.run(TRACE, "--gpumem-update-baselines").tests[f"test_it[{n}]"] for n in (5, 20)
    )
    assert (short["trace"]["complete"], short["notes"]) == (True, [])
    why = "the allocator's history overflowed its 30 events"
    assert long["notes"] == [f"trace incomplete: {why}", f"own_peak not measured: {why}"]
    [file] = suite.baselines().values()
    assert file.count(b'"sites"') == 1


def test_a_tests_own_recording_is_left_alone(suite):
    suite.write("""
        def test_records(gpumem):
            alloc(1)
            torch.cuda.memory._record_memory_history(stacks="python")
            alloc(2)
            with gpumem.phase("inside"):
                alloc(3)
            events = torch.cuda.memory._snapshot()["device_traces"][0]
            torch.cuda.memory._record_memory_history(None)
            assert [e["size"] / MiB for e in events if e["action"] == "alloc"] == [2, 3]

        def test_next(gpumem):
            alloc(1)
    """)
    run = suite.run(TRACE)
    run.assert_outcomes(passed=2)
    assert "recording the allocator's history itself" in run.tests["test_records"]["notes"][0]
    assert [site["size"] for site in run.tests["test_next"]["trace"]["peak"]] == [MiB]


def test_the_printed_command_works_from_a_subfolder_and_keeps_the_options(suite, monkeypatch):
    options = ["--gpumem-all", "--gpumem-baselines=other place"]
    suite.write("def test_it(): alloc(1)", "gpu/test_it.py")
    suite.run(*options, "--gpumem-update-baselines")
    suite.write("def test_it(): alloc(5)", "gpu/test_it.py")
    monkeypatch.chdir(suite.path / "gpu")
    line = next(line for line in suite.run(*options).outlines if line.startswith("To see which"))
    rerun = suite.run(*shlex.split(line.partition(": pytest ")[2]))
    rerun.assert_outcomes(failed=1)
    assert "Held at the peak" in rerun.text
