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
    built_once: int = field(compare=False, repr=False)
    """The part of a profile's peak that outlived it, and that later work may not build again."""

    def __init__(
        self,
        peak: Size,
        retained: Size | None = None,
        non_torch: Size | None = None,
        *,
        devices: Mapping[int, Estimate] | None = None,
        built_once: int = 0,
    ) -> None:
        for name, size in {"peak": peak, "retained": retained, "non_torch": non_torch}.items():
            try:
                parsed = None if size is None and name != "peak" else parse_size(size)
            except ValueError as error:
                raise ValueError(f"Estimate({name}=...): {error}") from None
            object.__setattr__(self, name, parsed)
        object.__setattr__(self, "devices", dict(devices or {}))
        object.__setattr__(self, "built_once", built_once)

    def for_device(self, device: int) -> Estimate:
        return self.devices.get(device, self)

    def for_work_that_keeps(self, kept: Mapping[int, int]) -> Estimate:
        """Less what the profile built once, except as much as the work `kept` on each device."""

        def lowered(estimate: Estimate, size: int, **devices: Mapping[int, Estimate]) -> Estimate:
            peak = estimate.peak - max(estimate.built_once - size, 0)
            return Estimate(peak, estimate.retained, estimate.non_torch, **devices)  # type: ignore[arg-type]

        if not any(each.built_once for each in (self, *self.devices.values())):
            return self
        devices = {d: lowered(each, kept.get(d, 0)) for d, each in self.devices.items()}
        return lowered(self, max(kept.values(), default=0), devices=devices)
