"""Run any command on simulated GPUs."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from collections.abc import Sequence

from pytest_gpumem import startup
from pytest_gpumem.simulator import environment, native
from pytest_gpumem.simulator.errors import SimulatorError
from pytest_gpumem.simulator.simulation import NOTES_HOOK, activate
from pytest_gpumem.simulator.values import events


def exec_simulated(spec: str, command: Sequence[str], *, value_limit: int | None = None) -> int:
    """Run `command` on "GPU[:N]" and return its exit status, as a shell would report it.

    Python programs get CUDA and NVML. Others get NVML alone, since nothing would compute their
    kernels' results. This process stays, because it holds the cards' shared ledger open.
    """
    import subprocess

    if not command:
        raise SimulatorError("There is no command to run. Give one after `--`.")
    activate(spec, value_limit=value_limit)
    startup.run_in_children(NOTES_HOOK)
    environment.put_on_library_path(native.folder() / "nvml")
    try:
        child = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        raise SimulatorError(f"Cannot run {command[0]!r}: {error.strerror}.") from None

    def forward(number: int, _frame: object) -> None:
        # A terminal sends Ctrl-C to its whole foreground group, the child included.
        if number != signal.SIGINT or not _in_foreground():
            child.send_signal(number)

    forwarded = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    before = {number: signal.signal(number, forward) for number in forwarded}
    try:
        status = child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def announce_notes_at_exit() -> None:
    """Run as a Python child starts: a script has no test result to carry the simulator's notes."""

    def announce() -> None:
        for note in events.since(start).notes:
            print(f"pytest-gpumem simulate: {note}", file=sys.stderr)

    start = events.checkpoint()
    atexit.register(announce)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
