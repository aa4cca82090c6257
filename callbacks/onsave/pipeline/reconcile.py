"""Moves a run's records forward. The worker, the follow-up job and `onsave sync` all come through here.

The work is split into lanes, each with a thread and a lease of its own, so that a long upload delays no score.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from filelock import SoftFileLease, Timeout

from onsave.base.logging import logger
from onsave.jobs.schedulers import open_scheduler
from onsave.ledger.ledger import Ledger
from onsave.ledger.view import RunView
from onsave.pipeline import final_model
from onsave.pipeline.backlog import Backlog, Goal
from onsave.pipeline.chores import Chores
from onsave.pipeline.dispatch import Dispatch
from onsave.pipeline.uploads import Uploads
from onsave.settings.parse import stored_settings
from onsave.stores.open import bound_hub_calls, open_store

_LEASE_SECONDS = 15  # how long a holder that died on another host keeps others waiting
_TICK = 0.05


class Lane(Protocol):
    name: str

    def advance(self, view: RunView, last_pass: bool) -> None:
        """Do what can be done now. On the last pass nothing is put off for later."""


def lanes_of(ledger: Ledger) -> list[Lane]:
    settings = stored_settings(ledger.read_run().settings)
    bound_hub_calls(settings)
    uploads = Uploads(ledger, settings, open_store(settings, ledger))
    return [Dispatch(ledger, open_scheduler), uploads, Chores(ledger, settings)]


def lease(ledger: Ledger, lane: str) -> SoftFileLease:
    """Only avoids double work. It needs no `flock`, and correctness rests on parent commits and job names."""
    return SoftFileLease(ledger.root / f"{lane}.lease", lease_duration=_LEASE_SECONDS, thread_local=False)


def reconcile(
    ledger: Ledger,
    goal: Goal,
    patience: float,
    *,
    more_to_come: Callable[[], bool] = lambda: False,
    show: Callable[[Backlog], None] = lambda backlog: None,
) -> None:
    """Work until the goal is reached, or until nothing has moved for `patience` seconds."""
    runners = [_Runner(ledger, lane) for lane in lanes_of(ledger)]
    with _running(runners):
        while more_to_come():
            time.sleep(4 * _TICK)
        final_model.release(ledger)
        reached = _wait_for(ledger, goal, patience, show)
        for runner in runners:
            if reached or runner.lane.name == Chores.name:  # the others may be stuck in a call that is not answered
                runner.finish()


def _wait_for(ledger: Ledger, goal: Goal, patience: float, show: Callable[[Backlog], None]) -> bool:
    last_progress, deadline = None, 0.0
    for backlog in watch(ledger):
        show(backlog)
        if backlog.has_reached(goal):
            break
        if (progress := ledger.progress.read()) != last_progress or backlog.waits_for_jobs(goal):
            last_progress, deadline = progress, time.monotonic() + patience
        elif time.monotonic() > deadline:
            return False
    return True


def watch(ledger: Ledger) -> Iterator[Backlog]:
    """The backlog, several times a second. The records are read again only when they may have changed."""
    while True:
        seen, backlog, read_at = ledger.changes.read(), Backlog(ledger), time.monotonic()
        while True:
            yield backlog
            time.sleep(_TICK)
            if ledger.changes.read() != seen or time.monotonic() - read_at > 5:
                break


class _Runner:
    def __init__(self, ledger: Ledger, lane: Lane) -> None:
        self.lane = lane
        self.lease = lease(ledger, lane.name)
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._loop, name=lane.name, daemon=True)
        self._ledger = ledger
        self._last_error = ""

    def finish(self) -> None:
        self.stop.set()
        self.thread.join()
        self._advance(last_pass=True)

    def _loop(self) -> None:
        changed_at = time.monotonic()
        while not self.stop.is_set():
            seen = self._ledger.changes.read()
            self._advance(last_pass=False)
            # Jobs end and faults pass without a word, so look again: soon after a change, rarely in a long quiet.
            again_at = time.monotonic() + min(max(0.2, (time.monotonic() - changed_at) / 20), 30)
            while not self.stop.wait(_TICK) and time.monotonic() < again_at:
                if self._ledger.changes.read() != seen:
                    changed_at = time.monotonic()
                    break

    def _advance(self, last_pass: bool) -> None:
        try:
            with self.lease.acquire(timeout=_LEASE_SECONDS + 5 if last_pass else 0):
                self.lane.advance(self._ledger.read(), last_pass)
        except Timeout:
            pass  # another process is doing this lane's work
        except Exception as error:
            if self._last_error != repr(error):
                logger.warning(f"a pass over the run's {self.lane.name} failed, and will be tried again: {error!r}")
            self._last_error = repr(error)


@contextmanager
def _running(runners: list[_Runner]) -> Iterator[None]:
    for runner in runners:
        runner.thread.start()
    try:
        yield
    finally:
        for runner in runners:
            runner.stop.set()
            runner.lease.release(force=True)  # its thread may be in the middle of an upload
