"""The store through which ranks find each other."""

from __future__ import annotations

import torch.distributed as dist

from pytest_gpumem.simulator.errors import SimulatorError

_NCCL_ID = bytes(128)  # a rank that is alone never looks into one


class Store(dist.Store):  # type: ignore[name-defined, misc]
    """Has the ids that absent ranks would have made for NCCL, and never waits for anything else."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}

    def clone(self) -> Store:
        """Each split asks for a connection of its own, and there is none to open."""
        return self

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        if key in self._values:
            return self._values[key]
        if "/cuda/" in key:
            return _NCCL_ID
        raise SimulatorError(
            f"This process plays one rank, and no other will set {key!r} in the store. "
            "Run all the ranks."
        )

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def add(self, key: str, amount: int) -> int:
        self.set(key, str(total := int(self._values.get(key, 0)) + amount))
        return total

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None
