"""Phases that a child opens itself. Its agent measures them, and sends them to the parent."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pytest_gpumem.measure import clock
from pytest_gpumem.measure.children import agent
from pytest_gpumem.measure.cuda import autograd
from pytest_gpumem.measure.measurement import Measurement, Needs
from pytest_gpumem.measure.section import OpenSection


@contextlib.contextmanager
def measuring(
    name: Callable[[], str], needs: Needs, keywords: dict[str, Any]
) -> Iterator[Measurement]:
    """`name` is asked for at the end, since a rank may learn its number inside the phase.

    The agent starts with CUDA, perhaps inside the phase. Until then there is nothing to measure.
    """
    section = OpenSection(Measurement(name(), pending=True), needs)
    with agent.lock:
        _cut(needs.empty_cache)
        section.measurement.started = clock.now()
        if running := agent.running():
            section.find_in_place(running.standing())
        agent.own_sections.append(section)
    try:
        yield section.measurement
    finally:
        with agent.lock:
            try:
                _cut(empty_cache=False)
            finally:
                agent.own_sections.remove(section)
            measurement = section.fill_in(clock.now())
            measurement.name = max(measurement.name, name(), key=len)
            if running := agent.running():
                running.send_phase(measurement, keywords)


def _cut(empty_cache: bool) -> None:
    if running := agent.running():
        autograd.instance().wait()
        running.cut_for_program(empty_cache)
