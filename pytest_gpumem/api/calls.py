"""Calling the functions that a test hands to the fixture."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import pytest


def call(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Run `fn` and drop its result. A generator or coroutine would pass every check unrun."""
    __tracebackhide__ = True
    result = fn(*args, **kwargs)
    if inspect.isgenerator(result):
        kind, remedy = "generator", "list(fn())"
    elif inspect.iscoroutine(result):
        kind, remedy = "coroutine", "asyncio.run(fn())"
        result.close()
    elif inspect.isasyncgen(result):
        kind, remedy = "asynchronous generator", "asyncio.run(consume(fn()))"
    else:
        return
    raise pytest.UsageError(
        f"gpumem: the function returned a {kind}, so its work never ran; "
        f"pass one that finishes it, such as `lambda: {remedy}`"
    )
