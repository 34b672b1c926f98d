"""Children under baselines."""

import os

import pytest
from work import Worker, keep, matmul, run, spike

pytestmark = pytest.mark.gpumem(tolerance=0)

EXTRA = float(os.environ.get("EXTRA_MIB", "0"))


@pytest.fixture(scope="module")
def server():
    with Worker() as worker:
        worker.call(keep, 100)
        yield worker


def test_child():
    run(spike, 48 + EXTRA)


@pytest.mark.parametrize("turn", [1, 2])
def test_served(server, turn):
    server.call(matmul)
