"""Run code at the right moment: once a module is imported, or when a Python child starts.

Every Python child of a run imports this, so it stays small and uses the standard library alone.
"""

from __future__ import annotations

import importlib
import os
import sys

from pytest_gpumem.startup import patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, MutableMapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_HOOKS_VARIABLE = "PYTEST_GPUMEM_STARTUP"
_SITE_FOLDER = os.path.join(os.path.dirname(__file__), "site")  # noqa: PTH118, PTH120
_ARGUMENTS_BEFORE_ENV = 10  # of subprocess.Popen


note_sources: list[Callable[[bool], Iterable[str]]] = []
"""Each gives what is new to say of this process's figures, for the test that started it."""


def take_notes(with_places: bool) -> list[str]:
    return [note for source in note_sources for note in source(with_places)]


def when_imported(
    name: str,
    callback: Callable[[], None],
    until: patches.Patch | None = None,
    within: Callable[[Callable[[], None]], None] = lambda load: load(),
) -> None:
    """Call `callback` once the module `name` has been imported, or now if it has been.

    The wait ends when the patch `until` is undone. `within` runs the import and the callback.
    """
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, watcher := _ImportWatcher(name, callback, within))
        if until:
            until.on_undo(watcher.stop)


def run_in_children(hook: str) -> None:
    """Make every Python process started from now on call `hook`, a "module:function", first."""
    _append(_HOOKS_VARIABLE, hook, ",")
    os.environ["PYTHONPATH"] = _site_first(os.environ)
    _guard_subprocesses()


def withdraw_from_children(hook: str, environ: MutableMapping[str, str] = os.environ) -> None:
    """Undo `run_in_children` in `environ`."""
    if not _remove(environ, _HOOKS_VARIABLE, hook, ","):
        _remove(environ, "PYTHONPATH", _SITE_FOLDER, os.pathsep)
        if environ is os.environ:
            patches.CHILD_STARTUP.undo()


def run_hooks() -> None:
    _guard_subprocesses()
    for hook in _entries(os.environ, _HOOKS_VARIABLE, ","):
        module, _, function = hook.partition(":")
        getattr(importlib.import_module(module), function)()


def _site_first(environ: MutableMapping[str, str]) -> str:
    theirs = [f for f in _entries(environ, "PYTHONPATH", os.pathsep) if f != _SITE_FOLDER]
    return os.pathsep.join([_SITE_FOLDER, *theirs])


def _guard_subprocesses() -> None:
    if not patches.CHILD_STARTUP.applied:
        when_imported("subprocess", _keep_site_folder, until=patches.CHILD_STARTUP)


def _keep_site_folder() -> None:
    """Tests often give a child a PYTHONPATH of its own, which would lose it the hooks."""
    import functools
    import subprocess

    original: Any = subprocess.Popen.__init__

    @functools.wraps(original)
    def init(self: object, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("env")
        environ = os.environ if given is None else given
        all_text = hasattr(environ, "keys") and all(type(name) is str for name in environ)
        if all_text and _HOOKS_VARIABLE in environ and len(args) <= _ARGUMENTS_BEFORE_ENV:
            theirs = os.fsdecode(environ.get("PYTHONPATH", ""))
            if (folders := _site_first({"PYTHONPATH": theirs})) != theirs:
                kwargs["env"] = {**environ, "PYTHONPATH": folders}
        original(self, *args, **kwargs)

    patches.CHILD_STARTUP.replace(subprocess.Popen, "__init__", init)


def _entries(environ: MutableMapping[str, str], variable: str, separator: str) -> list[str]:
    return environ[variable].split(separator) if environ.get(variable) else []


def _append(variable: str, entry: str, separator: str) -> None:
    entries = _entries(os.environ, variable, separator)
    if entry not in entries:
        os.environ[variable] = separator.join([*entries, entry])


def _remove(
    environ: MutableMapping[str, str], variable: str, entry: str, separator: str
) -> list[str]:
    """Drop `entry` from a list held in `variable`, and return what is left."""
    rest = [other for other in _entries(environ, variable, separator) if other != entry]
    if rest:
        environ[variable] = separator.join(rest)
    else:
        environ.pop(variable, None)
    return rest


class _ImportWatcher:
    def __init__(
        self, name: str, callback: Callable[[], None], within: Callable[[Callable[[], None]], None]
    ) -> None:
        self._within = within
        self._name = name
        self._callback = callback
        self._searching = False

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        # The watcher stays until the module runs: libraries look a module up without importing it.
        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self.stop()
                self._callback()

        def load(module: ModuleType) -> None:
            self._within(lambda: execute_then_call(module))

        spec.loader.exec_module = load  # type: ignore[method-assign]
        return spec
