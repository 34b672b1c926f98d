"""Rows for the memory that imports and unmarked tests leave on the card.

An unmarked test runs as it would without the plugin. It is only looked at afterwards.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_gpumem import parallel
from pytest_gpumem.baselines.entries import SMALLEST_STATE, row_id
from pytest_gpumem.checks.section import WHOLE_TEST, Section
from pytest_gpumem.config import marker
from pytest_gpumem.config.options import Settings
from pytest_gpumem.data.figures import Figures
from pytest_gpumem.data.results import Kind, Result
from pytest_gpumem.hooks import imports
from pytest_gpumem.hooks.instruments import Instruments
from pytest_gpumem.hooks.judging import Judging
from pytest_gpumem.hooks.leftovers import release, without_fixture_values
from pytest_gpumem.judge.attempt import Attempt, Identity
from pytest_gpumem.judge.left_behind import judge_left_behind
from pytest_gpumem.judge.result import result_of
from pytest_gpumem.measure.cuda import cuda_start
from pytest_gpumem.measure.ledger.blocks import Block
from pytest_gpumem.measure.ledger.own_blocks import OwnBlocks
from pytest_gpumem.measure.measurement import Measurement

if TYPE_CHECKING:
    from pytest_gpumem.hooks.state import State
    from pytest_gpumem.measure.meter import Meter

ROWS = "gpumem_rows"
"""On a teardown report: the rows that have come up since the last one."""


class LeftBehind:
    def __init__(
        self, config: pytest.Config, settings: Settings, instruments: Instruments, judging: Judging
    ) -> None:
        self._config = config
        self._settings = settings
        self._instruments = instruments
        self._judging = judging
        self._rows: list[Result] = []
        self._looked_for_gpu = self._looked_at_imports = False
        self._has_failed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self) -> None:
        self._has_failed = False
        self._start_meter()
        if not self._looked_at_imports:
            self._looked_at_imports = True
            self._look_at_imports()
        # Such as what a wider fixture's teardown allocated: this test is not to answer for it.
        if (meter := self._instruments.meter) and meter.has_unseen_activity():
            meter.take_unclaimed(lambda _: False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._has_failed |= report.failed
        if report.when == "teardown":
            if not hasattr(report, "gpumem") and cuda_start.has_started():
                self._look_after(item)
            if self._rows and not parallel.is_isolated_process(self._config):
                setattr(report, ROWS, self._rows)
            self._rows = []
        return report

    def _start_meter(self) -> None:
        """As soon as torch is there, so that an unmarked test's graph capture is known of."""
        if not self._looked_for_gpu and "torch" in sys.modules:
            self._looked_for_gpu = True
            self._instruments.obstacle()

    def _look_at_imports(self) -> None:
        meter, state = self._instruments.meter, self._instruments.state
        if not (meter and state and (owners := self._config.stash.get(imports.owners_key, None))):
            return
        by_file: defaultdict[str, list[Block]] = defaultdict(list)
        for block in self._take(meter, state):
            if path := owners.get((block.device, block.address, block.size)):
                by_file[path].append(block)
        for path, blocks in by_file.items():
            # Its peak went unseen, so allow a loader that stages as much again.
            size = sum(block.size for block in blocks)
            self._add_row("import", Identity(path, path, None, None, None), blocks, 2 * size)

    def _look_after(self, item: pytest.Item) -> None:
        self._start_meter()
        meter, state = self._instruments.meter, self._instruments.state
        if not (meter and state and meter.has_unseen_activity()):
            return
        rise = meter.rise_outside_sections()
        if self._has_failed:  # its traceback holds its tensors, and it would not be recorded
            for block in meter.take_unclaimed(lambda _: False):
                block.left_by = marker.stable_nodeid(item)
            return
        release(item, [])
        with without_fixture_values(item):
            blocks = self._take(meter, state)
        if blocks:
            path, line, _ = item.location
            line = None if line is None else line + 1
            identity = Identity(
                marker.stable_nodeid(item), path.replace("\\", "/"), line, None, None
            )
            self._add_row("unmarked", identity, blocks, rise)

    def _take(self, meter: Meter, state: State) -> list[Block]:
        """Workspaces are not freed, since the next test may count on having one."""
        from pytest_gpumem.measure.cuda import workspaces

        def without_workspaces(blocks: list[Block]) -> list[Block]:
            alike = [block for block in blocks if workspaces.instance().may_be_one(block.size)]
            unheld = set(alike) - state.holders_of(alike).keys()
            return [block for block in blocks if block not in unheld]

        def is_worth_collecting_for(blocks: list[Block]) -> bool:
            return sum(block.size for block in without_workspaces(blocks)) >= SMALLEST_STATE

        blocks = meter.take_unclaimed(is_worth_collecting_for)
        return without_workspaces(blocks) if blocks and is_worth_collecting_for(blocks) else []

    def _add_row(self, kind: Kind, identity: Identity, blocks: list[Block], rise: int) -> None:
        meter, state = self._instruments.meter, self._instruments.state
        assert meter
        assert state
        measurement = Measurement(held_before=dict(meter.inventory.held), rise_while_building=rise)
        state.name(blocks, identity.nodeid)
        for device in sorted({block.device for block in blocks}):
            own = OwnBlocks(dict.fromkeys(block for block in blocks if block.device == device))
            measurement.own_blocks[device] = [own]
            measurement.devices[device] = Figures(residual=sum(block.size for block in own.live))
        attempt = Attempt(
            identity._replace(nodeid=row_id(identity.nodeid, kind)),
            Section(WHOLE_TEST, measurement, self._settings.default_keywords),
            card_names=meter.card_names(),
            borrowers=state.borrowers(),
            kind=kind,
        )
        policy = self._judging.policy
        baseline = self._judging.baseline_of(attempt)
        left_nothing = kind == "import" and self._judging.was_imported_in_a_recording(
            identity.nodeid, baseline.filing.gpu or ""
        )
        judgement = judge_left_behind(attempt, baseline, policy, left_nothing)
        state.lend(judgement.borrowed, identity.nodeid)
        fails = judgement.failures and not self._settings.report_only
        if sum(block.size for block in blocks) >= SMALLEST_STATE:
            outcome = "failed" if fails else "passed"
            self._rows.append(result_of(attempt, judgement, outcome, policy.environment))  # type: ignore[arg-type]
