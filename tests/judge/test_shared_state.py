"""State that tests share gates alike in any order and selection, and hides no regression."""

import random

import pytest
from support import COMPLETE, STRICT, UPDATE, failed

ORDER = """
import os

def pytest_collection_modifyitems(items):
    if order := os.environ.get("ORDER"):
        by_name = {item.name: item for item in items}
        items[:] = [by_name[name] for name in order.split()]
"""

KINDS = """
    import functools, os

    pytestmark = [pytest.mark.gpumem, pytest.mark.parametrize("n", [1, 2])]

    def mlp():
        return torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(2)])

    def step(model):
        model(torch.ones(8, 1024, device="cuda")).sum().backward()

    @pytest.fixture(autouse=True)
    def planted(n):
        exec(os.environ.get("PLANTED", "") if n == 2 else "")

    @functools.cache
    def cached_model():
        return mlp().cuda()

    @functools.cache
    def staged_table():
        alloc(30)  # as transformers warms the allocator up
        table = torch.ones(MiB * 2, device="cuda").half()
        alloc(20)  # as an engine runs once before it serves
        return table

    @pytest.fixture(scope="module")
    def models():
        return {"accumulates": mlp().cuda(), "zeroed": mlp().cuda(), "on the cpu": mlp()}

    @pytest.fixture(scope="module")
    def optimizer():
        model = mlp().cuda()
        return model, torch.optim.Adam(model.parameters())

    def test_cached(n):
        with torch.no_grad():
            cached_model()(torch.ones(8, 1024, device="cuda"))

    def test_staged(n, gpumem):
        with gpumem.phase("load"):
            staged_table()
        alloc(1)

    def test_gradients_stay(n, models):
        step(models["accumulates"])

    def test_gradients_are_replaced(n, models):
        models["zeroed"].zero_grad()
        step(models["zeroed"])

    def test_moved(n, models):
        models["on the cpu"].cuda()

    def test_optimizer(n, optimizer):
        step(optimizer[0])
        optimizer[1].step()
        optimizer[1].zero_grad()
"""


@pytest.fixture
def gate(suite, monkeypatch, many_runs):
    suite.write(ORDER, "conftest.py", prelude="")

    def run(order, *options):
        monkeypatch.setenv("ORDER", " ".join(order))
        return suite.run(*options or [COMPLETE])

    return run


def test_each_kind_passes_in_any_order_and_hides_nothing_beside_it(suite, gate, monkeypatch):
    suite.write(KINDS)
    names = list(suite.run(UPDATE).tests)
    seconds = [name for name in names if name.endswith("[2]")]
    for order in (names, names[::-1], seconds):
        run = gate(order)
        assert (run.ret, failed(run)) == (0, set())
    assert (
        "built 8.01 MiB held by cached_model in test_it.py, which another's baseline accounts for"
        in run.tests["test_cached[2]"]["notes"]
    )

    # A leak of the very size of a shared weight, and then a larger peak.
    for planted in ("KEPT.append(alloc(4))", "alloc(50)"):
        monkeypatch.setenv("PLANTED", planted)
        for order in (names, names[::-1], seconds):
            assert failed(gate(order)) == set(seconds)


def test_workers_record_and_gate_it_alike(suite):
    suite.write(KINDS)
    assert suite.run(UPDATE, "-n", "2").ret == 0
    assert suite.run(COMPLETE).ret == suite.run(COMPLETE, "-k", "2").ret == 0


CACHE = """
    import functools

    @functools.cache
    def load(key):
        return alloc({size})

    {first}
    def test_first({fixture}):
        load("a")

    @pytest.mark.gpumem
    def test_second():
        load({key!r}), alloc(1)

    @pytest.fixture(scope="module")
    def loaded():
        return load("a")
"""


@pytest.mark.parametrize(
    ("first", "fixture"),
    [
        ("@pytest.mark.gpumem", ""),
        ("@pytest.mark.gpumem", "loaded"),
        ("@pytest.mark.gpumem(baseline=False)", ""),
        ("", ""),
    ],
    ids=["test", "fixture", "no baseline", "unmarked"],
)
def test_whoever_built_it_a_grown_cache_still_fails(suite, gate, first, fixture):
    def write(size=8, key="a"):
        suite.write(CACHE.format(first=first, fixture=fixture, size=size, key=key))

    write()
    suite.run(UPDATE)
    assert gate(["test_second"]).ret == gate(["test_second", "test_first"]).ret == 0
    write(size=12)
    assert failed(gate(["test_second"])) == {"test_second"}
    write(key="b")
    assert failed(gate(["test_first", "test_second"])) == {"test_second"}


def test_state_that_turns_out_not_to_be_shared_fails(suite, gate):
    for key in (0, 1):  # numbers too large to name a holder
        source = CACHE.format(first="@pytest.mark.gpumem", fixture="", size=8, key=(1 << 40) + key)
        suite.write(source.replace('"a"', "1 << 40"))
        run = gate(["test_second", "test_first"], STRICT) if key else suite.run(UPDATE)
    assert run.ret == 1
    assert "but test_it.py::test_second has left the same and its baseline does not" in run.text


def test_a_fixture_that_was_idle_when_recorded_may_build_it(suite, gate):
    suite.write(CACHE.format(first="@pytest.mark.gpumem", fixture="loaded", size=8, key="a"))
    gate(["test_second", "test_first"], UPDATE)
    assert gate(["test_first"]).ret == 0


@pytest.mark.parametrize(
    "load", ["torch.ones(8 * MiB, device='cuda').half()", "[alloc(11), alloc(15)][0]"]
)
def test_a_loaders_temporaries_hide_no_work_that_follows(suite, gate, load):
    source = """
        import functools

        load = functools.cache(lambda: {})

        def test_first(gpumem): load(), alloc(9)
        def test_second(gpumem): load(), alloc({})
    """
    suite.write(source.format(load, 2))
    suite.run(UPDATE)
    assert gate(["test_second"]).ret == 0
    suite.write(source.format(load, 4))
    assert failed(gate(["test_second"])) == {"test_second"}


def test_recording_a_test_alone_keeps_its_limit_for_when_it_inherits(suite, gate):
    source = """
        import functools

        load = functools.cache(lambda: (alloc(40), alloc(20))[1])

        def test_first(gpumem): load(), alloc(2)
        def test_second(gpumem): load(), alloc({})
    """
    suite.write(source.format(2))
    suite.run(UPDATE)
    gate(["test_second"], UPDATE)
    assert gate(["test_first", "test_second"]).ret == gate(["test_second"]).ret == 0
    suite.write(source.format(5))
    assert failed(gate(["test_first", "test_second"])) == {"test_second"}


def test_one_test_may_be_first_to_need_what_two_others_built(suite, gate):
    suite.write("""
        import functools

        model = functools.cache(lambda: alloc(5))
        table = functools.cache(lambda: alloc(8)[: 4 * MiB].clone())

        def test_model(gpumem): model()
        def test_table(gpumem): table()
        def test_both(gpumem): model(), table(), alloc(6)
    """)
    suite.run(UPDATE)
    assert gate(["test_both"]).ret == 0


@pytest.mark.parametrize("cache", ["functools.cache", "functools.lru_cache(4)", "in_a_closure"])
def test_a_caches_entries_are_told_apart_by_key(suite, gate, cache):
    source = """
        import functools

        def in_a_closure(build):
            built = dict()
            return lambda key: built[key] if key in built else built.setdefault(key, build(key))

        load = {}(lambda key: alloc(8))

        def test_first(gpumem): load("a")
        def test_second(gpumem): load({!r})
    """
    suite.write(source.format(cache, "a"))
    suite.run(UPDATE)
    assert gate(["test_second"]).ret == 0
    suite.write(source.format(cache, "b"))
    run = gate(["test_second"])
    assert failed(run) == {"test_second"}
    assert "8.00 MiB held by load('b')" in run.text or "held by load.built['b']" in run.text


def test_a_second_reference_does_not_make_it_other_state(suite, gate):
    suite.write("""
        import functools, types

        model = functools.cache(lambda: alloc(4))
        PIPELINE = functools.cache(lambda: types.SimpleNamespace(model=model()))
        LAST = None

        def test_direct(gpumem): model(), alloc(1)
        def test_pipeline(gpumem): PIPELINE(), alloc(1)

        def test_alias(gpumem):
            global LAST
            LAST = model()
            alloc(1)

        class TestClass:
            @classmethod
            def setup_class(cls): cls.model = model()
            def test_method(self, gpumem): alloc(1)
    """)
    names = ["test_direct", "test_pipeline", "test_alias", "test_method"]
    for recorded in (names, names[::-1]):
        gate(recorded, UPDATE)
        for order in (names, names[::-1], *([name] for name in names)):
            assert (recorded, order, gate(order).ret) == (recorded, order, 0)


def test_a_workspace_that_only_grows_passes_in_any_order(suite, gate):
    source = """
        class Engine:
            workspace = ()

        def run(mib):
            if len(Engine.workspace) < mib * MiB:
                Engine.workspace = ()
                Engine.workspace = alloc(mib)
            alloc(2)

        def test_small(gpumem): run({})
        def test_large(gpumem): run(16)
    """
    orders = ["test_small", "test_large"], ["test_large", "test_small"]
    for recorded in orders:
        suite.write(source.format(4))
        gate(recorded, UPDATE)
        for order in (*orders, ["test_small"], ["test_large"]):
            assert (order, gate(order).ret) == (order, 0)
        suite.write(source.format(20))
        assert failed(gate(["test_small"])) == {"test_small"}


def test_a_servers_lazy_state_is_shared_too(suite, gate):
    suite.write('''
        import subprocess, sys

        SERVER = """if True:
            import functools, sys, torch
            table = functools.cache(lambda: torch.empty(1 << 22, device="cuda"))
            torch.empty(1, device="cuda")
            for line in sys.stdin:
                print(len(table()) if line.strip() else 0, flush=True)
        """

        @pytest.fixture(scope="module")
        def request_to():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen([sys.executable, "-c", SERVER], text=True, **pipes) as server:
                def request(line):
                    print(line, file=server.stdin, flush=True)
                    server.stdout.readline()
                request("")
                yield request

        def test_first(request_to, gpumem): request_to("go")
        def test_second(request_to, gpumem): request_to("go")
    ''')
    suite.run(UPDATE)
    assert gate(["test_second", "test_first"]).ret == 0


def test_globals_of_one_name_in_two_modules_are_two_holders(suite, gate):
    source = """
        buffer = None

        def test_{}(gpumem):
            global buffer
            made = alloc({})
            buffer = made if {} else None
    """
    suite.write(source.format("step", 40, False), "test_a.py")
    suite.write(source.format("workspace", 50, True), "test_b.py")
    suite.run(UPDATE)
    suite.write(source.format("step", 40, True), "test_a.py")
    assert (
        failed(gate(["test_step", "test_workspace"]))
        == failed(gate(["test_step"]))
        == {"test_step"}
    )


@pytest.mark.parametrize("keys", [(1, 2), ((1, "a"), (2, "a")), (0.5, None), ("a", "b")], ids=str)
def test_an_entry_under_another_key_is_another_entry(suite, gate, keys):
    source = """
        TABLES = dict()

        def table(key):
            TABLES[key] = TABLES[key] if key in TABLES else alloc(8)

        def test_first(gpumem): table({!r})
        def test_second(gpumem): table({!r}), alloc(1)
    """
    suite.write(source.format(keys[0], keys[0]))
    suite.run(UPDATE)
    assert gate(["test_second"]).ret == 0
    suite.write(source.format(*keys))
    assert failed(gate(["test_second"])) == {"test_second"}


@pytest.mark.parametrize("towers", [1, 2], ids=["plain", "shared weights"])
def test_gradients_that_are_in_place_excuse_nothing(suite, gate, towers):
    source = """
        @pytest.fixture(scope="module")
        def net():
            return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8))).cuda()

        def step(net):
            sum(net(torch.ones(1, 512, device="cuda")).sum() for _ in range({})).backward()

        def test_first(gpumem, net): step(net)
        def test_second(gpumem, net): held = alloc({}); step(net)
    """
    suite.write(source.format(towers, 0))
    for name in ("test_second", "test_first"):
        gate([name], UPDATE)
    assert gate(["test_first", "test_second"]).ret == 0
    suite.write(source.format(towers, 3))
    assert failed(gate(["test_first", "test_second"])) == {"test_second"}


@pytest.mark.parametrize(
    ("first", "second"),
    [("use(1)", "use(1), KEPT.clear()"), ("KEPT.append(alloc(30))", "KEPT.clear()")],
    ids=["builds it when alone", "only frees it"],
)
def test_a_test_that_frees_anothers_state_passes_alone_unless_it_grew(suite, gate, first, second):
    source = f"""
        def use(mib):
            KEPT or KEPT.append(alloc(30))
            alloc(mib)

        def test_first(gpumem): {first}
        def test_second(gpumem): held = alloc({{}}); {second}
    """
    suite.write(source.format(2))
    gate(["test_first", "test_second"], UPDATE)
    assert gate(["test_second"]).ret == 0
    suite.write(source.format(10))
    assert failed(gate(["test_second"])) == {"test_second"}


@pytest.mark.parametrize(
    ("helper", "first", "second", "grown"),
    [
        ("while len(KEPT) < n: KEPT.append(alloc(10))", "use(1)", "use(2)", "use(3)"),
        (
            "KEPT or (KEPT.append(alloc(10)), alloc(30))",
            "use(1), alloc(80)",
            "use(1), alloc(1)",
            "use(1), alloc(20)",
        ),
        ("KEPT or KEPT.append(pin(8)); alloc(1)", "use(1)", "use(1)", "use(1), pin(4)"),
        ("KEPT or KEPT.append(pin(n)); alloc(1)", "use(8)", "use(8)", "use(16)"),
    ],
    ids=["list", "warm-up", "beside pinned", "pinned"],
)
def test_a_test_passes_alone_unless_it_grew(suite, gate, helper, first, second, grown):
    source = f"""
        def pin(mib): return torch.empty(mib * MiB, dtype=torch.uint8, pin_memory=True)
        def use(n):
            {helper}

        def test_cuda(): alloc(1)
        def test_first(gpumem): {first}
        def test_second(gpumem): {{}}
    """
    suite.write(source.format(second))
    suite.run(UPDATE)
    for order in (["test_second"], ["test_second", "test_first"]):
        assert (order, gate(["test_cuda", *order]).ret) == (order, 0)
    suite.write(source.format(grown))
    assert failed(gate(["test_cuda", "test_second"])) == {"test_second"}


DRAWN = """
    import functools, os

    PLANTED = os.environ.get("PLANTED", "").split()
    TABLES, POOL = {}, []

    def fill(count):
        POOL.extend(alloc(2) for _ in range(count - len(POOL)))

    @functools.cache
    def cached(name):
        return [alloc(2), alloc(2), alloc(name)]

    def lazy(mib):
        if mib not in TABLES:
            TABLES[mib] = alloc(mib)

    @pytest.fixture(scope="module")
    def engine():
        return {"cache": alloc(16), "spare": alloc(8)}

    @functools.cache
    def warmed_up(mib):
        weights = alloc(mib)
        alloc(mib * 5 + 0.25)
        return weights

    @functools.cache
    def pinned(mib):
        return torch.empty(mib * MiB, dtype=torch.uint8, pin_memory=True)

    def swap(engine, mib):
        del engine["cache"]
        engine["cache"] = alloc(mib)

    def planted(name, kind):
        return 2 * (PLANTED == [name, kind])
"""
STEPS = (
    "cached({0})",
    "lazy({0} + 2)",
    "swap(engine, {0} * 4)",
    "engine.pop('spare', None)",
    "KEPT.append(alloc(2)); KEPT.append(alloc({0}))",
    "alloc({0} * 3)",
    "warmed_up({0})",
)


def drawn_suite(draw):
    """Two tests always leak, since one list with one filler cannot be told from a lazy table. Nor
    can more of the same size from one of a list's own fillers, so theirs is another size."""
    source = DRAWN
    for number in range(7):
        steps = [
            step.format(draw.choice([2, 3])) for step in draw.sample(STEPS, draw.randint(1, 3))
        ]
        # A loader's temporaries can hide work that comes before it, so it comes first.
        steps.sort(key=lambda step: "warmed_up" not in step)
        steps += ["KEPT.append(alloc(2))", f"fill({number + 1})"] * (number < 2)
        body = "; ".join(steps)
        if number > 1 and "engine" not in body and "KEPT" not in body and draw.random() < 0.3:
            source += f"\n    def test_{number}(): {body}\n"
            continue
        source += f"""
    def test_{number}(gpumem, engine):
        held = alloc(planted("test_{number}", "peak"))
        with gpumem.phase("work"):
            {body}
        alloc(1), pinned({draw.choice([2, 4])})
        if leak := planted("test_{number}", "leak"):
            KEPT.append(alloc(leak + {0.5 * ("KEPT" in body)}))
"""
    return source


# The later seeds draw a test that inherits one of two holders, and one that borrows from its twin.
@pytest.mark.parametrize("seed", [*range(6), 25, 26, 29])
def test_drawn_suites_pass_unchanged_and_fail_one_regression(suite, gate, monkeypatch, seed):
    draw = random.Random(seed)
    suite.write(drawn_suite(draw))
    names = [f"test_{number}" for number in range(7)]
    recorded = gate(draw.sample(names, len(names)), UPDATE)
    measured = [name for name in names if name in recorded.tests]

    def selection(including):
        others = draw.sample([name for name in names if name != including], draw.randint(0, 6))
        return draw.sample([including, *others], len(others) + 1)

    for _ in range(6):
        order = selection(draw.choice(measured))
        assert (order, gate(order).ret) == (order, 0)
    for kind in ("peak", "leak") * 3:
        monkeypatch.setenv("PLANTED", f"{(culprit := draw.choice(measured))} {kind}")
        order = selection(culprit)
        assert (order, kind, failed(gate(order, STRICT))) == (order, kind, {culprit})
