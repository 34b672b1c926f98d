"""What is charged to a test, and what to a wider fixture."""

import pytest
from support import MiB, figures


def test_function_fixtures_classes_unittest_and_threads_count(suite):
    suite.write("""
        import threading, unittest

        pytestmark = pytest.mark.gpumem

        @pytest.fixture
        def batch():
            yield alloc(2)
            alloc(5)

        def test_fixture(batch):
            alloc(1)

        class TestPlain:
            def setup_method(self):
                self.batch = alloc(2)

            def test_it(self):
                alloc(1)

        class Case(unittest.TestCase):
            def setUp(self):
                self.batch = alloc(2)

            def test_it(self):
                with pytest_gpumem.current().phase("work") as work:
                    alloc(1)
                self.assertEqual(work.peak, MiB)

        def test_thread():
            thread = threading.Thread(target=lambda: KEPT.append(alloc(3)))
            thread.start()
            thread.join()
    """)
    run = suite.run()
    run.assert_outcomes(passed=4)
    assert {name: figures(test, "peak", "residual") for name, test in run.tests.items()} == {
        "test_fixture": (7, 0),
        "TestPlain::test_it": (3, 0),
        "Case::test_it": (3, 0),
        "test_thread": (3, 3),
    }


def test_wider_fixtures_are_charged_to_themselves(suite):
    suite.write("""
        import unittest

        @pytest.fixture(scope="module", params=[8, 16])
        def model(request):
            alloc(32)
            cycle = [alloc(request.param)]
            cycle.append(cycle)
            yield cycle
            alloc(64)

        @pytest.fixture(scope="session")
        def late():
            return alloc(4)

        def test_unmarked(model):
            pass

        @pytest.mark.gpumem
        def test_leak(model, tmp_path_factory):
            KEPT.append(alloc(1))

        @pytest.mark.parametrize("n", [1, 2])
        def test_late(n, gpumem, request):
            held = alloc(1)
            with gpumem.phase("ask"):
                request.getfixturevalue("late")

        @pytest.mark.gpumem
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                cls.model = alloc(6)

            def test_it(self):
                alloc(1)
    """)
    run = suite.run("-v")
    seen = {
        name: (figures(test), [figures(f, "peak", "residual") for f in test["fixtures"]])
        for name, test in run.tests.items()
    }
    assert seen == {
        "test_leak[8]": ((1, 1, 0), [(32, 8), (64, 0)]),
        "test_leak[16]": ((1, 1, 0), [(32, 16), (64, 0)]),
        "test_late[1]": ((1, 0, 0), [(4, 4)]),
        "test_late[2]": ((1, 0, 0), [(4, 4)]),
        "Case::test_it": ((1, 0, 0), [(6, 6)]),
    }
    assert run.text.count("fixture late") == 1


def test_a_new_parameter_replaces_a_fixture_at_no_cost_to_the_test(suite):
    suite.write("""
        @pytest.fixture(scope="module", params=[8, 16])
        def model(request):
            alloc(64)
            cycle = [alloc(request.param)]
            cycle.append(cycle)
            return cycle

        @pytest.fixture(scope="module")
        def server(model):
            yield model
            alloc(64)

        @pytest.mark.gpumem
        def test_it(server):
            KEPT.append(alloc(1))
    """)
    assert [(*figures(t), t["notes"]) for t in suite.run().tests.values()] == [(1, 1, 0, [])] * 2


def test_an_overridden_wide_fixture_keeps_its_row(suite):
    suite.write("@pytest.fixture(scope='session')\ndef model(): return alloc(8)", "conftest.py")
    suite.write("""
        @pytest.fixture
        def model(model):
            return model[:1]

        def test_it(model, gpumem):
            pass
    """)
    [row] = suite.run().tests["test_it"]["fixtures"]
    assert (row["name"], row["peak"]) == ("model", 8 * MiB)


@pytest.mark.parametrize("first", ["test_marked", "test_other", "test_unmarked"])
def test_a_fixture_behind_a_wide_ones_getfixturevalue_has_a_row_in_any_order(suite, first):
    suite.write("""
        @pytest.fixture(scope="session")
        def tables():
            return alloc(1)

        @pytest.fixture(scope="session")
        def llama(tables):
            return alloc(10)

        @pytest.fixture(scope="session", params=["llama"])
        def net(request):
            return request.getfixturevalue(request.param)

        def test_marked(net, gpumem): pass
        def test_other(llama, net): pass
        def test_unmarked(net): pass
    """)
    run = suite.run(*dict.fromkeys([f"test_it.py::{first}", "test_it.py::test_marked"]))
    rows = {row["name"]: row["peak"] for row in run.tests["test_marked[llama]"]["fixtures"]}
    assert rows == {"llama": 10 * MiB, "tables": MiB}
