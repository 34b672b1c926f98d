"""A phase that empties the card, as a server's sleep does, must go on doing so."""

from __future__ import annotations

from pytest_gpumem.baselines.entries import Record
from pytest_gpumem.checks.failure import NOTHING, PASSED, Failure, Findings, failed
from pytest_gpumem.checks.section import Circumstances, Section
from pytest_gpumem.data.figures import allowed_change
from pytest_gpumem.data.notes import Note


def check_giving_back(section: Section, record: Record, circumstances: Circumstances) -> Findings:
    if "gave_back" not in record or not (levels := section.measurement.on_cards):
        return NOTHING
    gave_back, stayed = max(levels[0] - levels[1], 0), levels[1]
    recorded = record.get("stayed", 0)
    # Giving back less is a gain where there was less to give, so more must have stayed too.
    excess = min(record["gave_back"] - gave_back, stayed - recorded)
    allowed = allowed_change(
        "non_torch",
        min(recorded, record["gave_back"]),
        section.keywords.get("tolerance"),
        on_real_card=circumstances.on_real_card,
    )
    if excess <= allowed + circumstances.gaps_found:  # what was put in those cannot be given back
        return PASSED
    cause = Note(
        "gives_back_less",
        section=section.id,
        actual=gave_back,
        baseline=record["gave_back"],
        excess=excess,
    )
    return failed(Failure("baseline", section.id, cause, subject=cause.code, excess=excess))
