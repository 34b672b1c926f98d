"""Recorded work that comes back under another name or key is still held to its baseline."""

import pytest
from support import UPDATE, MiB, codes, failed

SUITE = """
    import os

    RENAMED, MORE = os.environ.get("MORE") is not None, eval(os.environ.get("MORE", "0"))

    def work():
        return alloc(100 + MORE)

    @pytest.mark.parametrize("size", [128 if RENAMED else 64])
    def test_parameter(gpumem, size): work()

    @pytest.mark.gpumem(model="new" if RENAMED else "old")
    def test_model(): work()

    def test_phase(gpumem):
        with gpumem.phase("load"):
            alloc(1000)
        with gpumem.phase("generate" if RENAMED else "decode"):
            work()

    @pytest.fixture(scope="module", name="net" if RENAMED else "network")
    def _network():
        yield work()
        work()

    def test_fixture(gpumem, request):
        request.getfixturevalue("net" if RENAMED else "network")

    @pytest.fixture(scope="module")
    def weights():
        return work() if RENAMED else None

    def test_moves_into_a_fixture(gpumem, weights):
        alloc(1) if RENAMED else alloc(101)

    def test_{name}(gpumem): work()
"""
ALL = {"test_parameter[128]", "test_model", "test_phase", "test_fixture", "test_serves_requests"}


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["plain", "xdist"])
def test_a_new_name_fails_only_if_it_grew(suite, monkeypatch, workers):
    suite.write(SUITE.format(name="serves"))
    suite.run(UPDATE)
    suite.write(SUITE.format(name="serves_requests"))
    monkeypatch.setenv("MORE", "2")
    run = suite.run(*workers)
    assert (run.ret, {test["verdict"] for test in run.tests.values()}) == (0, {"no baseline"})
    monkeypatch.setenv("MORE", "2 + 1 / MiB")
    run = suite.run(*workers)
    assert failed(run) == ALL | {"test_moves_into_a_fixture"}
    assert {code for found in codes(run).values() for code in found} == {"rose"}
    fixtures = {failure["fixture"] for failure in run.tests["test_fixture"]["failures"]}
    assert fixtures == {"net", "net (teardown)"}


@pytest.mark.parametrize("where", ["setup", "teardown", "import"])
def test_what_took_no_memory_is_held_to_none(suite, monkeypatch, where):
    suite.write("""
        import os

        def work(where):
            return alloc(int(os.environ["MIB"]), "cuda" if os.environ["ON"] == where else "cpu")

        TABLE = work("import")

        @pytest.fixture(scope="module")
        def weights():
            yield work("setup")
            work("teardown")

        def test_first(gpumem, weights): alloc(1)
        def test_unmarked_and_last(weights): pass
    """)
    monkeypatch.setenv("MIB", "2")
    monkeypatch.setenv("ON", "")
    suite.run(UPDATE)
    assert suite.run().ret == 0
    monkeypatch.setenv("ON", where)
    run = suite.run()
    assert (run.ret, failed(run)) == (1, {"(import)" if where == "import" else "test_first"})
    assert suite.run("--gpumem-report-only").ret == 0
    suite.run(UPDATE)
    assert suite.run("--gpumem-complete").ret == 0


def test_a_teardown_fails_the_run_though_the_last_test_is_expected_to_fail(suite, monkeypatch):
    suite.write("""
        import os

        @pytest.fixture(scope="module", params=[1, 2])
        def saver(request):
            yield
            alloc(int(os.environ["MIB"]) if request.param == 2 else 10)

        def test_it(gpumem, saver): alloc(1)

        @pytest.mark.xfail
        def test_last(saver): assert False
    """)
    monkeypatch.setenv("MIB", "20")
    suite.run(UPDATE)
    peaks = [suite.line(f"test_it[{n}]", "saver (teardown)")["peak"] for n in (1, 2)]
    assert peaks == [10 * MiB, 20 * MiB]
    monkeypatch.setenv("MIB", "30")
    run = suite.run()
    assert (run.ret, failed(run)) == (1, {"test_it[2]"})


@pytest.mark.parametrize(
    ("then", "now", "grew"),
    [
        ({0: 100}, {0: 100, 1: 0.01}, False),
        ({0: 100}, {0: 300, 1: 0.01}, True),
        ({0: 100}, {0: 50, 1: 50}, False),
        ({0: 100}, {0: 100, 1: 100}, True),
        ({0: 50, 1: 50}, {0: 51}, False),
        ({0: 50, 1: 50}, {0: 100}, True),
    ],
)
def test_another_number_of_cards_is_held_to_the_same_bytes(suite, two_gpus, then, now, grew):
    source = "def test_it(gpumem): held = [alloc(mib, card) for card, mib in {}.items()]"
    suite.write(source.format(then))
    suite.run(UPDATE)
    suite.write(source.format(now))
    assert suite.run().tests["test_it"]["verdict"] == ("failed" if grew else "no baseline")


@pytest.mark.simulated
def test_a_machine_with_fewer_cards_may_put_the_same_bytes_on_one(suite):
    suite.write("""
        @pytest.mark.parametrize("more", ["2", "3"])
        def test_it(gpumem, more):
            if torch.cuda.device_count() == 1:
                alloc(100 + int(more))
            else:
                held = alloc(50, 0), alloc(50, 1)
    """)
    suite.run(UPDATE)
    assert failed(suite.run_fresh("--gpumem-simulate=a100-40gb")) == {"test_it[3]"}


@pytest.mark.parametrize(
    ("then", "now", "status"),
    [
        ({"encoder": 100, "decoder": 100}, {"both": 204}, 0),
        ({"encoder": 100, "decoder": 100}, {"both": 205}, 1),
        ({"pipeline": 200}, {"encoder": 100, "decoder": 101}, 0),
        ({"pipeline": 200}, {"encoder": 100, "decoder": 103}, 1),
    ],
)
def test_fixtures_that_merge_or_split_are_held_to_the_same_bytes(suite, then, now, status):
    def write(sizes):
        fixture = "@pytest.fixture(scope='module')\ndef {}(): return alloc({})\n"
        fixtures = "".join(fixture.format(*each) for each in sizes.items())
        suite.write(f"{fixtures}def test_it(gpumem, {', '.join(sizes)}): alloc(1)")

    write(then)
    suite.run(UPDATE)
    write(now)
    assert suite.run().ret == status


@pytest.mark.parametrize(("smaller", "status"), [(10, 0), (150, 1)])
def test_a_fixture_that_grew_under_new_ids(suite, smaller, status):
    source = """
        @pytest.fixture(scope="module", params=[{}, 200], ids={})
        def weights(request): return alloc(request.param)
        def test_it(gpumem, weights): alloc(2)
    """
    suite.write(source.format(10, None))
    suite.run(UPDATE)
    suite.write(source.format(smaller, ["small", "big"]))
    run = suite.run()
    assert run.ret == status
    assert ("nothing was gated" in run.outlines[-1]) == (status == 0)


@pytest.mark.parametrize(("sizes", "status"), [([16, 2, 4], 0), ([16, 4, 4], 1), ([17, 2, 4], 1)])
def test_new_ids_that_could_be_paired_in_any_way(suite, sizes, status):
    source = "@pytest.mark.parametrize('n', {}, ids={})\ndef test_it(gpumem, n): alloc(n)"
    suite.write(source.format([2, 4, 16], ["1", "2", "3"]))
    suite.run(UPDATE)
    suite.write(source.format(sizes, ["x", "y", "z"]))
    assert suite.run().ret == status


def test_one_change_on_several_cards_is_one_failure(suite, two_gpus):
    source = "def test_it(gpumem): held = alloc(100, 0), alloc({}, 1)"
    suite.write(source.format(50))
    suite.run(UPDATE)
    suite.write(source.format(200))
    [failure] = suite.run().tests["test_it"]["failures"]
    assert failure["device"] == 1
    assert "busiest card is compared with the busiest" in failure["message"]
