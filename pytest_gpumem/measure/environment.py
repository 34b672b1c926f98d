"""What can move a figure from outside the test: library versions and allocator settings."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata

from pytest_gpumem.data.environment import LIBRARIES, SETTINGS, STANDARD

NOT_INSTALLED = "not installed"


@functools.cache
def describe() -> dict[str, str]:
    """Installed rather than imported versions, so that the order of tests does not show."""
    found = {name: os.environ[name] for name in SETTINGS if name in os.environ}
    if torch := sys.modules.get("torch"):
        toolkit = "hip" if getattr(torch.version, "hip", None) else "cuda"
        found |= {"torch": str(torch.__version__), toolkit: str(getattr(torch.version, toolkit))}
    found |= {name: v for name in LIBRARIES if (v := version_of(name)) != NOT_INSTALLED}
    return dict(sorted(found.items()))


def further(libraries: Iterable[str]) -> dict[str, str]:
    """The versions of those that `describe` does not look for."""
    return {name: version_of(name) for name in libraries if name not in STANDARD}


def comparable(
    then: Mapping[str, str], now: Mapping[str, str], libraries: Iterable[str]
) -> Mapping[str, str]:
    """The facts recorded `then`, such that editing the list of `libraries` is no upgrade."""
    if not then or then.keys() == now.keys():
        return then
    added = {name: now[name] for name in libraries if name in now and name not in STANDARD}
    gone = then.keys() - now.keys() - STANDARD
    dropped = {
        n for n in gone if n and (then[n] == NOT_INSTALLED or version_of(n) != NOT_INSTALLED)
    }
    return added | {name: value for name, value in then.items() if name not in dropped}


@functools.cache
def version_of(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return NOT_INSTALLED


def own_version() -> str:
    return version_of("pytest-gpumem")
