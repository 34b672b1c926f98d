"""What the first release documented still imports, from wherever it could then be imported."""

import importlib
import pickle

import pytest

import pytest_gpumem

DOCUMENTED = {
    "": "CheckFailed Estimate Figures GpuMem Measurement Point Sweep current load_results",
    ".models": "load load_config known_models write_hollow_checkpoint weight_bytes kv_cache_bytes "
    "logits_bytes",
    ".simulator": "Card Simulation SimulatorError activate active exec_simulated hide_from_nvml "
    "inject_error without_simulation",
    ".measure.children.hook": "without_tracking",
    ".cli": "main",
    ".plugin": "gpumem",
    ".results": "FORMAT Result Results Section",
    ".sizes": "KiB MiB GiB format_size parse_size",
    ".jsonfile": "DamagedFile",
}
FORMER_HOMES = {
    "CheckFailed": "errors",
    "Estimate": "estimate",
    "Figures": "measure.measurement",
    "GpuMem": "fixture",
    "Measurement": "measure.measurement",
    "Point": "sweep",
    "Sweep": "sweep",
    "current": "runner",
    "load_results": "report.frame",
    "without_tracking": "measure.children.hook",
}


@pytest.mark.parametrize("module", DOCUMENTED)
def test_documented_names_import(module):
    imported = importlib.import_module(f"pytest_gpumem{module}")
    assert [name for name in DOCUMENTED[module].split() if not hasattr(imported, name)] == []


@pytest.mark.parametrize("name", FORMER_HOMES)
def test_a_public_name_is_the_same_object_in_its_former_home(name):
    home = importlib.import_module(f"pytest_gpumem.{FORMER_HOMES[name]}")
    assert getattr(home, name) is getattr(pytest_gpumem, name)


def test_figures_keep_their_positions_and_a_measurement_its_attributes():
    figures = pytest_gpumem.Figures(7, 1, 2, 3, 4, 5, True)
    measurement = pickle.loads(pickle.dumps(pytest_gpumem.Measurement("load", {0: figures})))
    names = ("peak", "residual", "collected", "reserved", "non_torch", "refusals")
    assert [getattr(measurement, name) for name in names] == [7, 1, 2, 3, 4, 0]
    assert (figures.peak_without_workspaces, figures.in_use) == (5, True)
