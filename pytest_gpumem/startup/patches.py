"""Changes to other people's code or to the environment, and how long each kind lasts.

A module names what it changes at the place where it changes it, and does so through one of the
`Patch` objects below, which undoes it. Every Python child of a run imports this file, so it imports
next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from functools import _lru_cache_wrapper
    from typing import Any, TypeVar

    _Made = TypeVar("_Made")

_ABSENT = object()
_holders = 0


class Patch:
    """Changes that are undone together, the latest first."""

    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], object]] = []

    @property
    def applied(self) -> bool:
        return bool(self._undo_steps)

    def replace_everywhere(self, module: object, replacements: Mapping[str, object]) -> None:
        """Replace functions of `module`, and wherever `from module import ...` has put them."""
        by_id = {id(getattr(module, name)): new for name, new in replacements.items()}
        for importer in list(sys.modules.values()):
            if type(importer) is type(sys) and not by_id.keys().isdisjoint(
                map(id, vars(importer).values())
            ):
                for name, value in list(vars(importer).items()):
                    if id(value) in by_id:
                        self.replace(importer, name, by_id[id(value)])

    def replace(self, owner: object, name: str, replacement: object) -> None:
        original = vars(owner).get(name, _ABSENT)

        def restore() -> None:
            # Whoever has since wrapped our replacement still calls it, so it must stay.
            if vars(owner).get(name) is not replacement:
                return
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        setattr(owner, name, replacement)
        self.on_undo(restore)

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Route calls of `owner.name`, if there is one, through `around(original, ...)`."""
        import functools

        if (original := getattr(owner, name, None)) is None:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return around(original, *args, **kwargs)

        self.replace(owner, name, wrapper)

    def set_variable(self, name: str, value: str | None) -> None:
        """Set an environment variable, or with None remove it."""
        before = os.environ.get(name)
        _set_variable(name, value)
        self.on_undo(lambda: _set_variable(name, before))

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()

    def once(self, make: Callable[[], _Made]) -> _lru_cache_wrapper[_Made]:
        """A decorator: `make` applies changes, and its result is kept until they are undone."""
        import functools

        @functools.cache
        @functools.wraps(make)
        def made() -> _Made:
            self.on_undo(made.cache_clear)
            return make()

        return made


def hold() -> Callable[[], None]:
    """Keep the `MEASURING` patches until the returned function is called. Sessions can nest."""
    global _holders
    _holders += 1

    def release() -> None:
        global _holders
        _holders -= 1
        if not _holders:
            MEASURING.undo()

    return release


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


MEASURING = Patch()
"""From the first measured test, if there is a GPU, until pytest ends."""
LAST_REPORTS = Patch()
"""While children are tracked: a process that is about to be ended gets to report first."""
CHILD_STARTUP = Patch()
"""While children are tracked or simulated: they run our code before their own."""
WORKER_CARDS = Patch()
"""An xdist worker's own card, under `--gpumem-share-gpus`. It lasts until that worker ends."""

SIMULATED_ENVIRONMENT = Patch()
"""Children and compilers use the simulated cards. Undone by the pytest that began simulating."""
SIMULATED_CUDA = Patch()
"""Never undone: torch cannot leave its simulated cards, and would compute wrong values there."""
NCCL_WATCHDOG = Patch()
"""While a simulated process group starts. It gets no watchdog, whose timing would move figures."""
ONE_RANK = Patch()
"""While a test plays one rank: what a launcher would set, and calls that need the absent ranks."""

STRATEGY_CONSTANTS = Patch()
"""While a search draws. Hypothesis mixes in numbers from whichever modules are imported, so the
choice of tests would change a verdict. The ends of the strategy's range take their place."""
REPEATABLE_LOADING = Patch()
"""During `models.load`, transformers loads on one thread."""
NO_CARD_NEEDED = Patch()
"""While `models.weight_bytes` has torchao lay out a layer, which asks what the card can do."""
VLLM_RUNNING = Patch()
"""Inside `servers.vllm.start`, vLLM stays off the network, and its workers give their profiles."""
VLLM_STARTING = Patch()
"""While vLLM starts, it learns where its engine runs, and its log records keep no tensor alive."""
VLLM_FROZEN = Patch()
"""While vLLM starts, its garbage collections leave out the objects that are older."""
VLLM_ENDING = Patch()
"""While vLLM ends, its garbage collections are put off until it has."""
SGLANG_SCHEDULER = Patch()
"""Never undone: a scheduler of SGLang's, in a process of its own, reports on its card."""
