"""The cards that can be simulated: those in cards/, and users' own files of the same form."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict

from pytest_gpumem.data import jsonfile, schema
from pytest_gpumem.data.schema import Mismatch, Rule
from pytest_gpumem.data.sizes import GiB, KiB, MiB, TiB, format_size, parse_size
from pytest_gpumem.simulator.errors import SimulatorError

MAX_CARDS = 16

_FOLDER = Path(__file__).with_name("cards")

# Resident threads, resident blocks and shared memory of one multiprocessor, by compute capability.
# From cuda_occupancy.h, CCCL's arch_traits.h and the CUDA Programming Guide's table of technical
# specifications.
_MULTIPROCESSOR_LIMITS = {
    (7, 0): (2048, 32, 96 * KiB),
    (7, 2): (2048, 32, 96 * KiB),
    (7, 5): (1024, 16, 64 * KiB),
    (8, 0): (2048, 32, 164 * KiB),
    (8, 6): (1536, 16, 100 * KiB),
    (8, 7): (1536, 16, 164 * KiB),
    (8, 8): (1536, 16, 100 * KiB),
    (8, 9): (1536, 24, 100 * KiB),
    (9, 0): (2048, 32, 228 * KiB),
    (10, 0): (2048, 32, 228 * KiB),
    (10, 1): (1536, 24, 228 * KiB),  # CUDA 12's number for what is now 11.0
    (10, 3): (2048, 32, 228 * KiB),
    (10, 7): (1024, 16, 228 * KiB),
    (11, 0): (1536, 24, 228 * KiB),
    (12, 0): (1536, 24, 100 * KiB),
    (12, 1): (1536, 24, 100 * KiB),
}


@dataclass(frozen=True)
class Card:
    """One kind of GPU. Sizes are in bytes."""

    name: str
    """The product name, as torch and NVML report it."""
    memory: int
    """What CUDA can use: torch's `total_memory`."""
    capability: tuple[int, int]
    multiprocessors: int
    l2_cache: int = 40 * MiB
    driver_bytes: int = 0
    """What the driver keeps for itself, which NVML's total adds to `memory`."""
    context_bytes: int = 416 * MiB
    """What each process pays for its CUDA context on the card."""
    peer_access: bool = False
    old_driver: bool = False
    """The driver is too old for torch: NVML lists the card, and CUDA cannot start."""

    @property
    def multiprocessor_limits(self) -> tuple[int, int, int]:
        return _MULTIPROCESSOR_LIMITS[self.capability]


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.json"))


def parse_spec(spec: str) -> tuple[Card, int]:
    """Return the card and the count that "GPU[:N]" asks for."""
    gpu, colon, count = (part.strip() for part in spec.rpartition(":"))
    if not colon or count.lower().endswith(".json"):
        gpu, count = spec.strip(), "1"
    if not (re.fullmatch("[0-9]{1,9}", count) and 1 <= int(count) <= MAX_CARDS):
        raise SimulatorError(f"{count!r} in {spec!r} is not a number of GPUs. {_valid_forms()}")
    return find_card(gpu), int(count)


def find_card(gpu: str) -> Card:
    """Return the catalogue's card of that name, or the one in the file at that path."""
    if gpu.lower().endswith(".json"):
        return _read(Path(os.path.expanduser(gpu)))  # noqa: PTH111
    for name in names():
        if _squeeze(name) == _squeeze(gpu):
            return _read(_FOLDER / f"{name}.json")
    raise SimulatorError(f"{gpu!r} is not a GPU that the simulator knows. {_valid_forms()}")


def _squeeze(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())


def _valid_forms() -> str:
    return (
        f"Give GPU or GPU:N, where N is 1 to {MAX_CARDS} and GPU is one of {', '.join(names())}, "
        "or the path of a .json file that describes a card."
    )


def _read(path: Path) -> Card:
    try:
        return _card_from(jsonfile.read(path))
    except jsonfile.DamagedFile as error:
        hint = "" if os.path.isfile(path) else f". {_valid_forms()}"  # noqa: PTH113
        raise SimulatorError(f"The card file {error}{hint}") from None
    except (ValueError, Mismatch) as error:
        raise SimulatorError(f"The card file {path} is not valid: {error}") from None


def _card_from(description: object) -> Card:
    if not isinstance(description, dict):
        raise ValueError('it must hold one object, such as {"like": "l4", "memory": "12 GiB"}')
    keys = _Description.__annotations__
    if unknown := [key for key in description if key not in keys]:
        raise ValueError(f"{unknown[0]!r} is not one of {', '.join(keys)}")
    given = schema.conform(description, _Description)
    fields = {key: parse(given[key]) for key, parse in _PARSERS.items() if key in given}
    if "like" in description:
        like = [name for name in names() if _squeeze(name) == _squeeze(str(description["like"]))]
        if not like:
            raise ValueError(f"like: {description['like']!r} is not one of {', '.join(names())}")
        fields = vars(find_card(like[0])) | fields
    if missing := [key for key in _REQUIRED if key not in fields]:
        raise ValueError(f'it needs {", ".join(missing)}, or a card to be "like"')
    card = Card(**fields)
    if card.context_bytes >= card.memory:
        raise ValueError(f"memory must be above context_bytes ({format_size(card.context_bytes)})")
    return card


def _size(least: int, most: int) -> Rule:
    def holds(value: object) -> bool:
        try:
            return least <= parse_size(value) <= most
        except ValueError:
            return False

    return Rule(
        f'a size such as "1.5 GiB", from {format_size(least)} to {format_size(most)}', holds
    )


_CAPABILITIES = {f"{major}.{minor}": (major, minor) for major, minor in _MULTIPROCESSOR_LIMITS}
_CAPABILITY = Rule(f"one of {', '.join(_CAPABILITIES)}", lambda value: str(value) in _CAPABILITIES)
_NAME = Rule("1 to 95 printable ASCII characters", lambda n: re.fullmatch("[ -~]{1,95}", n.strip()))
_COUNT = Rule("a whole number from 1 to 1024", lambda count: 1 <= count <= 1024)


class _Description(TypedDict, total=False):
    like: Any
    name: Annotated[str, _NAME]
    memory: Annotated[Any, _size(4 * MiB, 4 * TiB)]
    capability: Annotated[Any, _CAPABILITY]
    multiprocessors: Annotated[int, _COUNT]
    l2_cache: Annotated[Any, _size(0, GiB)]
    driver_bytes: Annotated[Any, _size(0, TiB)]
    # NVML lists a process for the memory that it holds, so a context cannot be free.
    context_bytes: Annotated[Any, _size(1, TiB)]
    peer_access: bool
    old_driver: bool
    sources: Any


_REQUIRED = ("name", "memory", "capability", "multiprocessors")
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "name": str.strip,
    "capability": lambda value: _CAPABILITIES[str(value)],
    "multiprocessors": int,
    **dict.fromkeys(["memory", "l2_cache", "driver_bytes", "context_bytes"], parse_size),
    **dict.fromkeys(["peer_access", "old_driver"], bool),
}
