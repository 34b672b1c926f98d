"""The summary of a run without -v, and how often a failure is told."""

import pytest
from support import UPDATE

BUSY = """
    import os

    @pytest.fixture(scope="module")
    def weights():
        return alloc(50)

    @pytest.mark.parametrize("n", range(40), ids=lambda n: f"{'a-long-name-' * 10}{n}")
    def test_many(gpumem, weights, n):
        with gpumem.phase("work"):
            alloc(n + 1)

    def test_search(gpumem):
        gpumem.search(lambda n: alloc(n), max_peak="1 GiB", n=range(1, 30), runs=20)
"""


def summary(run):
    start = next(n for n, line in enumerate(run.outlines) if "= GPU memory on" in line)
    return run.outlines[start : run.outlines.index("", start)]


def test_a_passing_run_takes_a_few_lines_of_100_columns(suite):
    suite.write(BUSY)
    for run in (suite.run(), suite.run(UPDATE), suite.run(report=False)):
        assert run.ret == 0
        assert len(summary(run)) <= 10
        assert max(map(len, summary(run))) <= 100
        assert "search[" not in run.text
    assert "search[n=29]" in suite.run("-v").text


@pytest.mark.parametrize("ci", ["", "true"])
def test_one_rise_is_told_once(suite, monkeypatch, ci):
    source = "def test_it(gpumem):\n    with gpumem.phase('work'): alloc({})"
    suite.write(source.format(100))
    suite.run(UPDATE)
    suite.write(source.format(400))
    monkeypatch.setenv("CI", ci)
    run = suite.run()
    start = run.outlines.index(next(line for line in run.outlines if "_ test_it _" in line))
    assert run.outlines[start + 1].startswith("peak on cuda:0 in phase 'work' rose by 300.00 MiB")
    assert run.text.count("--gpumem-update-baselines") == 1
    assert run.text.count("rose by") <= 2  # pytest's own list of failures repeats the first line


@pytest.mark.parametrize(("cycle", "plain", "hinted"), [(50, 150, False), (150, 50, True)])
def test_a_cycle_is_hinted_at_only_if_cycles_grew(suite, cycle, plain, hinted):
    source = "def test_it(gpumem):\n    model = [alloc({})]\n    model.append(model)\n    alloc({})"
    suite.write(source.format(50, 50))
    suite.run(UPDATE)
    suite.write(source.format(cycle, plain))
    run = suite.run()
    assert run.ret == 1
    assert ("reference cycle" in run.text) == hinted


@pytest.mark.parametrize("marker", ["", "@pytest.mark.gpumem"])
def test_a_starved_test_names_the_one_that_filled_the_card(suite, marker):
    suite.write(f"""
        def most():
            return alloc(torch.cuda.mem_get_info()[1] * 2 // 3 // MiB)

        {marker}
        def test_hoards(): KEPT.append(most())
        def test_starved(gpumem): most()
        def test_greedy(gpumem): alloc(1 << 20)
        def teardown_module(): KEPT.clear()
    """)
    tests = suite.run().tests
    assert any("test_it.py::test_hoards" in hint for hint in tests["test_starved"]["hints"])
    assert tests["test_greedy"]["hints"] == []
