"""Reports on wider fixtures' teardowns. As with pytest's own errors there, a breach is an error of
whichever test was the last to run."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_gpumem.api.announcer import in_words
from pytest_gpumem.checks.failure import Failure
from pytest_gpumem.config.options import Settings
from pytest_gpumem.data.errors import CheckFailed
from pytest_gpumem.hooks.instruments import Instruments
from pytest_gpumem.hooks.judging import Judging
from pytest_gpumem.judge.teardown import TeardownData, judge_teardown

TEARDOWNS = "gpumem_teardowns"
"""On a teardown report: those that have been judged since the last one."""


class Teardowns:
    def __init__(self, settings: Settings, instruments: Instruments, judging: Judging) -> None:
        self._settings = settings
        self._instruments = instruments
        self._judging = judging
        self._judged: list[TeardownData] = []

    # Outside the runner's, which has by then judged the fixture's last user.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        yield
        if (failures := self._judge(will_raise=True)) and not self._settings.report_only:
            hints = (hint for failure in failures for hint in failure.hints)
            raise CheckFailed(in_words(failures, hints), failures, pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        if report.when == "teardown":
            self._judge(will_raise=False)  # after another error, or to make room between tests
            if self._judged:
                setattr(report, TEARDOWNS, [*getattr(report, TEARDOWNS, ()), *self._judged])
                self._judged = []
        yield

    def _judge(self, will_raise: bool) -> list[Failure]:
        wide, found = self._instruments.wide_fixtures, []
        while wide and wide.torn_down:
            instance = wide.torn_down.pop(0)
            if not (instance.teardown and instance.answerable):
                continue
            user, baseline = instance.answerable
            if judged := judge_teardown(instance.teardown, user, baseline, self._judging.policy):
                section, failures = judged
                found += failures
                self._judged.append(
                    {
                        "section": section,
                        "users": instance.users,
                        "answerable": (user.identity.nodeid, baseline.filing.gpu or ""),
                        "failures": [failure.to_data() for failure in failures],
                        "was_raised": will_raise,
                    }
                )
        return found
