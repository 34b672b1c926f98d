"""Every report of one real regression says what grew, and hides no gated figure behind "same"."""

import pytest
from report.samples import AWKWARD
from support import UPDATE, MiB

from pytest_gpumem import load_results
from pytest_gpumem.data.sizes import format_size, percentage
from pytest_gpumem.report import render_report
from pytest_gpumem.report.comparison import compare
from pytest_gpumem.report.comparison_formats import as_text

SUITE = """
    import os

    pytestmark = pytest.mark.gpumem
    GROWN = "GROWN" in os.environ

    def test_training():
        table = lambda: torch.nn.Embedding(1024, 1024, device="cuda")
        model = torch.nn.ModuleDict({NAME: table(), "constructor": table().requires_grad_(False)})
        optimizer = torch.optim.SGD(model[NAME].parameters(), momentum=0.9 * GROWN, foreach=False)
        model[NAME](torch.zeros(1, dtype=torch.long, device="cuda")).sum().backward()
        optimizer.step()
        alloc(1)

    def test_residual():
        alloc(8)
        KEPT.append(alloc(4 * GROWN))

    @pytest.mark.gpumem(also_gate="collected")
    def test_cycle():
        alloc(8)
        cycle = [alloc(4 * GROWN)]
        cycle.append(cycle)

    def test_from_next_to_nothing():
        alloc(9 if GROWN else 4 / MiB)

    def test_unchanged():
        alloc(1).zero_()[0].item()  # which pins a byte

    def teardown_module():
        KEPT.clear()
"""


@pytest.fixture
def runs(suite, monkeypatch):
    suite.write(f"    NAME = {AWKWARD!r}\n{SUITE}")
    old = suite.run(UPDATE, "--gpumem-trace")
    monkeypatch.setenv("GROWN", "1")
    return old, suite.run("--gpumem-trace")


def test_text_and_tables(suite, runs):
    old, new = runs
    new.stdout.fnmatch_lines(
        [
            "*::test_residual * 8.00 MiB * residual +4.00 MiB * failed",
            "*::test_cycle * 8.00 MiB * collected +4.00 MiB * failed",
            "*::test_unchanged * same * passed",
        ]
    )
    assert " pinned " not in new.text
    markdown, comparison = render_report("markdown", new.results), compare(old.results, new.results)
    assert "| 8.00 MiB | residual +4.00 MiB |" in markdown
    assert "gradients 4.00 MiB, optimizer state 4.00 MiB (+4.00 MiB)" in markdown
    assert f"**Grew:** ``` {AWKWARD} ``` +4.00 MiB" in markdown
    room = new.tests["test_training"]["cards"]["0"]["room"]
    assert f"{format_size(room)} of " in markdown.partition("**Room left:**")[2]
    assert [p.label for p in comparison.pairs if p.status == "same"] == [
        "test_it.py::test_unchanged"
    ]
    assert "collected 0 B -> 4.00 MiB" in as_text(comparison)
    assert "pinned" not in as_text(comparison)
    assert "rose by 9.00 MiB: it is" in new.text
    assert "| 9.00 MiB | +9.00 MiB |" in markdown

    training = load_results(suite.path / "results.json").iloc[0]
    assert (training.optimizer, training.baseline_optimizer) == (4 * MiB, 0)
    assert (training.parameters, training.pinned, training.managed) == (8 * MiB, 0, 0)
    assert training.total >= training.peak
    modules = load_results(suite.path / "results.json", rows="modules").set_index("module")
    assert modules.loc[AWKWARD, ["peak", "baseline_peak"]].tolist() == [12 * MiB, 8 * MiB]


def test_the_page(runs, open_report):
    test = runs[1].tests["test_training"]
    page = open_report(runs[1].results, "#test=test_it.py%3A%3Atest_training")
    by_kind, grown = (
        section.locator("tbody tr").evaluate_all(
            "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
        )
        for section in page.locator(".parts section").all()
    )
    assert by_kind[:3] == [
        ["parameters", "8.00 MiB", "8.00 MiB", "same"],
        ["gradients", "4.00 MiB", "4.00 MiB", "same"],
        ["optimizer state", "4.00 MiB", "0 B", "+4.00 MiB"],
    ]
    assert grown == [[AWKWARD, "12.00 MiB", "8.00 MiB", "+4.00 MiB"]]
    assert page.locator("img, a").count() == 0

    tops = page.locator(".chart.low").evaluate(
        "node => Object.fromEntries(node.data.map(t => [t.name, Math.max(...t.y) * 2 ** 20]))"
    )
    card = test["cards"]["0"]
    assert (tops["requested"], tops["reserved"]) == (test["total"], card["reserved"])
    assert "capacity" not in tops  # beside it, so small a test would be a flat line
    assert "residual +4.00 MiB" in page.locator("#tests li", has_text="test_residual").inner_text()


def test_a_percentage_is_given_below_tenfold():
    pairs = [(0, 8), (999, 100), (1000, 100), (5, 0)]
    assert [percentage(*pair) for pair in pairs] == [" (-100.0%)", " (+899.0%)", "", ""]
