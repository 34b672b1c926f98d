"""From allocation stacks to the source lines that a person should look at."""

from __future__ import annotations

import functools
import linecache
import os
import sysconfig
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem.data.results import Site
from pytest_gpumem.measure.autograd import BackwardPass, Frame
from pytest_gpumem.measure.history import Event

MAX_SITES = 10

_OUR_FOLDER = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


class _Line(NamedTuple):
    filename: str
    line: int
    function: str


class _Origin(NamedTuple):
    device: int
    line: _Line
    backward: bool


_WORKSPACE = _Line("cuBLAS workspace", 0, "")
_NOWHERE = _Line("no Python frame", 0, "")


def largest_sites(
    blocks: Mapping[int, Mapping[int, Event]], backward_passes: list[BackwardPass], root: Path
) -> list[Site]:
    """Group each device's blocks by the user's line, with the library frame that took the most."""
    sizes: defaultdict[_Origin, Counter[_Line | None]] = defaultdict(Counter)
    counts: Counter[_Origin] = Counter()
    for device, events in blocks.items():
        for event in events.values():
            line, library, backward = _attribute(event, backward_passes)
            origin = _Origin(device, line, backward)
            sizes[origin][library] += event["size"]
            counts[origin] += 1
    # A workspace is nobody's fault, so it never leads.
    ranked = sorted(sizes, key=lambda o: (o.line == _WORKSPACE, -sizes[o].total(), o))
    return [_site(origin, sizes[origin], counts[origin], root) for origin in ranked[:MAX_SITES]]


def _site(origin: _Origin, sizes: Counter[_Line | None], count: int, root: Path) -> Site:
    library = sizes.most_common(1)[0][0]
    linecache.checkcache(origin.line.filename)
    return {
        "size": sizes.total(),
        "count": count,
        "device": origin.device,
        "file": _short_path(origin.line.filename, root),
        "line": origin.line.line,
        "function": origin.line.function,
        "code": linecache.getline(origin.line.filename, origin.line.line).strip(),
        "library": library
        and f"{_short_path(library.filename, root)}:{library.line} in {library.function}",
        "backward": origin.backward,
        "routes": [],
    }


def _attribute(event: Event, passes: list[BackwardPass]) -> tuple[_Line, _Line | None, bool]:
    if "workspace" in event:
        return _WORKSPACE, None, False
    frames = event.get("frames", [])
    own, library = _split(frames)
    in_python_thread = bool(frames) and frames[-1]["name"] == "_bootstrap"
    if own is None and passes and not in_python_thread:
        # torch's clock is approximate, so the nearest pass is taken rather than the enclosing one.
        at = event["time_us"]
        caller = min(passes, key=lambda run: max(run.start_us - at, at - run.end_us))
        own, calling_library = _split(caller.frames)
        return own or calling_library or _NOWHERE, library, True
    return (own, library, False) if own else (library or _NOWHERE, None, False)


def _split(frames: list[Frame]) -> tuple[_Line | None, _Line | None]:
    """The user's innermost frame, and the library frame that it led to."""
    library = None
    for frame in frames:
        owner = _owner(frame["filename"])
        if owner == "user":
            return _line(frame), _line(library) if library else None
        # A model's line says more than the torch function that it called.
        if owner and (library is None or (_owner(library["filename"]) == "torch" != owner)):
            library = frame
    return None, _line(library) if library else None


def _line(frame: Frame) -> _Line:
    return _Line(frame["filename"], frame["line"], frame["name"])


@functools.cache
def _owner(filename: str) -> str | None:
    """ "user", a library's name, or None for plumbing that never explains an allocation."""
    if filename.startswith((_OUR_FOLDER, "<")):
        return None
    if inside := _inside_package_folder(filename):
        return None if inside[0] in ("_pytest", "pluggy") else inside[0]
    return None if filename.startswith(_STANDARD_LIBRARY) else "user"


def _inside_package_folder(filename: str) -> tuple[str, ...]:
    parts = Path(filename).parts
    after = [index + 1 for index, part in enumerate(parts) if part in _PACKAGE_FOLDERS]
    return parts[after[-1] :] if after else ()


def _short_path(filename: str, root: Path) -> str:
    if inside := _inside_package_folder(filename):
        return "/".join(inside)
    path = Path(filename)
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else filename
