"""Judges a wider fixture's teardown, which comes after all but the last of its tests have ended."""

from __future__ import annotations

from dataclasses import replace
from typing import TypedDict

from pytest_gpumem.checks import table
from pytest_gpumem.checks.failure import Failure
from pytest_gpumem.checks.section import Section, SectionId
from pytest_gpumem.data.results import FailureData, Result, SectionData
from pytest_gpumem.judge.attempt import Attempt, Baseline, Policy
from pytest_gpumem.judge.examination import Examiner, entry_for
from pytest_gpumem.judge.result import section_data
from pytest_gpumem.measure.measurement import Measurement


class TeardownData(TypedDict):
    """What travels to the controller, which adds it to the results of the fixture's users."""

    section: SectionData
    users: list[tuple[str, str]]  # each one's id and card
    answerable: tuple[str, str]  # the user that gets the failures
    failures: list[FailureData]
    was_raised: bool


def judge_teardown(
    measurement: Measurement, user: Attempt, baseline: Baseline, policy: Policy
) -> tuple[SectionData, list[Failure]] | None:
    """None for one that neither took nor released memory, as most do."""
    keywords = table.inherited(user.test.keywords)
    section = Section(SectionId("fixture", measurement.name), measurement, keywords)
    if not (section.deserves_a_row or measurement.still_held):
        return None
    attempt, entry = replace(user, fixtures=[*user.fixtures, section]), entry_for(baseline, policy)
    examiner = Examiner(attempt, baseline, policy, {} if entry is None else entry, torn_down=True)
    examined = examiner.examine(section)
    if not (section.deserves_a_row or examined.by_baseline.failures):
        return None
    data = section_data(section, examined, user.test.measurement)
    return data, list(examined.by_baseline.failures)


def with_teardown(result: Result, teardown: TeardownData, fails: bool) -> Result:
    """Of two teardowns of one fixture, as in a shuffled run, the higher stays."""
    section = teardown["section"]
    alike = [each for each in result["fixtures"] if each["name"] == section["name"]]
    others = [each for each in result["fixtures"] if each["name"] != section["name"]]
    highest = max([section, *alike], key=lambda each: each["peak"] or 0)
    result = {**result, "fixtures": [*others, highest]}
    if teardown["failures"] and tuple(teardown["answerable"]) == (result["nodeid"], result["gpu"]):
        result["failures"], result["verdict"] = result["failures"] + teardown["failures"], "failed"
        result["outcome"] = "failed" if fails else result["outcome"]
    return result
