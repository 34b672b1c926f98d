import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def fork_server(bare_environ):
    """Here `fresh_process` tests get four cards, and can import ranks.py."""
    command = [sys.executable, str(HERE.with_name("fork_server.py")), "h100-80gb:4"]
    path = os.pathsep.join(filter(None, [str(HERE.parents[1]), bare_environ.get("PYTHONPATH")]))
    environ = bare_environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environ, text=True, **pipes) as server:
        yield server
