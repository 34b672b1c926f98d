"""Makes the plugin's garbage collections cheap, and leaves the program's own as they were.

A full collection walks every object that imports have made: 0.3 s with transformers. So during a
test the older objects are set aside with `gc.freeze()`, and a boundary walks only the test's own.
They are brought back before any call of the program's that would show the difference.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pytest_gpumem.startup import patches

# Python 3.12 freezes a few hundred objects by itself.
_FROZEN_BY_PYTHON = 2000
# A test with thousands of phases would otherwise walk all that it has made at each one.
_COLLECTIONS_BEFORE_SETTING_ASIDE = 32


class _Real:
    collect, freeze, unfreeze = gc.collect, gc.freeze, gc.unfreeze
    get_objects, get_referrers, get_freeze_count = (
        gc.get_objects,
        gc.get_referrers,
        gc.get_freeze_count,
    )
    isenabled, enable, disable = gc.isenabled, gc.enable, gc.disable


@patches.MEASURING.once
def instance() -> Collector:
    return Collector()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The plugin's own short-lived objects must not set off a collection."""
    was_enabled = _Real.isenabled()
    _Real.disable()
    try:
        yield
    finally:
        if was_enabled:
            _Real.enable()


def collect(generation: int = 2) -> None:
    """Collect without losing a timeout or a Ctrl-C.

    A signal's handler runs at the next line of Python. After a long collection that is in a
    callback or a finalizer, where Python would print the handler's exception and drop it.
    """
    callbacks, report, interruptions = gc.callbacks[:], sys.unraisablehook, []

    def keep_interruption(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, Exception):
            report(unraisable)
        else:
            interruptions.append(unraisable.exc_value)

    try:
        gc.callbacks.clear()
        sys.unraisablehook = keep_interruption
        _Real.collect(generation)
    finally:
        sys.unraisablehook = report
        gc.callbacks[:0] = [each for each in callbacks if each not in gc.callbacks]
    if interruptions:
        raise interruptions[0]


class Collector:
    def __init__(self) -> None:
        self.epoch = 0
        """Moves on when objects that may hold a test's memory are set aside."""
        self._after_full_collection: Callable[[], None] = lambda: None
        self._tests: list[Callable[[], bool]] = []  # whether each holds memory; sessions can nest
        self._aside = False
        self._frozen_by_program = _Real.get_freeze_count() > _FROZEN_BY_PYTHON
        self._collections = 0
        self._aged = 0  # objects that have grown old since the last full collection
        self._old_objects: int | None = None
        self._patched = False

    @property
    def is_cheap(self) -> bool:
        return self._aside or self._frozen_by_program

    def tell_of_full_collections(self, callback: Callable[[], None]) -> None:
        """Call it after each one that the program has asked for."""
        self._after_full_collection = callback
        self._patch()

    def begin(self, holds_memory: Callable[[], bool]) -> None:
        """A test begins. Each starts from the same counts, so that its collections come alike."""
        if _Real.isenabled():
            collect(self._generation_due())
        self._tests.append(holds_memory)
        self._collections = 0
        self._set_aside()

    def end(self) -> None:
        if self._aside:
            self._aged += len(_Real.get_objects(2))
        self._tests[-1:] = []
        self._bring_back()

    def collect_recent(self) -> None:
        """Collect among what the present test has made, or between tests among the youngest."""
        self._collections += 1
        collect(2 if self._tests else 1)

    def collect_all(self) -> bool:
        """Collect the rest, after `collect_recent`. False if that had left nothing out."""
        if self._tests and not self._aside:
            return False
        self._bring_back()
        collect()
        self._aged, self._old_objects = 0, None
        return True

    def before_section(self) -> None:
        if self._collections >= _COLLECTIONS_BEFORE_SETTING_ASIDE:
            self.set_aside_again()

    def set_aside_again(self) -> None:
        if not self._frozen_by_program:
            self._collections, self.epoch = 0, self.epoch + 1
            self._set_aside()

    def recent_objects(self) -> list[Any]:
        return _Real.get_objects()

    def _generation_due(self) -> int:
        """Setting objects aside resets Python's counts, so its rule for a full collection is kept
        here: when the old objects have grown by a quarter."""
        if self._aged < _FROZEN_BY_PYTHON or self._tests:
            return 1
        self._old_objects = self._old_objects or len(_Real.get_objects(2))
        if self._aged < self._old_objects // 4:
            return 1
        self._aged, self._old_objects = 0, None
        return 2

    def _set_aside(self) -> None:
        if not self._frozen_by_program:  # it would lose its own when ours are brought back
            self._aside = True
            _Real.freeze()

    def _bring_back(self) -> None:
        if self._aside:
            self._aside = False
            _Real.unfreeze()

    def _patch(self) -> None:
        if self._patched:
            return
        self._patched = True
        patches.MEASURING.on_undo(self._bring_back)
        names = "collect", "freeze", "unfreeze", "get_objects", "get_referrers", "get_freeze_count"
        originals = {name: getattr(gc, name) for name in names}
        wrappers = {name: self._wrapper(name, original) for name, original in originals.items()}
        patches.MEASURING.replace_everywhere(gc, wrappers)

    def _wrapper(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def with_every_object(*args: Any, **kwargs: Any) -> Any:
            if name == "collect" and (*args, *kwargs.values()) in ((0,), (1,)):
                return original(*args, **kwargs)
            self._bring_back()
            result = original(*args, **kwargs)
            if name == "get_referrers":
                return [referrer for referrer in result if referrer is not args]
            if name in ("freeze", "unfreeze"):
                self._frozen_by_program = name == "freeze"
            if name == "collect":
                self._after_full_collection()
                # Otherwise the objects that hold its memory would be set aside with the rest.
                if self._tests and not self._tests[-1]():
                    self._set_aside()
            return result

        return with_every_object


def _after_fork() -> None:
    """A fork runs no test, so nothing would bring its objects back."""
    if instance.cache_info().currsize:
        instance()._tests.clear()
        instance()._bring_back()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
