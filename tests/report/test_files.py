"""The results file, and the tables made from it."""

import csv
import io
import json

import pandas as pd
import pytest
from report.samples import AWKWARD, FORMAT_1, run_of, sample, save
from support import MiB

from pytest_gpumem import load_results
from pytest_gpumem.data.jsonfile import DamagedFile
from pytest_gpumem.report import render_report
from pytest_gpumem.report.files import read_results

MINIMAL = {
    "nodeid": "tests/test_a.py::test_a",
    "model": None,
    "quant": None,
    "verdict": "failed",
    "peak": 7,
    "residual": 0,
    "collected": 0,
    "reserved": 0,
    "non_torch": None,
    "devices": {"0": {"peak": 7}},
    "phases": [{"name": "load", "peak": 5}],
    "failures": [{"check": "max_peak", "message": "too much"}],
}


def test_format_1_still_reads():
    peaks = load_results(FORMAT_1).set_index("nodeid")["peak"]
    assert peaks["test_layers.py::test_estimate"] == 48 * MiB
    assert peaks["test_layers.py::test_two_cards"] == 64 * MiB


def test_what_is_written_is_read_back(tmp_path):
    tests = [sample("test_sweep"), sample(nodeid=f"{AWKWARD}\n\udcff", added_later=[1])]
    assert read_results(save(tmp_path / "r.json", *tests))["tests"] == tests
    assert read_results(save(tmp_path / "r.json"))["tests"] == []


def test_another_tools_key_order_and_decimal_points_change_no_report(tmp_path):
    def reversed_keys(pairs):
        return dict(pairs[::-1])

    saved = json.loads(FORMAT_1.read_text(), object_pairs_hook=reversed_keys, parse_int=float)
    (path := tmp_path / "r.json").write_text(json.dumps(saved))
    assert load_results(path, rows="devices").equals(load_results(FORMAT_1, rows="devices"))


def test_minimal_keys_are_enough_and_absent_figures_are_unknown(tmp_path):
    results = read_results(save(tmp_path / "r.json", MINIMAL))
    [test] = results["tests"]
    assert (test["path"], test["outcome"], test["recordable"]) == (
        "tests/test_a.py",
        "failed",
        False,
    )
    assert test["phases"][0]["residual"] is test["devices"]["0"]["reserved"] is None
    for kind in ("json", "markdown", "html", "csv"):
        assert "test_a.py::test_a" in render_report(kind, results)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peak": "1 GiB"}, 'tests[1].peak must be a whole number or null, not "1 GiB"'),
        ({"peak": True}, "tests[1].peak must be a whole number or null, not true"),
        ({"peak": 1.5}, "tests[1].peak must be a whole number or null, not 1.5"),
        ({"peak": 2**62}, "tests[1].peak must be below 2**62"),
        ({"verdict": "ok"}, 'tests[1].verdict must be one of "passed", "failed"'),
        ({"phases": None}, "tests[1].phases must be a list, not null"),
        ({"devices": {"0": {"peak": []}}}, "tests[1].devices['0'].peak must be"),
        ({"baseline": {"peak": 1}}, 'tests[1].baseline has no "residual"'),
        ({"timeline": {"0": [[1, 2]]}}, "tests[1].timeline['0'][0] must be four numbers"),
    ],
)
def test_a_wrong_value_is_named_by_its_key(tmp_path, changes, message):
    with pytest.raises(DamagedFile) as caught:
        read_results(save(tmp_path / "r.json", MINIMAL, MINIMAL | changes))
    assert f"r.json: {message}" in str(caught.value)


def test_a_baseline_file_is_not_results(tmp_path):
    (path := tmp_path / "gpu.json").write_text('{"format": 1, "tests": {}}')
    with pytest.raises(DamagedFile, match="give a file written by --gpumem-json"):
        read_results(path)


def test_a_size_saved_as_a_float_reads_as_an_integer(tmp_path):
    [test] = read_results(save(tmp_path / "r.json", MINIMAL | {"peak": 1024.0}))["tests"]
    assert repr(test["peak"]) == "1024"


def test_several_files_concatenate(tmp_path):
    for name, torch in (("a", "2.11"), ("b", "2.14")):
        environment = {"environment": {"torch": torch, "python": "3.11"}}
        (tmp_path / name).write_text(json.dumps(run_of(sample(nodeid=name)) | environment))
    results = read_results(tmp_path / "a", str(tmp_path / "b"))
    assert [test["nodeid"] for test in results["tests"]] == ["a", "b"]
    assert results["environment"] == {"torch": ["2.11", "2.14"], "python": "3.11"}


def test_unknown_figures_are_missing_and_known_ones_exact(tmp_path):
    frame = load_results(save(tmp_path / "r.json", sample(peak=2**53 + 1), sample(peak=None)))
    assert frame["peak"].dtype == "Int64"
    assert frame["peak"][0] == 2**53 + 1
    assert frame["peak"][1] is pd.NA


def test_no_tests_give_the_same_columns(tmp_path):
    assert load_results(save(tmp_path / "r.json")).dtypes.equals(load_results(FORMAT_1).dtypes)


def test_phase_and_device_rows():
    serve = load_results(FORMAT_1, rows="phases").set_index("phase").loc["serve"]
    assert list(serve[["peak", "estimate", "failed_checks"]]) == [16 * MiB, 4 * MiB, "estimate"]
    devices = load_results(FORMAT_1, rows="devices")
    cards = devices[devices["nodeid"].str.endswith("two_cards")]
    assert dict(zip(cards["device"], cards["peak"], strict=True)) == {"0": 64 * MiB, "1": 40 * MiB}
    with pytest.raises(ValueError, match="'tests', 'phases', 'devices'"):
        load_results(FORMAT_1, rows="cards")


def test_csv_keeps_text_as_text_and_numbers_as_numbers():
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1"]
    names = [*formulas, AWKWARD, "a\rb", "a\nb"]
    tests = [sample(model=name, residual=-5, non_torch=None) for name in names]
    rows = list(csv.DictReader(io.StringIO(render_report("csv", run_of(*tests)), newline="")))
    assert [row["model"] for row in rows] == [f"'{n}" if n in formulas else n for n in names]
    assert {(row["peak"], row["residual"], row["non_torch"]) for row in rows} == {
        (str(8 * MiB), "-5", "")
    }
