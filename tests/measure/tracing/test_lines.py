"""`--gpumem-trace`."""

import pickle
import re
import shlex
from fnmatch import fnmatch

import pytest
from support import MiB, fresh_gpu

from pytest_gpumem.measure.cuda import history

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


LONG_RUN = """
    import time

    @pytest.mark.gpumem
    def test_it():
        layer = torch.nn.Linear(512, 512, bias=False, device="cuda")
        for step in range(6):
            for _ in range(200):
                alloc(1)
            layer(torch.ones(1, 512, device="cuda")).sum().backward()
            if step == 2:
                alloc(64)
            KEPT.append(alloc(2))
            time.sleep(PAUSE)
"""


def test_a_run_that_outlasts_the_history_keeps_its_trace(suite, monkeypatch):
    suite.write(LONG_RUN.replace("PAUSE", "0"))
    whole = suite.run(TRACE).tests["test_it"]
    monkeypatch.setattr("pytest_gpumem.measure.cuda.history.MAX_EVENTS", 300)
    suite.write(LONG_RUN.replace("PAUSE", "0.25"))  # so that it is read in pieces
    pieced = suite.run(TRACE).tests["test_it"]
    assert (pieced["own_peak"], pieced["trace"]["complete"]) == (whole["own_peak"], True)
    for figure in ("peak", "residual"):
        assert sites(pieced["trace"], figure) == sites(whole["trace"], figure)
    assert pieced["kinds"] == whole["kinds"]
    assert (whole["kinds"]["parameters"], whole["kinds"]["gradients"]) == (MiB, MiB)


def test_a_trace_that_was_outrun_says_so_and_stays_out_of_the_baseline(suite, monkeypatch):
    monkeypatch.setattr("pytest_gpumem.measure.cuda.history.MAX_EVENTS", 30)
    monkeypatch.setattr("pytest_gpumem.measure.reader._SECONDS_BETWEEN_LOOKS", 1000)
    suite.write("""
        @pytest.mark.gpumem
        @pytest.mark.parametrize("calls", [5, 1000])
        def test_it(calls):
            for _ in range(calls):
                alloc(1)
    """)
    tests = suite.run(TRACE, "--gpumem-update-baselines").tests
    short, long = tests["test_it[5]"], tests["test_it[1000]"]
    assert (short["trace"]["complete"], short["notes"]) == (True, [])
    assert long["notes"] == [
        "trace incomplete: the program allocated faster than its history could be read",
        "own_peak not measured: the program allocated faster than its history could be read",
    ]
    assert long["kinds"] is None
    assert len(suite.lines()) == 2
    assert [line["test"] for line in suite.lines(suffix=".traces.jsonl")] == [short["nodeid"]]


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


def test_an_installed_packages_lines_are_named_once_it_is_own_code(suite, monkeypatch):
    installed = suite.path / "site-packages"
    installed.mkdir()
    (installed / "engine.py").write_text(
        "import torch\ndef serve():\n    return torch.empty(1 << 20, device='cuda')\n"
    )
    monkeypatch.syspath_prepend(installed)
    suite.write("""
        import engine

        @pytest.mark.gpumem
        def test_it():
            engine.serve()
    """)
    [site] = suite.run(TRACE).tests["test_it"]["trace"]["peak"]
    assert (site["code"], site["library"]) == ("engine.serve()", "engine.py:3 in serve")
    [site] = suite.run(TRACE, "-o", "gpumem_own_code=engine").tests["test_it"]["trace"]["peak"]
    assert (site["file"], site["line"], site["library"]) == ("engine.py", 3, None)
    misspelt = suite.run(TRACE, "-o", "gpumem_own_code=enigne")
    misspelt.stdout.fnmatch_lines(["*gpumem_own_code*'enigne'*cannot be imported*"])


def test_a_tensor_subclass_does_not_take_its_callers_lines(suite):
    suite.write("""
        class Weight(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                return super().__torch_function__(func, types, args, kwargs)

        @pytest.mark.gpumem
        def test_it():
            weight = alloc(1).as_subclass(Weight)
            weight.repeat(4)
    """)
    largest, _ = suite.run(TRACE).tests["test_it"]["trace"]["peak"]
    assert largest["code"] == "weight.repeat(4)"
    assert largest["library"].endswith("in __torch_function__")


def test_a_forked_server_is_not_laid_at_the_line_that_started_it(suite):
    suite.write("""
        from concurrent.futures import ProcessPoolExecutor

        def handle():
            alloc(2)

        @pytest.fixture(scope="module")
        def server():
            with ProcessPoolExecutor(1) as pool:
                pool.submit(torch.cuda.synchronize).result()
                yield pool

        @pytest.mark.gpumem
        def test_library_only(server):
            build = "__import__('torch').nn.Linear(64, 64, device='cuda') and 0"
            server.submit(eval, build).result()

        @pytest.mark.gpumem
        def test_users_handler(server):
            server.submit(handle).result()

        @pytest.mark.gpumem
        def test_no_file(server):
            server.submit(exec, "import torch\\ntorch.ones(9, device='cuda')", {}).result()
    """)
    tests = suite.run_fresh(TRACE, *fresh_gpu()).tests
    files = {site["file"] for site in tests["test_library_only"]["trace"]["peak"]}
    assert files == {"torch/nn/modules/linear.py"}
    assert tests["test_users_handler"]["trace"]["peak"][0]["function"] == "alloc"
    [site] = tests["test_no_file"]["trace"]["peak"]
    assert (site["file"], site["line"]) == ("<string>", 2)


def test_growth_in_collected_memory_names_its_line(suite):
    source = """
        @pytest.mark.gpumem(also_gate=["reserved", "collected"])
        def test_it():
            held = torch.empty(16 * MiB, device="cuda")
            steady = [torch.empty(8 * MiB, device="cuda")]
            steady.append(steady)
            grown = [torch.empty(SIZE * MiB, device="cuda")]
            grown.append(grown)
    """
    suite.write(source.replace("SIZE", "3"))
    # In new processes, since gaps beside what earlier tests have left would move reserved.
    suite.run_fresh(TRACE, "--gpumem-update-baselines", *fresh_gpu())
    suite.write(source.replace("SIZE", "6"))
    failures = suite.run_fresh(TRACE, *fresh_gpu()).tests["test_it"]["failures"]
    by_figure = {f["message"].split()[0]: f["message"].splitlines()[:4] for f in failures}
    assert "reserved" not in by_figure  # it only followed the peak
    for figure in ("peak", "collected"):
        headline, heading, place, code = by_figure[figure]
        assert heading == "Grew since the baseline:"
        assert f"rose by {place.split()[0].removeprefix('+')} MiB" in headline  # though edited
        assert code.strip().startswith("grown = ")


def test_growth_in_reserved_memory_alone_names_its_line(suite):
    source = """
        @pytest.mark.gpumem(also_gate=["reserved"])
        def test_it():
            torch.empty(SIZE * MiB, device="cuda")  # too small for what follows, so it stays cached
            torch.empty(64 * MiB, device="cuda")
    """
    suite.write(source.replace("SIZE", "8"))
    suite.run_fresh(TRACE, "--gpumem-update-baselines", *fresh_gpu())
    suite.write(source.replace("SIZE", "16"))
    [failure] = suite.run_fresh(TRACE, *fresh_gpu()).tests["test_it"]["failures"]
    assert failure["figure"] == "reserved"
    assert "torch.empty(16 * MiB" in failure["message"]


@pytest.mark.simulated
def test_a_simulators_mark_names_the_line_that_caused_it(suite):
    suite.write("""
        @pytest.mark.gpumem
        def test_it():
            huge = torch.ones(2**29, device="cuda")
            total = huge.sum()
            total.item()
    """)
    assert suite.run().tests["test_it"]["notes"] == ["read a skipped value", "values skipped"]
    read, skipped = suite.run(TRACE).tests["test_it"]["notes"]
    assert fnmatch(read, "read a skipped value, at *test_it.py:17")
    assert fnmatch(skipped, "values skipped, at *test_it.py:1[56]")


def test_inference_mode_is_suggested_only_where_no_backward_pass_was_to_come(suite):
    suite.write("""
        def forward(training):
            layer = torch.nn.Linear(256, 256, device="cuda").train(training)
            return layer(torch.ones(1024, 256, device="cuda")).relu()

        @pytest.mark.gpumem
        @pytest.mark.parametrize("training", [True, False])
        def test_runs_out(training):
            kept = forward(training)
            alloc(1 << 20)

        @pytest.mark.parametrize("training", [True, False])
        def test_phase(gpumem, training):
            with gpumem.phase("forward", max_peak=1):
                kept = forward(training)
            if training:
                kept.sum().backward()
    """)
    run = suite.run(TRACE)
    run.assert_outcomes(failed=4)
    advised = {name for name, test in run.tests.items() if "inference_mode" in str(test["hints"])}
    assert advised == {"test_runs_out[False]", "test_phase[False]"}


def test_a_line_that_grew_on_two_cards_says_so(suite, two_gpus):
    source = """
        def test_it(gpumem):
            both = [alloc({}, card) for card in ("cuda:0", "cuda:1")]
    """
    suite.write(source.format(4))
    suite.run(TRACE, "--gpumem-update-baselines")
    suite.write(source.format(8))
    message = suite.run(TRACE).tests["test_it"]["failures"][0]["message"]
    assert "rose by 4.00 MiB" in message
    assert "+8.00 MiB  test_it.py:10 in alloc, 2 blocks, on 2 cards together" in message


def hints_shown(run):
    """Those in each test's own failure, by the test's name."""
    failures = run.text.partition("short test summary info")[0]  # where CI is set, it repeats them
    _, *parts = re.split(r"^_+ (test_\S+) _+$", failures, flags=re.MULTILINE)
    texts = zip(parts[::2], parts[1::2], strict=True)
    return {name: " ".join(re.findall(r"Hint: .*", text)) for name, text in texts}


def test_a_whole_tests_failure_hints_at_cycles_and_frees_none(suite):
    source = """
        import gc

        @pytest.fixture
        def tidy():
            yield
            gc.collect()

        def work(cyclic, kept):
            for _ in range(8):
                box = {"tensor": alloc(SIZE)}
                box["view"] = box["tensor"][1:]
                box["box"] = box if cyclic else None
                kept.append(box["tensor"])

        @pytest.fixture
        def kept():
            return []

        @pytest.mark.gpumem
        def test_baseline():
            work(True, [])

        limited = pytest.mark.gpumem(max_peak=20 * MiB, baseline=False)

        @limited
        def test_limit():
            work(True, [])

        @limited
        def test_collected_at_teardown(tidy):
            work(True, [])

        @limited
        def test_collected_while_judged(monkeypatch):
            from pytest_gpumem.hooks import runner

            def preview(*arguments, real=runner.preview):
                gc.collect(1)
                return real(*arguments)

            monkeypatch.setattr(runner, "preview", preview)
            work(True, [])

        @limited
        def test_no_cycle():
            work(False, [])

        @limited
        def test_in_use_too(kept):
            work(True, kept)

        @limited
        def test_a_cycle_in_use(kept):
            kept += [kept, alloc(8 * SIZE)]
    """
    suite.write(source.replace("SIZE", "1"))
    suite.run("--gpumem-update-baselines")
    suite.write(source.replace("SIZE", "4"))
    run = suite.run()
    run.assert_outcomes(failed=7)
    hint = "Hint: 32.00 MiB can be freed only by the garbage collector: a reference cycle holds it."
    assert {name: text for name, text in hints_shown(run).items() if text} == dict.fromkeys(
        [
            "test_baseline",
            "test_limit",
            "test_collected_at_teardown",
            "test_collected_while_judged",
        ],
        hint,
    )
    assert run.tests["test_limit"]["collected"] == 32 * MiB
    assert run.tests["test_collected_at_teardown"]["collected"] == 0


def test_a_forgotten_no_grad_is_hinted_at_though_its_graph_is_gone(suite):
    suite.write("""
        pytestmark = pytest.mark.gpumem(max_peak=1)

        class Net(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).relu().mean()}

        class Guarded(Net):
            forward = torch.no_grad()(Net.forward)

        def evaluate(kind=Net, learns=True, rows=4096):
            model = kind(256, 256, device="cuda").requires_grad_(learns)
            return sum(model(torch.ones(rows, 256, device="cuda"))["loss"] for _ in range(2))

        def test_forgot():
            evaluate()

        @pytest.mark.gpumem(max_peak=None)
        def test_forgot_in_a_phase(gpumem):
            with gpumem.phase("evaluate", max_peak=1):
                evaluate()

        def test_no_grad():
            with torch.no_grad():
                evaluate()

        def test_guarded():
            evaluate(Guarded)

        def test_frozen():
            evaluate(learns=False)

        def test_not_the_cause():
            large = alloc(64)
            evaluate(rows=1)

        def test_training(gpumem):
            with gpumem.phase("forward", max_peak=1):
                loss = evaluate()
            loss.backward()

        def test_training_cut_short(gpumem):
            with gpumem.phase("first", max_peak=1):
                evaluate()
            raise ValueError
    """)
    run = suite.run(TRACE)
    run.assert_outcomes(failed=8)
    forgot = {"test_forgot", "test_forgot_in_a_phase"}
    assert {name for name, text in hints_shown(run).items() if "never came" in text} == forgot
    assert {name for name, test in run.tests.items() if test["hints"]} == forgot
    [note] = [line for line in run.outlines if "memory_viz" in line]
    assert note.endswith("memory_viz are in .pytest_cache/d/gpumem; -v lists them")
    assert note.startswith("note: 8 snapshots")
    assert suite.run(TRACE, "-v", "-k", "forgot").text.count(".pickle") == 2


def test_a_pinned_failure_names_its_line(suite):
    if not history.HAS_PINNED:
        pytest.skip("this torch keeps no history of pinned memory")
    suite.write("""
        @pytest.mark.gpumem(max_pinned=MiB, max_pinned_residual=0)
        def test_it():
            alloc(1)
            KEPT.append(torch.empty(MiB // 4, pin_memory=True))
            staging = torch.ones(600_000).pin_memory()

        def teardown_module():
            KEPT.clear()
    """)
    peak, residual = (f["message"] for f in suite.run(TRACE).tests["test_it"]["failures"])
    assert fnmatch(peak, "*\nPinned at the peak:\n*4.00 MiB  test_it.py:17 *1.00 MiB  *py:16 *")
    assert "Still pinned:\n     1.00 MiB  test_it.py:16 in test_it" in residual
    assert "staging" not in residual
