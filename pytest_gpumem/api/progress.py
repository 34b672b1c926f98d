"""A sign of life from a long sweep or search."""

from __future__ import annotations

import contextlib

import pytest

from pytest_gpumem.measure.clock import now

SECONDS_BETWEEN_LINES = 5


class Progress:
    """Prints a line now and then, and none for a test that is quick."""

    def __init__(self, config: pytest.Config) -> None:
        self._plugins = config.pluginmanager
        self._last_line = now()

    def show(self, text: str) -> None:
        terminal = self._plugins.get_plugin("terminalreporter")
        if terminal is None or now() - self._last_line < SECONDS_BETWEEN_LINES:
            return
        self._last_line = now()
        capture = self._plugins.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            terminal.write_line(f"gpumem: {text}")
