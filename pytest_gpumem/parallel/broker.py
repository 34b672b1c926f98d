"""The controller's side of `--gpumem-share-gpus`: it answers each worker over a channel."""

from __future__ import annotations

import contextlib
import threading
from functools import partial
from typing import Any

import pytest

from pytest_gpumem.parallel.admission import Admission

CHANNEL = "gpumem_admission"


class Broker:
    def __init__(self) -> None:
        self._admission = Admission()
        self._channels: dict[str, Any] = {}
        self._finished: set[str] = set()
        self._lock = threading.Lock()  # each worker's messages arrive on a thread of their own

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        worker = node.gateway.id
        channel = self._channels[worker] = node.workerinput[CHANNEL] = node.gateway.newchannel()
        channel.setcallback(partial(self._receive, worker), endmarker=None)

    def _receive(self, worker: str, message: dict[str, Any] | None) -> None:
        admission = self._admission
        with self._lock:
            if message is None:
                # A worker that has finished keeps its context until the whole run ends.
                if worker not in self._finished:
                    admission.leave(worker)
            else:
                admission.offer(message["capacity"])
                admission.rest(worker, message["held"], message["can_shed"])
                if message["claim"] is not None:
                    admission.ask(worker, message["claim"])
                if message["finished"]:
                    admission.withdraw(worker)
                    self._finished.add(worker)
            for other, answer in admission.decide().items():
                with contextlib.suppress(OSError):  # it has died, and its own thread will say so
                    self._channels[other].send(answer)
