"""Numbers that must not fall."""

import xml.etree.ElementTree as ET

import pytest
from support import COMPLETE, STRICT, UPDATE, codes

from pytest_gpumem import load_results
from pytest_gpumem.cli import main

SERVER = """
    from pytest_gpumem.data import capacities

    @pytest.fixture(scope="module")
    def {fixture}():
        costs = dict(weights={weights} * MiB, profile=MiB, cache={cache} * MiB)
        costs[capacities.OTHER_PROCESSES] = {others} * MiB
        capacities.record("kv_cache_tokens", {tokens}, costs)

    @pytest.mark.gpumem
    @pytest.mark.parametrize("n", [1, 2])
    def test_it({fixture}, n):
        alloc(1)
"""


def write(suite, *calls, name="test_it"):
    body = "; ".join(["alloc(1)", *(f"gpumem.capacity({call})" for call in calls)])
    suite.write(f"def {name}(gpumem): {body}")


def write_server(suite, tokens=1024, weights=100, cache=1024, others=0, fixture="server"):
    suite.write(SERVER.format(**locals()))


@pytest.mark.parametrize(
    ("number", "plain", "complete"),
    [
        (980, [], []),
        (979.9, ["capacity_fell"], ["capacity_fell"]),
        (0, ["capacity_fell"], ["capacity_fell"]),
        (1020, [], []),
        (1021, [], ["capacity_improved"]),
    ],
)
def test_both_sides_of_two_percent(suite, number, plain, complete):
    write(suite, "'batch', 1000")
    suite.run(UPDATE)
    write(suite, f"'batch', {number}")
    assert codes(suite.run()).get("test_it", []) == plain
    assert codes(suite.run(COMPLETE)).get("test_it", []) == complete
    assert suite.run(UPDATE).ret == 0
    assert suite.line("test_it")["capacities"] == {"batch": number if complete else 1000}


def test_one_that_is_dropped_or_renamed_fails_and_a_new_one_fails_a_strict_run(suite):
    write(suite, "'a', 5", "'a', 7")
    suite.run(UPDATE)
    assert suite.line("test_it")["capacities"] == {"a": 5, "a#2": 7}
    write(suite, "'a', 5", "'b', 7")
    assert codes(suite.run()) == {"test_it": ["lost_capacity"]}
    write(suite, "'a', 5", "'a', 7", "'b', 1")
    assert suite.run().ret == 0
    assert codes(suite.run(STRICT)) == {"test_it": ["capacity_not_recorded"]}
    write(suite, "'a', 5", "'a', 3", name="test_renamed")
    assert codes(suite.run()) == {"test_renamed": ["capacity_fell"]}


@pytest.mark.parametrize(
    ("cases", "status"),
    [("x=100, y=10", 0), ("x=10, y=100", 0), ("x=10, y=50", 1), ("x=5, y=100", 1)],
)
def test_cases_with_new_ids_fail_only_if_every_pairing_loses(suite, cases, status):
    source = """
        CASES = dict({})

        @pytest.mark.parametrize("case", CASES)
        def test_it(gpumem, case):
            gpumem.capacity("n", CASES[case])
    """
    suite.write(source.format("a=100, b=10"))
    suite.run(UPDATE)
    suite.write(source.format(cases))
    assert suite.run().ret == status


def test_a_phases_and_a_teardowns_belong_to_the_test(suite):
    suite.write("""
        @pytest.fixture
        def last(gpumem):
            yield
            gpumem.capacity("late", 2)

        def test_it(gpumem, last):
            with gpumem.phase("search"):
                gpumem.capacity("early", 1)
    """)
    suite.run(UPDATE)
    assert [line.get("capacities") for line in suite.lines()] == [{"early": 1, "late": 2}, None]
    assert suite.run(COMPLETE).ret == 0


@pytest.mark.parametrize(
    "call", ["'', 1", "1, 1", "'a', -1", "'a', '1'", "'a', True", "'a', float('nan')", "'a', 1e30"]
)
def test_bad_arguments_are_refused(suite, call):
    write(suite, call)
    run = suite.run(UPDATE)
    run.assert_outcomes(failed=1)
    assert "UsageError: gpumem.capacity(" in run.text
    assert not suite.lines()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"weights": 612, "cache": 512}, "+512.00 MiB  weights"),
        ({}, "2.00 MiB of cache, up from 1.00 MiB"),
        ({"cache": 512}, "512.00 MiB, down from 1.00 GiB"),
        ({"fixture": "renamed"}, "up from 1.00 MiB"),
    ],
)
def test_a_wider_fixtures_fails_each_user_and_says_where_the_room_went(suite, changes, cause):
    write_server(suite)
    suite.run(UPDATE)
    assert suite.run(COMPLETE, "-k", "2").ret == 0
    write_server(suite, tokens=512, **changes)
    run = suite.run()
    assert codes(run) == {"test_it[1]": ["capacity_fell"], "test_it[2]": ["capacity_fell"]}
    [failure] = run.tests["test_it[2]"]["failures"]
    assert failure["fixture"] == changes.get("fixture", "server")
    assert cause in failure["message"]


@pytest.mark.parametrize(("tokens", "fails"), [(512, False), (480, True)])
def test_what_was_on_the_card_first_is_allowed_for(suite, tokens, fails):
    write_server(suite)
    suite.run(UPDATE)
    write_server(suite, tokens=tokens, cache=tokens, others=512)
    assert bool(suite.run(COMPLETE).ret) == fails


def test_a_baseline_from_before_servers_gave_their_capacity_passes_a_strict_run(suite):
    write_server(suite)
    suite.run(UPDATE)
    suite.edit_lines(lambda line: [line.pop(key, None) for key in ("capacities", "capacity_costs")])
    assert (suite.run(STRICT).ret, suite.run(COMPLETE).ret) == (0, 1)


def test_every_report_shows_the_fall(suite, capsys):
    write_server(suite)
    suite.run(UPDATE)
    old, new = (suite.path / "results.json").rename(suite.path / "old.json"), "results.json"
    write_server(suite, tokens=512)
    moved = "1,024 -> 512 (-50.0%)"
    assert f"kv_cache_tokens: {moved}" in suite.run("-v").text
    run = suite.run("--gpumem-markdown=r.md", "--gpumem-html=r.html", "--junitxml=r.xml")
    assert f"kv_cache_tokens: {moved}" in run.text
    assert "### Capacities" in (suite.path / "r.md").read_text()
    assert '["kv_cache_tokens","server",' in (suite.path / "r.html").read_text()
    properties = {p.get("name"): p.get("value") for p in ET.parse("r.xml").iter("property")}
    assert properties["gpumem.fixture.server.capacity.kv_cache_tokens"] == "512"
    rows = load_results(new, rows="capacities")[["fixture", "capacity", "number", "baseline"]]
    assert rows.to_numpy().tolist() == [["server", "kv_cache_tokens", 512, 1024]] * 2
    capsys.readouterr()
    assert main(["compare", str(old), new, "--fail-above=1GiB"]) == 1
    assert moved in capsys.readouterr().out
    assert main(["compare", new, str(old), "--fail-above=0"]) == 0
    assert moved in suite.run(UPDATE).text
