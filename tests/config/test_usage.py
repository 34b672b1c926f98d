"""Markers and options: how they merge, and what a mistake in one says."""

import shlex

import pytest
from support import MiB, checks_failed, without_gaps

USAGE_ERROR = pytest.ExitCode.USAGE_ERROR


def test_markers_merge_and_the_nearest_wins(suite):
    suite.write("""
        pytestmark = pytest.mark.gpumem(model="module", quant="fp16", max_peak="1 MiB")

        def test_module():
            alloc(2)

        @pytest.mark.gpumem(model="class", max_peak="3 MiB")
        class TestClass:
            def test_class(self):
                alloc(2)

            @pytest.mark.gpumem(quant="nf4", max_peak=None)
            def test_lifted(self):
                alloc(4)

            ROOMY = pytest.param(3, marks=pytest.mark.gpumem(max_peak="3 MiB"))

            @pytest.mark.gpumem(max_peak="1 MiB")
            @pytest.mark.parametrize("n", [2, ROOMY])
            def test_parameter(self, n):
                alloc(n)
    """)
    seen = {
        name.split("::")[-1]: (test["model"], test["quant"], checks_failed(test))
        for name, test in suite.run().tests.items()
    }
    assert seen == {
        "test_module": ("module", "fp16", ["max_peak"]),
        "test_class": ("class", "fp16", []),
        "test_lifted": ("class", "nf4", []),
        "test_parameter[2]": ("class", "fp16", ["max_peak"]),
        "test_parameter[3]": ("class", "fp16", []),
    }


def test_model_and_quant_come_from_string_parameters(suite):
    suite.write("""
        @pytest.mark.parametrize("model,quantization,arch", [("opt", "int8", "gpt"), (7, 0, "t5")])
        def test_it(model, quantization, arch, gpumem):
            pass
    """)

    def filed(*args):
        return {(test["model"], test["quant"]) for test in suite.run(*args).tests.values()}

    assert filed() == {("opt", "int8"), (None, None)}
    assert filed("-o", "gpumem_model_params=size, arch") == {("gpt", "int8"), ("t5", None)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("max_peek=1", "unknown keyword 'max_peek' (did you mean 'max_peak'?); the keywords are*"),
        ("max_peak='1 gig'", "max_peak: '1 gig' is not a size; give *'300MB'*"),
        ("tolerance=0.05", "tolerance: 0.05 is not a size or a percentage*"),
        ("max_imbalance=0.5", "max_imbalance: 0.5 is not a number of at least 1"),
        ("baseline='no'", "baseline: 'no' is not True or False"),
        ("gpus=0", "gpus: 0 is not a whole number of at least 1"),
        ("model=''", "model: '' is not a name*"),
        ("'llama'", "it takes keywords only: model, quant, *"),
    ],
)
def test_a_bad_marker_is_a_usage_error(suite, arguments, message):
    suite.write(f"import pytest\n@pytest.mark.gpumem({arguments})\ndef test_it(): ...", prelude="")
    run = suite.run()
    assert run.ret == USAGE_ERROR
    run.stderr.fnmatch_lines([f"*test_it.py:2: gpumem marker of test_it.py::test_it: {message}"])


def test_a_bad_marker_is_a_usage_error_under_xdist(suite):
    suite.write("import pytest\n@pytest.mark.gpumem(peak=1)\ndef test_it(): ...", prelude="")
    run = suite.run("-n", "2")
    assert run.ret == USAGE_ERROR
    assert run.text.count("unknown keyword 'peak'") == 1


def test_a_bad_call_names_itself(suite):
    suite.write("""
        def test_keyword(gpumem):
            with gpumem.phase("load", gpus=2):
                pass

        @pytest.mark.gpumem(estimate=lambda tokens: tokens)
        def test_estimate():
            pass

        def test_unmarked():
            pytest_gpumem.current()
    """)
    run = suite.run()
    run.assert_outcomes(failed=2, errors=1)
    assert "gpumem.phase('load'): unknown keyword 'gpus'" in run.text
    assert "missing a required argument: 'tokens'; the parameters here are: none" in run.text
    assert "current() works only inside a test that has the gpumem marker" in run.text


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--gpumem-value-limit=lots", "*--gpumem-value-limit: 'lots' is not a size*"),
        ("--gpumem-simulate=a100-41gb", "*--gpumem-simulate=a100-41gb: *a100-40gb*"),
        ("--gpumem-baselines=", "*--gpumem-baselines: the path is empty"),
        ("--gpumem-baselines=tox.ini", "*tox.ini is a file; give a folder"),
        ("-ogpumem_strict=perhaps", "*ini key gpumem_strict: *give true or false"),
        ("-ogpumem_tolerance=some", "*ini key gpumem_tolerance: 'some' is not a size or a*"),
    ],
)
def test_a_bad_option_is_a_usage_error(suite, argument, message):
    run = suite.run(argument)
    assert run.ret == USAGE_ERROR
    run.stderr.fnmatch_lines([message])


def test_ini_keys_apply_and_the_command_line_wins(suite):
    suite.pytester.makeini("[pytest]\r\ngpumem_all = TRUE\r\ngpumem_baselines =  from-ini \r\n")
    suite.write("def test_unmarked(): alloc(1)")
    assert suite.run("--gpumem-update-baselines").tests["test_unmarked"]["peak"] == MiB
    suite.run("--gpumem-update-baselines", "--gpumem-baselines=typed")
    assert without_gaps(suite.baselines("from-ini")) == without_gaps(suite.baselines("typed")) != {}
    assert suite.run("-o", "gpumem_all=false", "--gpumem-baselines=none").tests == {}


def test_a_path_after_a_space_that_moves_the_root_is_refused(suite, tmp_path):
    suite.write("def test_it(gpumem): pass")
    (tmp_path / "pytest.ini").write_text("[pytest]")
    run = suite.pytester.runpytest_inprocess("--gpumem-baselines", tmp_path)
    assert run.ret == USAGE_ERROR
    run.stderr.fnmatch_lines([f"*moved its root directory*Write --gpumem-baselines={tmp_path}*"])


def test_a_path_after_a_space_that_moves_nothing_is_fine(suite):
    suite.write("def test_it(gpumem): pass")
    suite.pytester.mkdir("kept")
    suite.pytester.runpytest_inprocess("--gpumem-baselines", "kept").assert_outcomes(passed=1)


def test_a_check_that_would_check_nothing_says_so(suite):
    suite.write("""
        def stream():
            yield alloc(1)

        async def respond():
            alloc(1)

        def test_generator(gpumem):
            gpumem.assert_no_leak(stream)

        def test_coroutine(gpumem):
            gpumem.profile(respond)

        def test_no_with(gpumem):
            gpumem.phase("load", max_peak=1)

        def test_read_too_early(gpumem):
            with gpumem.phase("load") as load:
                load.peak

        @pytest.mark.gpumem(max_overshoot="5%")
        def test_no_estimate():
            pass
    """)
    run = suite.run()
    run.assert_outcomes(failed=3, errors=1, passed=2)
    for message in (
        "returned a generator, so its work never ran",
        "returned a coroutine, so its work never ran",
        "Write `with gpumem.phase('load'):`",
        "read the figures of phase 'load' after its block has ended",
        "max_overshoot was not checked in the whole test: it has no estimate",
    ):
        assert message in run.text


def test_the_markers_help_lists_the_keywords_that_it_takes(suite):
    suite.write("@pytest.mark.gpumem(nonsense=1)\ndef test_it(): pass")
    taken = suite.run().text.partition("the keywords are ")[2].splitlines()[0]
    assert f"@pytest.mark.gpumem({taken}): " in suite.run("--markers").text


def test_the_command_to_trace_a_failure_fails_the_same_way(suite):
    suite.write("""
        import os
        @pytest.mark.parametrize("net", ["a b"])
        def test_it(gpumem, net): alloc(float(os.environ.get("MIB", 100)))
    """)
    suite.pytester.makefile(".ini", other="[pytest]\naddopts = -o xfail_strict=true")
    typed = ["-c", "other.ini", "-ogpumem_tolerance=0", "--override-ini=gpumem_model_params=x net"]
    suite.run("--gpumem-update-baselines", *typed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIB", "100.5")
        printed = suite.run(*typed).text.partition("hold the memory: pytest ")[2].splitlines()[0]
        words = [word for word in shlex.split(printed) if "--gpumem-simulate" not in word]
        assert "xfail_strict" not in printed
        assert "Held at the peak" in suite.run(*words).text
