"""Each reported fault fails the check that should see it, and its trace leads with its line.

The four large reports are in examples/, and those about order in test_figures.py.
"""

from pathlib import Path

import pytest
from support import checks_failed

PROGRAMS = Path(__file__).with_name("programs") / "reported_faults.py"

CAUGHT_BY = {
    "all_logits_copied": "max_peak",
    "math_attention": "assert_growth",
    "upload_then_quantize": "max_peak",
    "tied_weight_moved_twice": "estimate",
    "loss_kept_with_its_graph": "leak",
    "reference_cycle": "max_collected",
    "memoized_method": "max_residual",
    "fragmentation": "max_reserved",
    "direct_malloc": "max_non_torch",
    "lopsided_device_map": "max_imbalance",
}
HINTS = {
    "loss_kept_with_its_graph": "saved for a backward pass that never came",
    "reference_cycle": "a reference cycle holds it",
    "fragmentation": "fragmentation",
}


@pytest.mark.parametrize("fault", CAUGHT_BY)
def test_the_faulty_program_fails_and_the_mended_one_passes(suite, fault):
    suite.write(PROGRAMS.read_text(), prelude="")
    run = suite.run(f"test_it.py::test_{fault}", "--gpumem-trace")
    faulty, mended = (run.tests[f"test_{fault}[{version}]"] for version in ("faulty", "mended"))
    if any("not measured" in note for note in faulty["notes"]) and not faulty["failures"]:
        pytest.skip(faulty["notes"][0])
    assert (checks_failed(faulty), faulty["outcome"]) == ([CAUGHT_BY[fault]], "failed")
    assert (checks_failed(mended), mended["outcome"], mended["hints"]) == ([], "passed", [])
    assert [HINTS[fault] in hint for hint in faulty["hints"]] == [True] * (fault in HINTS)

    if CAUGHT_BY[fault] in ("max_peak", "max_residual", "estimate", "leak", "assert_growth"):
        lines = faulty["failures"][0]["message"].splitlines()
        heading = lines.index("At these lines:") if "At these lines:" in lines else 1
        first_site, code, *_ = lines[heading + 1 :]
        assert " test_it.py:" in first_site
        assert code.endswith("# the fault")
