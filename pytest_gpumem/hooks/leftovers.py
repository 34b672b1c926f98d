"""What pytest and its plugins keep of a finished test, and would pass for the test's own leak."""

from __future__ import annotations

import contextlib
import traceback
from types import TracebackType

import pytest

from pytest_gpumem.hooks.wide_fixtures import fixtures_of
from pytest_gpumem.measure.tracebacks import drop_last_traceback


def release(item: pytest.Item, tracebacks: list[TracebackType]) -> None:
    """Let go of a test that has been reported on and torn down."""
    drop_last_traceback()
    while tracebacks:
        _clear_locals(tracebacks.pop())
    arguments = getattr(item, "funcargs", None) or {}
    for name, fixturedef in fixtures_of(item).items():
        if fixturedef.cached_result is None:
            arguments.pop(name, None)
    # pytest drops a unittest instance by itself, but keeps a plain class's for the whole session.
    owner, method = getattr(item, "cls", None), getattr(item, "_obj", None)
    if owner and isinstance(getattr(method, "__self__", None), owner):
        vars(item).pop("_instance", None)
        vars(item)["_obj"] = None


def _clear_locals(head: TracebackType) -> None:
    """Other plugins, pytest-rerunfailures for one, hold on to the exception."""
    for frame, _ in traceback.walk_tb(head):
        with contextlib.suppress(RuntimeError):  # still running
            frame.clear()
            frame.f_locals  # noqa: B018 - before Python 3.13, refreshes the copy that pytest made
