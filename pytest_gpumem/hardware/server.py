"""Runs pytest on request, so that many runs share one import of torch.

    python -m pytest_gpumem.hardware.server [CARD]

Each line of input is a request, and each line of output is that run's exit status.
"""

from __future__ import annotations

import gc
import json
import multiprocessing
import os
import sys
from importlib import import_module

import pytest

from pytest_gpumem import simulator


def serve(card: str | None) -> None:
    # pytest and the driver write to descriptor 1, and the cases' children would read from 0.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    inherited = simulator.active()
    if spec := card or (inherited and inherited.spec):
        # Large tensors' values change no figure, and computing them would take most of the time.
        simulator.activate(spec, value_limit=0)
    import_module("torch")  # which does not start CUDA, so forks can
    gc.freeze()  # or each run's collections would walk all of torch's objects

    for line in requests:
        request = json.loads(line)
        run = _run_in_a_fork if request["fresh"] else pytest.main
        status = run(request["arguments"])
        sys.stdout.flush()
        print(int(status), file=answers, flush=True)


def _run_in_a_fork(arguments: list[str]) -> int:
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=lambda: sys.exit(int(pytest.main(arguments))))
    process.start()
    process.join()
    assert process.exitcode is not None
    return process.exitcode


if __name__ == "__main__":
    serve(sys.argv[1] if sys.argv[1:] else None)
