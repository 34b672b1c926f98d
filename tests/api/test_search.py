"""`gpumem.search`."""

import itertools
import random
import re

import pytest
from hypothesis import strategies as st
from support import STRICT, UPDATE, checks_failed

from pytest_gpumem import load_results
from pytest_gpumem.api import progress
from pytest_gpumem.api.search import plan, strategies
from pytest_gpumem.api.search.space import Space

SERVER = """
    from hypothesis import strategies as st

    def serve(tokens, logprobs=None, n=1, stream=False, mode="a"):
        size = 64 * MiB if logprobs and tokens > 700 and mode == "c" else 0
        scores = torch.empty(size, dtype=torch.uint8, device="cuda")  # the fault
        return alloc(n), scores

    SPACE = dict(logprobs=[None, 1, 5], n=range(1, 9), stream=[False, True], mode=list("abcd"))
"""


def message_of(test):
    [failure] = test["failures"]
    return failure["message"]


def failed(run):
    return {name: checks_failed(test) for name, test in run.tests.items() if test["failures"]}


def test_a_breach_is_told_once_with_the_simplest_call_the_worst_and_the_line(suite):
    suite.write(
        SERVER
        + """
    @pytest.mark.parametrize(
        "tokens", [range(1, 1025), st.integers(1, 1024)], ids=["range", "strategy"]
    )
    def test_it(gpumem, tokens):
        gpumem.search(serve, estimate="8 MiB", tokens=tokens, **SPACE)
    """
    )
    run = suite.run("--gpumem-trace")
    run.assert_outcomes(failed=2)
    for test in run.tests.values():
        message = message_of(test)
        assert (
            "simplest:\n    serve(tokens=701, logprobs=1, n=1, stream=False, mode='c')" in message
        )
        assert re.search(
            r"peak of 72\S* MiB on cuda:0, most of it at test_it.py:\d+.*\n.*n=8", message
        )
        assert "# the fault" in message
        assert re.search(r"The worst point has .*72\S* MiB on cuda:0", message.splitlines()[0])


def test_points_reach_the_reports_and_no_baseline(suite):
    suite.write(
        SERVER
        + """
    def test_it(gpumem):
        found = gpumem.search(serve, max_peak="8 MiB", runs=12, tokens=range(1, 701), **SPACE)
        assert len(found) == 12 and list(found) == found.points
        assert found.worst.peak == 8 * MiB
        table = found.to_pandas()
        assert list(table.peak) == list(table.n * MiB)
        assert {1, 700} <= set(table.tokens)
    """
    )
    suite.run(UPDATE).assert_outcomes(passed=1)
    assert b"search" not in b"".join(suite.baselines().values())
    run = suite.run(STRICT, "--gpumem-html=report.html")
    run.assert_outcomes(passed=1)
    [search] = run.tests["test_it"]["sweeps"]
    assert [point["point"]["run number"] for point in search["points"]] == list(range(1, 13))
    table = load_results(suite.path / "results.json", rows="phases")
    assert list(table.phase) == [point["phase"] for point in search["points"]]
    assert table.phase[0] == "search[tokens=1,logprobs=None,n=1,stream=False,mode=a]"
    assert table.phase[1] in (suite.path / "report.html").read_text()


def test_limits_leftovers_and_running_out(suite):
    suite.write("""
        @pytest.mark.parametrize("limit", [7, 8])
        class TestBothSides:
            def test_estimate(self, gpumem, limit):
                gpumem.search(lambda n: alloc(n), lambda n: min(n, limit) * MiB, n=range(1, 9))

            def test_kept_for_good(self, gpumem, limit):
                kept = []
                gpumem.search(lambda n: kept.append(alloc(n)), limit * MiB, n=range(1, 9))

            @pytest.mark.parametrize("check", ["estimate", "max_peak", "max_residual"])
            def test_kept_until_the_next(self, gpumem, limit, check):
                kept = []

                def replace(n):
                    kept.clear()
                    kept.append(alloc(n))

                gpumem.search(replace, n=[6, 8, 7], **{check: limit * MiB})

            @pytest.mark.parametrize("kept", ["all", "last"])
            def test_total(self, gpumem, limit, kept):
                results, weights = [], alloc(3)

                def serve(n):
                    if kept == "last":
                        results.clear()
                    results.append(alloc(n))

                held = torch.cuda.memory_stats()["requested_bytes.all.current"]
                gpumem.search(serve, max_total=held + limit * MiB, n=[6, 8, 7])

        def test_state_from_before_is_replaced(gpumem):
            state = [alloc(8)]

            def step(n):
                state.clear()
                state.append(alloc(8))
                alloc(n)

            gpumem.search(step, gpumem.profile(lambda: step(3)), n=[1, 2, 3])

        def test_runs_out(gpumem):
            gpumem.search(lambda n: alloc(n), max_peak="4 MiB", n=[1, 5, 1 << 20])

        @pytest.mark.parametrize("check", ["max_peak", "max_reserved"])
        def test_runs_out_within_its_limit(gpumem, check):
            gpumem.search(lambda n: alloc(n), n=[1, 5, 1 << 20], **{check: 1 << 50})

        def test_crowded_out(gpumem):
            kept = []
            size = torch.cuda.mem_get_info()[0] * 2 // 5

            def keep(n):
                kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

            found = gpumem.search(keep, max_peak=size + 16 * MiB, n=[1, 2, 3])
            assert [point.out_of_memory for point in found] == [False, False, True]

        def test_caught(gpumem):
            with pytest.raises(pytest_gpumem.CheckFailed):
                gpumem.search(lambda n: alloc(n), max_peak=0, n=[1])

        def test_idle(gpumem):
            resident = alloc(1)
            gpumem.search(lambda n: None, max_peak=0, n=[1, 2])

        def test_an_error_hides_no_breach(gpumem):
            gpumem.search(lambda a, b: alloc(1 + 8 * a / (a == b)), 2 * MiB, a=[0, 1], b=[0, 1])

        @pytest.mark.parametrize("outcome", ["skip", "xfail"])
        def test_nor_does_an_outcome(gpumem, outcome):
            def serve(a, b):
                return alloc(1 + 8 * a) if a == b else getattr(pytest, outcome)("unsupported")

            gpumem.search(serve, 2 * MiB, a=[0, 1], b=[0, 1])

        def test_arguments_are_used_up(gpumem):
            gpumem.search(lambda sizes, seed: alloc(sizes.pop()), MiB, sizes=[[1]], seed=[1, 2])
    """)
    run = suite.run()
    assert failed(run) == {
        "TestBothSides::test_estimate[7]": ["estimate"],
        "TestBothSides::test_kept_for_good[7]": ["estimate"],
        "TestBothSides::test_kept_for_good[8]": ["estimate"],  # what it keeps adds up
        "TestBothSides::test_total[all-8]": ["max_total"],
        **{
            f"TestBothSides::test_kept_until_the_next[{check}-7]": [check]
            for check in ("estimate", "max_peak", "max_residual")
        },
        "TestBothSides::test_total[all-7]": ["max_total"],
        "TestBothSides::test_total[last-7]": ["max_total"],
        "test_runs_out": ["max_peak"],
        "test_runs_out_within_its_limit[max_peak]": ["max_peak"],
        "test_runs_out_within_its_limit[max_reserved]": ["max_reserved"],
        "test_caught": ["max_peak"],
        "test_an_error_hides_no_breach": ["estimate"],
        "test_nor_does_an_outcome[skip]": ["estimate"],
        "test_nor_does_an_outcome[xfail]": ["estimate"],
    }
    run.assert_outcomes(failed=16, passed=9)
    ran_out = message_of(run.tests["test_runs_out"])
    assert re.search(r"fn\(n=5\)\n.*ran out of memory:\n +fn\(n=1048576\)", ran_out)
    assert "raised ZeroDivisionError" in message_of(run.tests["test_an_error_hides_no_breach"])
    assert "no point used the GPU" in str(run.tests["test_idle"]["notes"])
    assert "at 1 of 3 points" in str(run.tests["test_crowded_out"]["notes"])


def test_mistakes_are_named(suite):
    suite.write("""
        from hypothesis import strategies as st

        @pytest.mark.parametrize("keywords, message", [
            (dict(), "at least one argument"),
            (dict(n=[]), "n is empty"),
            (dict(n=range(5, 1)), "n is empty"),
            (dict(n=st.nothing()), "n is empty"),
            (dict(n=st.integers(0, 9).filter(lambda n: False)), "n is empty"),
            (dict(n=st.integers(5, 1)), "n: Cannot have max_value"),
            (dict(n=range(10**30)), "give it a step"),
            (dict(n=iter([1])), "must be a list, a range or"),
            (dict(n=[1], max_peek="1 GiB"), "did you mean 'max_peak'"),
            (dict(n=[1], max_peak=None), "give an estimate"),
            (dict(n=[1], runs=1), "runs: 1 is not"),
            (dict(n=[1], tolerance="1%"), "no baselines"),
            (dict(n=[1], estimate=lambda m: 1), "the parameters here are"),
        ])
        def test_usage(gpumem, keywords, message):
            with pytest.raises(pytest.UsageError, match=message):
                gpumem.search(lambda n: alloc(n), **{"max_peak": MiB, **keywords})

        def test_raises(gpumem):
            gpumem.search(lambda n: alloc(1 / n), max_peak=MiB, n=[1, 0])

        def test_never_runs(gpumem):
            gpumem.search(lambda n: (alloc(n) for _ in "a"), max_peak=MiB, n=[1, 2])
    """)
    run = suite.run()
    run.assert_outcomes(passed=13, failed=2)
    assert "fn(n=0) raised ZeroDivisionError" in run.text
    assert "returned a generator" in run.text


def test_hypothesis_is_not_swayed_by_its_profile_or_by_what_is_imported(suite):
    suite.write("""
        import random

        import hypothesis
        from hypothesis import strategies as st

        def test_it(gpumem):
            def tried(**seed):
                space = dict(n=st.integers(3, 10**6), x=st.floats(0, 1))
                found = gpumem.search(lambda n, x: alloc(1), MiB, runs=15, **space, **seed)
                return [point.arguments for point in found]

            state, first = random.getstate(), tried()
            assert first[:2] == [{"n": 3, "x": 0}, {"n": 10**6, "x": 1}]
            import constants

            before = hypothesis.settings.get_current_profile_name()
            hypothesis.settings.register_profile("odd", max_examples=1, derandomize=True, phases=[])
            try:
                for profile in ("odd", "default", "ci"):  # the last is loaded where CI is set
                    hypothesis.settings.load_profile(profile)
                    assert tried() == first
                assert tried(seed=1) != first
            finally:
                hypothesis.settings.load_profile(before)
            assert random.getstate() == state
    """)
    suite.write(f"SIZES = {list(range(1000, 900_000, 997))}", "constants.py", prelude="")
    suite.run("-W", "error").assert_outcomes(passed=1)
    assert not (suite.path / ".hypothesis").exists()


def test_a_server_in_a_child_process_with_an_estimate_for_each_card(suite, two_gpus):
    suite.write(
        """
        import sys, torch

        last_reply = []

        def serve(first, second):
            last_reply.clear()
            last_reply.append(torch.empty(first << 20, dtype=torch.uint8, device=0))
            torch.empty(second << 20, dtype=torch.uint8, device=1)  # the second card

        for line in sys.stdin:
            try:
                print(serve(*map(int, line.split())), flush=True)
            except torch.OutOfMemoryError:
                print("error", flush=True)
        """,
        "server.py",
        prelude="",
    )
    suite.write("""
        import subprocess, sys

        from pytest_gpumem import Estimate

        EACH = Estimate("40 MiB", devices={0: Estimate("40 MiB"), 1: Estimate("8 MiB")})

        @pytest.fixture(scope="module")
        def request_():
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            with subprocess.Popen([sys.executable, "server.py"], **pipes) as server:
                def request(first=1, second=1):
                    print(first, second, file=server.stdin, flush=True)
                    return server.stdout.readline().strip()

                request()
                yield request

        @pytest.mark.parametrize("first, second", [(40, 8), (41, 8), (40, 12)])
        def test_cards(gpumem, request_, first, second):
            request_(0, 0)
            space = dict(first=range(1, first + 1), second=range(1, second + 1))
            gpumem.search(request_, EACH, runs=8, **space)

        @pytest.mark.parametrize("client", ["raises", "returns"])
        def test_runs_out(gpumem, request_, client):
            def ask(second):
                if request_(1, second) == "error" and client == "raises":
                    raise ConnectionError("status 500")

            gpumem.search(ask, EACH, second=[1, 2, 1 << 20])
    """)
    run = suite.run("--gpumem-trace")
    run.assert_outcomes(passed=1, failed=4)
    assert "request(first=41, second=1)" in message_of(run.tests["test_cards[41-8]"])
    message = message_of(run.tests["test_cards[40-12]"])
    assert "simplest:\n    request(first=1, second=9)" in message
    assert "peak of 12.00 MiB on cuda:1, most of it at server.py:9 in serve" in message
    for client in ("raises", "returns"):
        message = message_of(run.tests[f"test_runs_out[{client}]"])
        assert "ran out of memory" in message
        assert "simplest:\n    ask(second=1048576)" in message


def test_a_server_that_crashes_does_not_seem_to_fit(suite):
    suite.write(
        """
        import os, sys, torch

        for line in sys.stdin:
            torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
            if int(line) > 8:
                os.abort()
            print("served", flush=True)
        """,
        "server.py",
        prelude="",
    )
    suite.write("""
        import subprocess, sys

        @pytest.fixture
        def ask():
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            with subprocess.Popen([sys.executable, "server.py"], **pipes) as server:
                def ask(n):
                    if server.poll() is None:
                        print(n, file=server.stdin, flush=True)
                        server.stdout.readline() or server.wait()

                ask(1)
                yield ask

        def test_search(gpumem, ask):
            gpumem.search(ask, "2 MiB", n=range(1, 9))
            gpumem.search(ask, "2 MiB", n=range(1, 10))

        def test_largest(gpumem, ask):
            assert gpumem.largest(ask, "2 MiB", high=8) == 8
            gpumem.largest(ask, "2 MiB", high=9)
    """)
    run = suite.run()
    run.assert_outcomes(failed=2)
    assert re.search(r"ask\(n=9\) was not measured: process .* ended without warning", run.text)
    assert "without warning in the call with n=9" in message_of(run.tests["test_largest"])


def test_a_long_search_shows_its_progress(suite, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    suite.write("""
        def test_it(gpumem):
            gpumem.search(lambda n: alloc(n), "8 MiB", runs=5, n=range(2, 10))
    """)
    run = suite.run()
    assert "gpumem: search, run 2 of 5, up to 25% so far" in run.text
    assert "gpumem: search found a breach, run 3" in run.text


def tried(space, runs, seed=0, score=lambda place: 0):
    scores = {}
    for place in itertools.islice(plan.places(list(space.axes.values()), scores, seed), runs):
        assert place not in scores
        scores[place] = score(place)
    return scores


@pytest.mark.parametrize("seed", range(5))
def test_a_small_space_is_tried_whole(seed):
    lengths = random.Random(seed).choices(range(1, 8), k=3)
    space = Space({f"x{i}": range(n) for i, n in enumerate(lengths)}, seed)
    assert set(tried(space, 400, seed)) == set(itertools.product(*map(range, lengths)))


def test_every_three_ends_meet_among_eight_ranges():
    places = tried(Space({f"x{i}": range(1000) for i in range(8)}, 0), 200)
    for axes in itertools.combinations(range(8), 3):
        seen = {tuple(place[axis] for axis in axes) for place in places}
        assert seen >= set(itertools.product([0, 999], repeat=3))


def test_it_climbs_to_a_peak_that_needs_every_argument():
    top = (2, 0, 3, 1, 2, 1, 0, 3)
    space = Space({f"x{i}": list("abcd") for i in range(8)}, 0)
    assert top in tried(space, 100, score=lambda place: sum(map(int.__eq__, place, top)))


def test_a_strategy_gives_its_simplest_value_first_and_both_ends():
    [axis] = Space({"n": st.integers(-5000, 300)}, 0).axes.values()
    assert [axis.values[index] for index in axis.landmarks] == [0, 300, -5000]


def test_shrinking_reaches_a_value_that_was_drawn_before_the_breach():
    words, breaking = st.lists(st.text(max_size=3), max_size=4), []
    values, _ = strategies.sample("stop", words, 0)
    assert ["", ""] in values
    strategies.shrink(words, 0, values[-1], lambda v: len(v) > 1 and not breaking.append(v))
    assert breaking[-1] == ["", ""]
