"""A clock that all processes share. Bound now, since tests mock and freeze the `time` module."""

from time import monotonic as now

__all__ = ["now"]
