"""The examples folder, run once from the repository root as its README says."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from quick import once
from support import GiB, MiB, checks_failed, phase

from pytest_gpumem import models, simulator
from pytest_gpumem.report import overview

ROOT = Path(__file__).parents[2]
# `make demo` gates the one example that needs a download.
COMMAND = (
    "pytest examples --ignore=examples/test_distilgpt2.py --ignore=examples/vllm "
    "--gpumem-simulate=a100-40gb:8 --gpumem-strict"
)

CAUGHT_BY = {
    "test_runner_process_needs_little_more_than_the_weights[faulty]": "max_peak",
    "test_decoding_does_not_grow[faulty]": "leak",
    "test_profiler_counts_the_state_once[llama-guard-3-8b-faulty]": "estimate",
    "test_profiler_counts_the_state_once[opt-350m-faulty]": "estimate",
    "test_int8_cache_saves_memory[faulty]": "assert_below",
    "test_cards_share_the_load[faulty]": "max_imbalance",
    "test_profile_covers_every_request[faulty]": "estimate",
    "test_training_fits_one_rank[faulty]": "max_peak",
    "test_a_step_fits_however_tokens_are_routed[faulty]": "max_total",
    "test_a_checkpoint_needs_no_room[faulty]": "max_peak",
}
HALF = {"llama-2-7b": "fp16", "llama-3-8b": "bf16", "qwen-1.8b": "bf16", "opt-350m": "fp16"}
PAIRS = [(model, quant) for model, half in HALF.items() for quant in (half, "int8", "nf4")]

pytestmark = pytest.mark.simulated


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The run's status, output and results. xdist workers share one run."""

    def gate():
        results = tmp_path_factory.mktemp("examples") / "results.json"
        command = [sys.executable, "-m", *shlex.split(COMMAND), "--gpumem-trace"]
        command.append(f"--gpumem-json={results}")
        env = {
            name: value
            for name, value in simulator.without_simulation(os.environ).items()
            if not name.startswith(("PYTEST_XDIST_", "GITHUB_"))
        }
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        return results, {"status": done.returncode, "output": done.stdout + done.stderr}

    results, outcome = once(tmp_path_factory, "examples", gate)
    assert results.exists(), outcome["output"]
    return outcome | json.loads(results.read_text())


@pytest.fixture(scope="module")
def tests(run):
    return {test["nodeid"].partition("::")[2]: test for test in run["tests"]}


def test_the_folder_passes_the_strict_gate(run):
    assert COMMAND in (ROOT / "examples" / "README.md").read_text()
    assert run["status"] == 0, run["output"]


def test_only_the_faulty_versions_fail(tests):
    verdicts = {name: test["verdict"] for name, test in tests.items()}
    assert verdicts == dict.fromkeys(tests, "passed") | dict.fromkeys(CAUGHT_BY, "failed")


@pytest.mark.parametrize(("name", "check"), CAUGHT_BY.items())
def test_each_fault_fails_its_check_and_its_mend_passes(tests, name, check):
    assert checks_failed(tests[name]) == [check]
    assert tests[name.replace("faulty", "mended")]["outcome"] == "passed"


@pytest.mark.parametrize(
    "name",
    [
        "test_decoding_does_not_grow[faulty]",
        "test_int8_cache_saves_memory[faulty]",
        "test_cards_share_the_load[faulty]",
        "test_profile_covers_every_request[faulty]",
    ],
)
def test_the_first_site_named_is_the_faulty_line(tests, name):
    message = tests[name]["failures"][0]["message"]
    _, _, site, code, *_ = message[max(message.find("\nAt these lines:"), 0) :].splitlines()
    assert tests[name]["path"] in site
    assert code.endswith("# the fault")


@pytest.mark.parametrize("model", ["llama-guard-3-8b", "opt-350m"])
def test_the_first_site_of_the_kept_state_is_the_line_that_keeps_it(tests, model):
    serve = phase(tests[f"test_state_is_bounded_and_belongs_to_torch[{model}]"], "serve")
    assert serve["trace"]["residual"][0]["code"].endswith("# the fault")


def test_autograd_is_caught_in_the_runner_process_long_before_the_card_is_full(tests):
    test = tests["test_runner_process_needs_little_more_than_the_weights[faulty]"]
    assert 1.5 * models.weight_bytes("llama-2-7b", "nf4") < test["peak"] < 40 * GiB / 3
    assert any("test_autograd_in_worker.py" in child["command"] for child in test["processes"])


@pytest.mark.parametrize("model", ["llama-guard-3-8b", "opt-350m"])
def test_kept_state_is_bounded_and_only_the_old_sum_calls_it_non_torch(tests, model):
    bounded = tests[f"test_state_is_bounded_and_belongs_to_torch[{model}]"]
    assert any("is bounded" in note for note in bounded["notes"])
    assert phase(bounded, "serve")["residual"] > 400 * MiB

    old, new = (
        phase(tests[f"test_profiler_counts_the_state_once[{model}-{version}]"], "serve")
        for version in ("faulty", "mended")
    )
    assert old["non_torch"] == new["non_torch"] == new["estimate"]["non_torch"] == 0
    assert old["estimate"]["non_torch"] > old["residual"] / 2


def test_the_faulty_int8_cache_wins_on_long_outputs_and_loses_on_long_prompts(tests):
    [sweep] = tests["test_int8_cache_saves_memory[faulty]"]["sweeps"]
    peak = {(p["point"]["cache"], p["point"]["request"]): p["peak"] for p in sweep["points"]}
    assert peak["int8", "long output"] < peak["bf16", "long output"]
    assert peak["int8", "long prompt"] > peak["bf16", "long prompt"]


def test_four_cards_of_eight_balloon(tests):
    faulty, mended = (tests[f"test_cards_share_the_load[{v}]"] for v in ("faulty", "mended"))
    growth = [faulty["devices"][i]["peak"] / mended["devices"][i]["peak"] for i in "01234567"]
    assert min(growth[:4]) > 4
    assert growth[4:] == pytest.approx([1] * 4, rel=0.01)


def test_the_undershoot_names_the_longest_request_for_prompt_logprobs(tests):
    test = tests["test_profile_covers_every_request[faulty]"]
    [failure] = test["failures"]
    assert failure["phase"] == "sweep[tokens=8192,prompt_logprobs=True]"
    worst = phase(test, failure["phase"])
    assert worst["peak"] - worst["estimate"]["peak"] > 8192 * 128_256 * 8  # the int64 counts


@pytest.mark.parametrize(("model", "quant"), PAIRS)
def test_each_pair_is_gated_and_its_weights_are_as_estimated(tests, model, quant):
    test = tests[f"test_serving[{model}-{quant}]"]
    assert (ROOT / "baselines" / model / quant / f"{test['gpu']}.jsonl").exists()
    assert [p["name"] for p in test["phases"] if p["baseline"]] == ["load", "prefill", "decode"]
    estimate = models.weight_bytes(model, quant)
    assert estimate == pytest.approx(phase(test, "load")["residual"], rel=0.01)


def test_the_reports_grid_has_each_cell_of_the_matrix(run):
    cells = [test for test in run["tests"] if test["path"].endswith("test_matrix.py")]
    assert all(test["gated"] and test["baseline"] for test in cells)
    grid = overview.model_grid(cells)
    assert grid.quants == ["bf16", "nf4", "torchao-int4", "w4a16"]
    assert [sorted(row) for row in grid.rows.values()] == [grid.quants] * 3
