"""Accounts for every measured test when workers die or CUDA breaks, so that no loss looks green."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from typing import Any, Protocol

import pytest

from pytest_gpumem.config import marker
from pytest_gpumem.config.spec import spec_of
from pytest_gpumem.data.results import Result
from pytest_gpumem.judge.attempt import Identity
from pytest_gpumem.judge.result import crashed, not_run
from pytest_gpumem.parallel.sticky import NOT_RUN, RETIRING, Recovery

ROSTER = "gpumem_roster"
RECOVERY = "gpumem_recovery"

_BY_SCOPE = ("loadscope", "loadfile", "loadgroup")


class Controller(Protocol):
    """Whoever gathers the run's results."""

    def add_result(self, result: Result) -> None: ...

    def add_error(self, error: str) -> None: ...


class NotRun:
    """Fails a run in which a broken CUDA kept tests from running, even if xfail hid the cause."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._causes: Counter[str] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if cause := getattr(report, NOT_RUN, None):
            self._causes[cause] += 1

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        for cause, count in self._causes.items():
            self._controller.add_error(
                f"{_tests(count)} not run, since {cause}. "
                "Mark it isolate=True, or use xdist, and the rest will run."
            )


class Roster:
    """In a worker: names the measured tests to the controller, which collects none itself."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    # Not sooner: `--lf` deselects tests after all other plugins have seen them.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        measured = filter(marker.is_measured, session.items)
        self._channel.send({item.nodeid: tuple(spec_of(item).identity) for item in measured})


class LostWorkers:
    """In the controller: gives a result to each measured test that a dead worker cannot."""

    def __init__(self, config: pytest.Config, controller: Controller) -> None:
        self._config = config
        self._controller = controller
        self._roster: dict[str, Any] = {}  # the fields of each `Identity`
        self._channels: list[Any] = []  # execnet closes one that is dropped
        self._ended: set[str] = set()
        self._retiring: dict[Any, str] = {}
        self._lost_one = False

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        channel = node.workerinput[ROSTER] = node.gateway.newchannel()
        channel.setcallback(self._roster.update)
        self._channels.append(channel)
        node.workerinput[RECOVERY] = self._recovery_for(node)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            self._ended.add(report.nodeid)
        if cause := getattr(report, RETIRING, None):
            self._retiring[report.node] = cause

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if not error:
            return
        self._lost_one = True
        session = self._config.pluginmanager.getplugin("dsession")
        if cause := self._retiring.pop(node, None):
            # xdist would blame the next test, which never began, and count a crash.
            session.report_line(f"gpumem: {node.gateway.id} has left, since {cause}")
            session._failed_nodes_count -= 1
            if innocent := session.sched.remove_node(node):
                with contextlib.suppress(NotImplementedError):  # those put it back by themselves
                    session.sched.mark_test_pending(innocent)
        else:
            self._deal_no_second_time(node, session)

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        # Not failed if pytest-rerunfailures has queued it again.
        if (nodeid := self._measured(crashitem)) and report.failed:
            self._ended.add(nodeid)
            report.gpumem = crashed(Identity(*self._roster[nodeid]), f"{report.longrepr}.")  # type: ignore[attr-defined]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        # After `--maxfail` or Ctrl-C, the rest were not meant to run.
        if not self._lost_one or exitstatus == pytest.ExitCode.INTERRUPTED:
            return
        missing = self._roster.keys() - self._ended
        reason = "not run, since the run stopped after losing a worker"
        for nodeid in missing:
            self._controller.add_result(not_run(Identity(*self._roster[nodeid]), reason))
        if missing:
            self._controller.add_error(f"{_tests(len(missing))} {reason}.")

    def _measured(self, scheduled: str) -> str | None:
        """The node id behind a scheduler's, which may end in "@group", if that test is measured."""
        return next(
            (n for n in (scheduled, scheduled.rpartition("@")[0]) if n in self._roster), None
        )

    def _deal_no_second_time(self, node: Any, session: Any) -> None:
        """Schedulers that deal by scope retry a crashed test until it has used up every restart."""
        scopes = getattr(session.sched, "assigned_work", {}).get(node, {})
        unfinished = ((done, test) for done in scopes.values() for test in done if not done[test])
        done, culprit = next(unfinished, (None, ""))
        if done and self._measured(culprit):
            done[culprit] = True
            # Before 3.9, xdist deals a finished scope again, and waits for ever for its tests.
            for finished in [scope for scope in scopes if all(scopes[scope].values())]:
                del scopes[finished]
            session.sched.remove_node(node)
            session.handle_crashitem(culprit, node)

    def _recovery_for(self, node: Any) -> Recovery:
        option = self._config.option
        irreplaceable = (
            node.gateway.spec.socket  # it is its own server, so none is left to start another
            or option.dist == "each"
            or option.maxworkerrestart == "0"
            or (option.dist in _BY_SCOPE and _xdist_version() < (3, 9))  # a replacement can hang
        )
        return "isolate" if irreplaceable else "replace"


def _xdist_version() -> tuple[int, ...]:
    import xdist

    return tuple(map(int, re.findall(r"\d+", xdist.__version__)[:2]))


def _tests(count: int) -> str:
    return "1 measured test was" if count == 1 else f"{count} measured tests were"
