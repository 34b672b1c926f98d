"""A worker's side of `--gpumem-share-gpus`: each measured test waits until its card has room."""

from __future__ import annotations

import os
import socket
from collections.abc import Generator
from typing import Any

import pytest

from pytest_gpumem import simulator
from pytest_gpumem.baselines.layout import gpu_name
from pytest_gpumem.config import marker
from pytest_gpumem.config.options import settings_key
from pytest_gpumem.config.spec import spec_of
from pytest_gpumem.config.stores import Stores
from pytest_gpumem.data.results import Result
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.data.wording import RAN_OUT
from pytest_gpumem.measure.children import procfs
from pytest_gpumem.measure.cuda import nvml
from pytest_gpumem.parallel import cuda, isolation, items, seats
from pytest_gpumem.parallel.admission import WHOLE_CARD, Sizes
from pytest_gpumem.parallel.needs import recorded_need

# A generous guess at a real context, for use until NVML gives this process's own figure.
_REAL_CONTEXT = 768 * MiB
_OUT_OF_MEMORY = ("OutOfMemoryError", "out of memory", "_ALLOC_FAILED")

_alone_key = pytest.StashKey[bool]()


class Sharing:
    def __init__(self, config: pytest.Config, stores: Stores, channel: Any) -> None:
        self._stores = stores
        self._against = config.stash[settings_key].against
        self._channel = channel
        self._cards = config.stash[seats.cards_key]
        # Where NVML is blind, the machine counts as one card with no room: tests take turns.
        self._own = self._cards[0].key if self._cards else socket.gethostname()
        simulation = simulator.active()
        self._context = simulation.card.context_bytes if simulation else _REAL_CONTEXT
        self._servers: dict[int, int] = {}  # what each fixture's child kept, by process id
        self._unsheddable = 0  # what it still held when it last had no fixture, such as a leak
        self._can_shed = False
        self._among_others = False
        self._crowded_out = False
        self._rest(None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._crowded_out = False
        failed_teardown = self._wait_for_room(item)
        outcome = yield
        if self._crowded_out:
            # A wider fixture that ran out of memory would otherwise keep its error.
            failed_teardown = self._shed(item) or failed_teardown
        if failed_teardown:
            item.ihook.pytest_runtest_logreport(report=failed_teardown)
        self._rest(item.session)
        if self._crowded_out:
            item.stash[_alone_key] = True
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        return outcome

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        # A neighbour that outgrew its baseline, or cached much, may be to blame: try again alone.
        if self._among_others and _ran_out_of_memory(report):
            self._crowded_out = not cuda.sticky_error()
        if result := getattr(report, "gpumem", None):
            self._note_servers(result)
        if self._crowded_out:
            if report.failed:
                report.outcome = "rerun"  # type: ignore[assignment]
            vars(report).pop("gpumem", None)
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self._rest(None, finished=True)

    def _wait_for_room(self, item: pytest.Item) -> pytest.TestReport | None:
        """Return the report of a fixture's teardown that failed on the way, if one did."""
        failed_teardown = None
        claim = self._claim(item)
        # With no claim it still asks if it holds what another worker may be waiting for.
        if claim or self._can_shed:
            self._rest(item.session, claim)
            while self._channel.receive() == "shed":
                failed_teardown = self._shed(item) or failed_teardown
                self._rest(item.session, claim := self._claim(item))
        self._among_others = bool(claim) and WHOLE_CARD not in claim.values()
        return failed_teardown

    def _claim(self, item: pytest.Item) -> Sizes:
        if not marker.is_measured(item) or items.will_be_skipped(item):
            return {}
        if not self._cards:
            from pytest_gpumem.measure.cuda import cards  # imports torch

            return {self._own: WHOLE_CARD} if cards.visible() else {}
        wanted = spec_of(item).gpus or 1
        given = self._cards[:wanted]
        if len(given) > 1:
            item.stash[isolation.environment_key] = {
                seats.VISIBLE: ",".join(card.entry for card in given)
            }
        if wanted > len(given):
            return {}  # it will only say how many it needs and how many there are
        fresh = isolation.is_isolated(item)
        gpu = gpu_name((card.card.name for card in given), simulator.active() is not None)
        need = recorded_need(
            item,
            self._stores.of(item.nodeid),
            self._against or gpu,
            len(given),
            fresh,
            self._context,
        )
        if need is None or _alone_key in item.stash:
            return {card.key: WHOLE_CARD for card in given}
        claim = {card.key: need + self._context * fresh for card in given}
        claim[self._own] += self._context + self._held_beyond_context()
        return claim

    def _shed(self, item: pytest.Item) -> pytest.TestReport | None:
        failed_teardown = items.tear_down(item)
        cuda.release()
        self._unsheddable, self._can_shed = self._held_beyond_context(), False
        return failed_teardown

    def _rest(
        self, session: pytest.Session | None, claim: Sizes | None = None, finished: bool = False
    ) -> None:
        """Hand the cache back, and tell the controller what is left."""
        cuda.empty_cache()
        held = self._held_beyond_context()
        self._unsheddable = min(self._unsheddable, held)
        self._can_shed = bool(
            session and items.has_fixtures_set_up(session) and held > self._unsheddable
        )
        self._channel.send(
            {
                "capacity": {card.key: card.free for card in self._cards},
                "held": {self._own: self._context + held},
                "can_shed": self._can_shed,
                "claim": claim,
                "finished": finished,
            }
        )

    def _held_beyond_context(self) -> int:
        reserved = cuda.reserved()
        use = (nvml.use_by_process(self._cards[0].card) if self._cards else None) or {}
        if own := use.get(os.getpid()):
            self._context = own - reserved  # with all else that torch does not count
        self._servers = {pid: size for pid, size in self._servers.items() if _is_descendant(pid)}
        listed = {pid: size for pid, size in use.items() if _is_descendant(pid)}
        return reserved + sum((self._servers | listed).values())

    def _note_servers(self, result: Result) -> None:
        """In a container NVML lists none of them, and no worker would be asked to stop its own."""
        for fixture in result["fixtures"]:
            for process in fixture["processes"]:
                kept = (figures["reserved"] or 0 for figures in process["devices"].values())
                self._servers[process["pid"]] = self._context + max(kept, default=0)


def _is_descendant(pid: int) -> bool:
    """Whether it is a living one, such as a server that a fixture keeps."""
    state, parent, _ = procfs.status(pid)
    return state != "Z" and (parent == os.getpid() or (parent > 0 and _is_descendant(parent)))


def _ran_out_of_memory(report: pytest.TestReport) -> bool:
    """An error from torch, cuBLAS or a child has only its text, once it is in a report."""
    crash = getattr(report.longrepr, "reprcrash", None)
    message = crash.message if crash else report.longreprtext
    failures = getattr(report, "gpumem", {}).get("failures", ())
    return any(failure["code"] in RAN_OUT for failure in failures) or (
        report.failed and any(sign in message for sign in _OUT_OF_MEMORY)
    )
