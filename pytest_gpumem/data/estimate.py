"""A prediction of memory use, to be held against the real thing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_gpumem.data.sizes import Size, parse_size


@dataclass(frozen=True, init=False)
class Estimate:
    """The bytes that some work should need on each device, cuBLAS workspaces aside.

    `peak` and `non_torch` are each checked against their like; `retained` is only reported.
    `devices` holds the estimates of devices that have their own.
    """

    peak: int
    retained: int | None
    non_torch: int | None
    devices: Mapping[int, Estimate] = field(compare=False, repr=False)

    def __init__(
        self,
        peak: Size,
        retained: Size | None = None,
        non_torch: Size | None = None,
        *,
        devices: Mapping[int, Estimate] | None = None,
    ) -> None:
        for name, size in {"peak": peak, "retained": retained, "non_torch": non_torch}.items():
            try:
                parsed = None if size is None and name != "peak" else parse_size(size)
            except ValueError as error:
                raise ValueError(f"Estimate({name}=...): {error}") from None
            object.__setattr__(self, name, parsed)
        object.__setattr__(self, "devices", dict(devices or {}))

    def for_device(self, device: int) -> Estimate:
        return self.devices.get(device, self)
