"""Where a cut's allocations came from a forward pass, a backward pass or an optimizer's step."""

from __future__ import annotations

from pathlib import Path

from pytest_gpumem.measure.ledger.events import Event, level_change

MOST_STAGES = 150
"""More could not be told apart on a chart."""

_OPTIMIZER = str(Path("torch", "optim", "optimizer.py"))  # it wraps every subclass's step


def stages_of(events: list[Event]) -> list[tuple[str, float, float]]:
    """Each one's name, start and end, as fractions of the time that `outline` divides."""
    events = [event for event in events if level_change(event)]
    if len(events) < 2:
        return []
    first = events[0]["time_us"]
    duration = max(events[-1]["time_us"] - first, 0) + 1
    found: list[tuple[str, float, float]] = []
    previous = None
    for event, following in zip(events, [*events[1:], events[-1]], strict=True):
        if event["action"] != "alloc":
            continue
        start, end = (min(max(e["time_us"] - first, 0) / duration, 1) for e in (event, following))
        if (name := _stage_of(event)) and name == previous:
            start = found.pop()[1]
        if name and len(found) == MOST_STAGES:
            break
        found += [(name, start, end)] if name else []
        previous = name
    return found


def _stage_of(allocation: Event) -> str | None:
    if "caller" in allocation:  # even in a module, as when checkpointing repeats its work
        return "backward"
    if allocation.get("user_metadata"):  # even in a step, whose closure may run the model
        return "forward"
    frames = allocation.get("frames", ())
    return "optimizer" if any(frame["filename"].endswith(_OPTIMIZER) for frame in frames) else None
