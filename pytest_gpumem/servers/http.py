"""A server in processes of its own, which answers HTTP on loopback."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any, Final, TypeVar

from pytest_gpumem.data.secrets import without_secrets
from pytest_gpumem.servers import processes

HOST: Final = "127.0.0.1"
START_TIMEOUT: Final = 900

_REQUEST_TIMEOUT = 600
_LAST_LINES = 20
_EARLIER_ERRORS = 4
_LONGEST_LINE = 500
_NAMES_AN_ERROR = re.compile(r"(^|[\])] )[\w.]+(Error|Exception): |: error: ")
_IS_NOISE = re.compile(r"GET /health |^(.*\.py:\d+\])?[\s^~]*$")

_Server = TypeVar("_Server", bound="Server")


class ServerError(RuntimeError):
    """A server did not start, has died, or has refused a request."""


class Server:
    """A running server. Any HTTP client can use its `url`."""

    engine: str

    def __init__(
        self, process: subprocess.Popen[bytes], folder: Path, arguments: Mapping[str, Any]
    ) -> None:
        self.url = f"http://{HOST}:{arguments['port']}"
        """Without a slash at its end."""
        self.model = _first(arguments["served_model_name"])
        """The name that requests give for the model."""
        self.pid = process.pid
        self.is_open = True
        self._process, self._folder = process, folder
        self._api_key = _first(arguments.get("api_key"))

    @property
    def log(self) -> str:
        """All that its processes have printed."""
        return (self._folder / "server.log").read_text("utf-8", "replace")

    def post(self, path: str, /, **body: Any) -> Any:
        """Send `body` as JSON, and return the answer: parsed if it is JSON, and else its text."""
        return self._ask(path, json.dumps(body).encode())

    def get(self, path: str, /) -> Any:
        """As `post`."""
        return self._ask(path, None)

    def _ask(self, path: str, data: bytes | None) -> Any:
        __tracebackhide__ = True
        if not self.is_open:
            raise ServerError(f"this {self.engine} server has ended with its with block")
        try:
            return self._request(path, data, _REQUEST_TIMEOUT)
        except urllib.error.HTTPError as error:
            with error:
                text = f"answered {path} with {error.code}: {error.read().decode(errors='replace')}"
            raise self._error(text, with_log=error.code >= 500) from None
        except (OSError, HTTPException) as error:
            raise self._error(f"did not answer {path}: {error}") from None

    def _request(self, path: str, data: bytes | None, timeout: float) -> Any:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        request = urllib.request.Request(f"{self.url}/{path.lstrip('/')}", data, headers)
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=timeout) as answer:
            text = answer.read().decode()
            is_json = answer.headers.get_content_type() == "application/json"
        return json.loads(text) if is_json else text

    def _wait_until_ready(self, timeout: float) -> None:
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        while self._process.poll() is None:
            with contextlib.suppress(OSError, HTTPException):
                self._request("/health", None, timeout=5)
                return
            if time.monotonic() > deadline:
                raise self._error(f"was not ready after {timeout:g} s; start_timeout sets that")
            time.sleep(0.25)
        raise self._error(f"ended with status {self._process.returncode} before it was ready")

    def _error(self, what: str, with_log: bool = True) -> ServerError:
        text = f"the {self.engine} server {what}"
        if with_log:
            text += f"\nThe end of its log:\n{_end_of(self.log) or '  (it has printed nothing)'}"
        return ServerError(text.replace(self._api_key, "***") if self._api_key else text)


@contextlib.contextmanager
def serving(
    kind: type[_Server],
    launcher: str,
    folder: Path,
    arguments: Mapping[str, Any],
    variables: Mapping[str, str],
    timeout: float,
) -> Iterator[_Server]:
    """Run the module `launcher`, which calls `arguments_from_parent`, until the block ends."""
    __tracebackhide__ = True
    if arguments.get("host", HOST) not in (HOST, "localhost"):
        raise ValueError(f"host={arguments['host']!r}: a test's server listens on {HOST} only")
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"start_timeout must be a number of seconds above 0, not {timeout!r}")
    arguments = {**arguments, "host": HOST, "port": _free_port(arguments.get("port") or 0)}
    message = json.dumps(arguments, default=_as_text).encode() + b"\n"
    with (folder / "server.log").open("wb") as log:
        # In a session of its own, whatever the engine kills as it ends or fails is its own.
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", launcher, folder],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **variables},
            start_new_session=True,
        )
    server = kind(process, folder, arguments)
    with process:
        try:
            assert process.stdin
            process.stdin.write(message)
            process.stdin.flush()
            server._wait_until_ready(timeout)
            try:
                yield server
            except ServerError:
                raise
            except Exception as error:  # another client's error would not say why
                if process.poll() is None:
                    raise
                raise server._error(f"ended early, with status {process.returncode}") from error
            if process.poll() is not None:
                raise server._error(f"ended early, with status {process.returncode}")
        finally:
            server.is_open = False
            processes.end_session(process.pid)


def arguments_from_parent() -> tuple[Path, dict[str, Any]]:
    """In a launcher: its folder and arguments. From now on its session ends if the parent does."""
    arguments = json.loads(sys.stdin.buffer.readline())
    pipe = os.dup(0)

    def end_with_parent() -> None:
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    return Path(sys.argv[1]), arguments


def _free_port(wanted: int) -> int:
    """Another server's answer on a port that is taken would pass for this one's."""
    with socket.create_server((HOST, wanted)) as listener:
        return int(listener.getsockname()[1])


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) else value


def _as_text(value: object) -> str:
    if isinstance(value, os.PathLike) or type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    raise TypeError(f"a server's arguments must be plain data, such as a dict, and not {value!r}")


def _end_of(log: str) -> str:
    """The cause is often a worker's error, which the tracebacks of its parents have pushed up."""
    lines = [line[:_LONGEST_LINE] for line in log.splitlines() if not _IS_NOISE.search(line)]
    errors = list(filter(_NAMES_AN_ERROR.search, lines[:-_LAST_LINES]))[-_EARLIER_ERRORS:]
    shown = [*errors, *["..."] * bool(errors), *lines[-_LAST_LINES:]]
    return "\n".join(f"  | {without_secrets(line)}" for line in shown)
