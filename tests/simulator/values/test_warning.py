"""Reading a skipped value is reported while the test still runs, and does not fail it."""

import subprocess
import sys

TESTS = """
import sys

import pytest
import torch

def skipped():
    return torch.ones(2**19, device="cuda").sum()

def test_reads_a_computed_value():
    skipped()
    assert torch.ones(2, device="cuda").sum().item() == 2

@pytest.mark.parametrize("again", range(2))
def test_reads_twice(again, capfd):
    for _ in range(2):
        skipped().item()  # the first read
    assert capfd.readouterr() == ("", "")

def test_ends_before_pytest_can_report():
    while not skipped():  # the endless loop
        import os; os._exit(7)
"""


def test_the_warning_gets_past_pytests_capture_once_for_each_line(bare_environ, tmp_path):
    (tmp_path / "test_reads.py").write_text(TESTS)
    flags = ["-v", "-W", "error", "-p", "gpumem", "--gpumem-simulate=l4", "--gpumem-value-limit=0"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags],
        env=bare_environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout.count("PASSED")) == (7, 3), done.stdout + done.stderr
    lines = [number for number, line in enumerate(TESTS.split("\n"), 1) if "  # the" in line]
    assert [line.partition(". If")[0] for line in done.stderr.splitlines() if line] == [
        f"pytest-gpumem: {tmp_path}/test_reads.py:{number} read a value that the simulated GPU "
        "did not compute"
        for number in lines
    ]
