"""What to tell the author of a test that failed after reading a value that was not computed."""

from __future__ import annotations

from pytest_gpumem.simulator.values import events


def advice(checkpoint: events.Checkpoint) -> str | None:
    activity = events.since(checkpoint)
    if not activity.read_skipped_value:
        return None
    place = activity.places.get(events.READ_SKIPPED_VALUE)
    where = f"\nThe read was at {place}." if place else ""
    if causes := ", ".join(activity.not_computable):
        return (
            "This test read a value after work that the simulator cannot compute at any value "
            f"limit ({causes}). If it depends on that work's result, run it on a real GPU." + where
        )
    return (
        "This test read a value that the simulator had skipped, and saw zeros in its place. "
        "If it depends on that value, raise --gpumem-value-limit." + where
    )
