"""Whom a process reports to, as written in its environment."""

from __future__ import annotations

from pytest_gpumem import startup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, MutableMapping

PARENTS = "PYTEST_GPUMEM_PARENTS"
"""The addresses of the ancestors that measure this process."""
DISOWNED_BY = "PYTEST_GPUMEM_DISOWNED_BY"
JOIN = "pytest_gpumem.measure.children.hook:join"

stack_at_fork: list[tuple[str, int, str]] = []
"""In a fork: the file, line and function of each frame that it inherited, outermost first."""


def read(environ: Mapping[str, str], variable: str) -> list[str]:
    return environ.get(variable, "").split()


def write(environ: MutableMapping[str, str], variable: str, addresses: list[str]) -> None:
    if addresses:
        environ[variable] = " ".join(addresses)
    else:
        environ.pop(variable, None)


def forget(dropped: list[str], environ: MutableMapping[str, str]) -> None:
    rest = [address for address in read(environ, PARENTS) if address not in dropped]
    write(environ, PARENTS, rest)
    if not rest:
        startup.withdraw_from_children(JOIN, environ)
