"""A sign of life from a long sweep."""

from __future__ import annotations

import contextlib
import time

import pytest

SECONDS_BETWEEN_LINES = 5


class Progress:
    """Prints a line now and then, and none for a test that is quick."""

    def __init__(self, config: pytest.Config) -> None:
        self._plugins = config.pluginmanager
        self._last_line = time.monotonic()

    def show(self, text: str) -> None:
        terminal = self._plugins.get_plugin("terminalreporter")
        if terminal is None or time.monotonic() - self._last_line < SECONDS_BETWEEN_LINES:
            return
        self._last_line = time.monotonic()
        capture = self._plugins.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            terminal.write_line(f"gpumem: {text}")
