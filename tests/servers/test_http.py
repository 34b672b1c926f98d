"""Starting and ending a server, with a few lines in place of an engine."""

import os
import socket
import subprocess
import sys
import time
import urllib.error

import psutil
import pytest

from pytest_gpumem.servers import ServerError, http, processes

LAUNCHER = """
import json, os, subprocess, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pytest_gpumem.servers import http

folder, arguments = http.arguments_from_parent()
worker = subprocess.Popen(["sleep", "100"])
(folder / "pids").write_text(f"{os.getpid()} {worker.pid}")
print("(worker pid=1) ValueError: the cause, for", arguments.get("api_key"), *range(50), sep=" ")
print(*range(49), [49], "    ^^^", sep="\\n")
if arguments.get("start") == "dies":
    sys.exit(3)
if arguments.get("start") == "hangs":
    time.sleep(100)

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, "text/plain", "well")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/die":
            os._exit(4)
        seen = {"body": body, "key": self.headers["Authorization"]}
        self.answer(body.get("status", 200), "application/json", json.dumps(seen))

    def answer(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

HTTPServer((arguments["host"], arguments["port"]), Handler).serve_forever()
"""
PARENT = """
import pathlib, sys, time
from pytest_gpumem.servers import http

with http.serving(http.Server, "launcher", pathlib.Path(), {"served_model_name": "m"}, {}, 60):
    print("ready", flush=True)
    time.sleep(100)
"""


class Toy(http.Server):
    engine = "toy"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 1)

    def serve(timeout=60, **arguments):
        arguments = {"served_model_name": "m", **arguments}
        return http.serving(Toy, "launcher", tmp_path, arguments, {}, timeout)

    return serve


def survivors(folder):
    pids = filter(psutil.pid_exists, map(int, (folder / "pids").read_text().split()))
    return processes._survivors(list(map(psutil.Process, pids)))


def test_it_answers_past_a_proxy_and_leaves_no_process(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.delenv("no_proxy", raising=False)
    with serve(api_key="k3y") as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.post("v1/x", path="é") == {"body": {"path": "é"}, "key": "Bearer k3y"}
        assert server.get("/health") == "well"
    assert not survivors(tmp_path)
    with pytest.raises(ServerError, match="has ended"):
        server.get("/health")


@pytest.mark.parametrize(
    ("start", "timeout", "said"), [("dies", 60, "status 3"), ("hangs", 5, "start_timeout")]
)
def test_one_that_does_not_come_up_gives_its_log_and_leaves_no_process(
    serve, tmp_path, start, timeout, said
):
    with (
        pytest.raises(ServerError, match=said) as raised,
        serve(timeout, start=start, api_key="k3y"),
    ):
        pass
    assert "ValueError: the cause, for ***" in str(raised.value)
    assert str(raised.value).endswith("| 48\n  | [49]")
    assert not survivors(tmp_path)


@pytest.mark.parametrize(("status", "has_log"), [(400, False), (500, True)])
def test_a_refusal_gives_the_answer(serve, status, has_log):
    with serve() as server, pytest.raises(ServerError, match=f'"status": {status}') as raised:
        server.post("/", status=status)
    assert ("the cause" in str(raised.value)) == has_log


@pytest.mark.parametrize("then", [None, urllib.error.URLError("another client's")])
def test_a_death_that_the_test_missed_or_cannot_explain_is_told(serve, tmp_path, then):
    def use(server):
        with pytest.raises(ServerError, match="the cause"):
            server.post("/die")
        server._process.wait()
        if then:
            raise then

    with pytest.raises(ServerError, match="ended early, with status 4"), serve() as server:
        use(server)
    assert not survivors(tmp_path)


def test_it_ends_when_pytest_is_killed(serve, tmp_path):
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline()
        parent.kill()
    deadline = time.monotonic() + 30
    while survivors(tmp_path):
        assert time.monotonic() < deadline


def test_bad_arguments_start_nothing(serve, tmp_path):
    with pytest.raises(ValueError, match=r"127\.0\.0\.1 only"), serve(host="0.0.0.0"):
        pass
    with pytest.raises(ValueError, match="start_timeout"), serve("2s"):
        pass
    with pytest.raises(TypeError, match="plain data"), serve(hook=os.getpid):
        pass
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(OSError, match="in use"),
        serve(port=taken.getsockname()[1]),
    ):
        pass
    assert not (tmp_path / "pids").exists()
