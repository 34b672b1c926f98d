"""What tracking leaves in this process and in a child."""

import os
import pickle
import socket
import subprocess
import sys
import threading

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.measure.children import hook, naming, wire
from pytest_gpumem.measure.children.tracker import ChildTracker


@pytest.fixture
def tracker():
    tracker = ChildTracker()
    tracker.start()
    yield tracker
    tracker.close()


def test_a_session_undoes_what_it_changed(suite):
    suite.write("""
        import os

        @pytest.mark.gpumem
        def test_it():
            assert "PYTEST_GPUMEM_PARENTS" in os.environ
    """)

    def state():
        ours = {k: v for k, v in os.environ.items() if k.startswith(("PYTEST_GPUMEM", "PYTHON"))}
        watchers = [thread for thread in threading.enumerate() if thread.name == "pytest-gpumem"]
        return ours, os.kill, os._exit, watchers

    before = state()
    suite.run().assert_outcomes(passed=1)
    assert state() == before


def test_a_child_without_torch_imports_next_to_nothing(tracker):
    def modules(environ):
        command = [sys.executable, "-c", "import sys; print(*sys.modules)"]
        return set(subprocess.check_output(command, env=environ, text=True).split())

    tracked = simulator.without_simulation(os.environ)
    plain = {k: v for k, v in tracked.items() if not k.startswith(("PYTEST_GPUMEM", "PYTHONPATH"))}
    added = modules(tracked) - modules(plain)
    assert "pytest_gpumem.measure.children.hook" in added
    light = {"__future__", "atexit", "importlib", "pytest_gpumem", "sitecustomize", "warnings"}
    assert {name.partition(".")[0] for name in added} <= light


def test_a_shell_may_add_to_pythonpath(tracker):
    check = f"import sys; assert '{hook.__name__}' in sys.modules"
    command = f'PYTHONPATH=src:$PYTHONPATH {sys.executable} -c "{check}"'
    assert subprocess.run(command, shell=True).returncode == 0


def test_a_message_may_arrive_in_any_pieces():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel = wire.Channel(ours)
        received = []
        for piece in (b'{"a"', b": 1", b'}\n{"b": 2}\n{"c', b'": 3}', b"\n", b'{"cut short'):
            theirs.sendall(piece)
            received.append(channel.receive())
    assert received == [[], [], [{"a": 1}, {"b": 2}], [], [{"c": 3}], []]


def test_wrapped_calls_behave_as_they_did(tracker):
    class Keeper:
        kill = os.kill

    Keeper().kill(os.getpid(), 0)
    assert pickle.loads(pickle.dumps(os._exit)) is os._exit
    with pytest.raises(TypeError):
        os.kill("this", 15)
    with pytest.raises(FileNotFoundError):
        os.execv("/no/such/program", ["program"])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/usr/bin/python3.11 -u -W ignore app/serve.py --key=secret", "python3.11 serve.py"),
        ("python -m vllm.entrypoints.api --key=secret", "python -m vllm.entrypoints.api"),
        ("python -csecret", "python -c"),
        ("./llama-server secret", "llama-server"),
        ("", "?"),
    ],
)
def test_a_name_gives_no_argument_away(command, name):
    assert naming.describe(command.split(), {}) == name
