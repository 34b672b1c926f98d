"""The first process of a server: vLLM's own command, with one more route for its report."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_gpumem.servers import http
from pytest_gpumem.servers.internals import VLLM
from pytest_gpumem.servers.vllm import speed, worker
from pytest_gpumem.servers.vllm.server import REPORT


@dataclass
class ReportRoute:
    """ASGI middleware, which passes on every other request untouched."""

    app: Any

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        answer = self.app
        if scope.get("path") == REPORT:
            engine = VLLM.read(scope["app"], "state.engine_client")
            ranks = await engine.collective_rpc(worker.METHOD)
            report = {"tokens": worker.kv_cache_tokens(engine), "ranks": ranks}
            answer = VLLM.find("starlette.responses.JSONResponse")(report)
        await answer(scope, receive, send)


def command_line(arguments: Mapping[str, Any], known_options: set[str]) -> Iterator[str]:
    for name, value in arguments.items():
        option = "--" + name.replace("_", "-")
        if value is True:
            yield option
        elif value is False:
            # One that has no opposite is off unless given. vLLM refuses one that it does not know.
            opposite = "--no" + option[1:]
            yield from [opposite] * (opposite in known_options or option not in known_options)
        elif name == "middleware":
            yield from (f"{option}={each}" for each in value)
        elif isinstance(value, list):
            yield from [option, *map(_as_word, value)] * bool(value)
        elif value is not None:
            yield from (option, _as_word(value))


def _as_word(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)


def main() -> None:
    _, arguments = http.arguments_from_parent()
    theirs = arguments.get("middleware") or []
    theirs = [theirs] if isinstance(theirs, str) else theirs
    arguments["middleware"] = [*theirs, f"{__package__}.launcher.ReportRoute"]
    with speed.importing():
        worker.prepare_process()
        vllm_command = VLLM.find("vllm.entrypoints.cli.main.main")
        parser = VLLM.find("vllm.utils.argparse_utils.FlexibleArgumentParser")()
        VLLM.find("vllm.entrypoints.cli.serve.make_arg_parser")(parser)
        worker.check_layout()
    options = set(parser._option_string_actions)
    sys.argv = ["vllm", "serve", arguments.pop("model"), *command_line(arguments, options)]
    with speed.older_objects_frozen():
        vllm_command()


if __name__ == "__main__":
    main()
