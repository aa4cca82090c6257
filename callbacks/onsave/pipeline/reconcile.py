"""Does the work that a run's records show as pending. The worker, the follow-up job and `onsave sync` all use this.

The work is split into three lanes. Each has its own thread and lease, so that a long upload delays no score.
A lease only avoids double work: parent commits, job names and the way records are written keep the results right.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from onsave.base.errors import OnsaveError
from onsave.base.logging import logger, logging_to
from onsave.jobs.schedulers import open_scheduler
from onsave.ledger.backlog import Backlog, Goal
from onsave.ledger.heartbeat import keep_beating
from onsave.ledger.lease import LEASE_SECONDS, Lease, lane_lease
from onsave.ledger.ledger import ACTIVITY_SECONDS, Ledger, RecordChanged
from onsave.ledger.view import RunView
from onsave.pipeline import final_model
from onsave.pipeline.collect import next_attempt
from onsave.pipeline.dispatch import DispatchLane
from onsave.pipeline.intake import Intake
from onsave.pipeline.maintenance import MaintenanceLane
from onsave.pipeline.publish import PublishLane, mark_pending
from onsave.pipeline.summary import progress_bar, summarize
from onsave.settings.parse import stored_settings
from onsave.stores.registry import open_store

_TICK = 0.05


class Lane(Protocol):
    name: str  # of its lease
    label: str  # in messages

    def advance(self, view: RunView, last_pass: bool) -> None:
        """Do what can be done now. The last pass postpones nothing."""


def lanes_of(ledger: Ledger) -> list[Lane]:
    settings = stored_settings(ledger.read_run().settings)
    (store := open_store(settings, ledger)).set_timeouts()
    return [
        DispatchLane(ledger, open_scheduler),
        PublishLane(ledger, settings, store),
        MaintenanceLane(ledger, settings),
    ]


def reconcile(
    ledger: Ledger,
    goal: Goal,
    timeout: float,
    *,
    is_training: Callable[[], bool] = lambda: False,
    show: Callable[[Backlog], None] = lambda backlog: None,
) -> bool:
    """Work until the goal is reached, and return True. Return False after `timeout` seconds without progress."""
    lanes = [_LaneThread(ledger, lane) for lane in lanes_of(ledger)]

    def on_tick(backlog: Backlog) -> None:
        _require_alive(lanes)
        show(backlog)

    with _running(ledger, lanes):
        while is_training():
            _require_alive(lanes)
            time.sleep(4 * _TICK)
        final_model.make_ready(ledger)
        reached = _wait_for(ledger, goal, timeout, on_tick)
        for each in lanes:
            if reached or each.lane.name == MaintenanceLane.name:  # the others may hang in a network call
                each.finish()
    return reached


def _require_alive(lanes: list["_LaneThread"]) -> None:
    """Without one of its threads the process would look healthy and do nothing. If it ends, it is restarted."""
    for each in lanes:
        if not each.thread.is_alive():
            raise OnsaveError(f"the thread for {each.lane.label} has died. Run the command again.")


def _wait_for(ledger: Ledger, goal: Goal, timeout: float, show: Callable[[Backlog], None]) -> bool:
    last_progress, deadline = None, 0.0
    for backlog in watch_backlog(ledger):
        show(backlog)
        if backlog.has_reached(goal):
            break
        if (progress := ledger.progress.read()) != last_progress or backlog.waits_for_jobs(goal):
            last_progress, deadline = progress, time.monotonic() + timeout
        elif time.monotonic() > deadline:
            return False
    return True


def watch_backlog(ledger: Ledger) -> Iterator[Backlog]:
    """The backlog, several times a second. The records are read again only when they may have changed."""
    while True:
        seen, backlog, read_at = ledger.changes.read(), Backlog(ledger), time.monotonic()
        while True:
            yield backlog
            time.sleep(_TICK)
            if ledger.changes.read() != seen or time.monotonic() - read_at > 5:
                break


class _LaneThread:
    def __init__(self, ledger: Ledger, lane: Lane) -> None:
        self.lane = lane
        self.lease = Lease(ledger.root / f"{lane.name}.lease")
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
            # Nothing signals a finished job or the end of an outage, so poll, with backoff.
            again_at = time.monotonic() + min(max(0.2, (time.monotonic() - changed_at) / 20), 30)
            while not self.stop.wait(_TICK) and time.monotonic() < again_at:
                if self._ledger.changes.read() != seen:
                    changed_at = time.monotonic()
                    break

    def _advance(self, last_pass: bool) -> None:
        try:
            if self._ledger.exists() and self.lease.acquire(timeout=LEASE_SECONDS + 5 if last_pass else 0):
                try:
                    self.lane.advance(self._ledger.read(), last_pass)
                finally:
                    self.lease.release()
        except RecordChanged:
            pass  # another process has done this work, and the next pass reads its records
        except Exception as error:
            if self._last_error != repr(error):
                message = f"{self.lane.label} failed, and will be tried again: {error!r}"
                logger.warning(message, exc_info=True)
            self._last_error = repr(error)


@contextmanager
def _running(ledger: Ledger, lanes: list[_LaneThread]) -> Iterator[None]:
    ledger.show_activity()
    for each in lanes:
        each.thread.start()
    try:
        with keep_beating(ledger.show_activity, every=ACTIVITY_SECONDS):
            yield
    finally:
        ledger.show_activity(False)
        for each in lanes:
            each.stop.set()
            each.lease.release()  # its thread may be in the middle of an upload


def sync(ledger: Ledger, goal: Goal, *, timeout: float | None = None, retry_failed: bool = False) -> Backlog:
    """Finish a run's work from outside the training process, and print a summary."""
    settings = stored_settings(ledger.read().run.settings)  # all records, so that a later format is refused at once
    if settings.publishes:
        Intake(ledger).adopt()
    retry_blocked(ledger)
    if retry_failed:
        _retry_everything(ledger)
    with progress_bar() as show, logging_to(ledger.worker_log):
        reconcile(ledger, goal, settings.drain_timeout if timeout is None else timeout, show=show)
    summarize(backlog := Backlog(ledger))
    return backlog


def retry_blocked(ledger: Ledger) -> None:
    """Retry the uploads that the store refused. The user may have fixed the token or the quota before this start."""
    mark_pending(ledger, [entry for entry in ledger.read().in_state("failed") if entry.push.blocked])
    if (upload := ledger.state_upload.read()) and upload.failed:
        ledger.state_upload.remove()


def _retry_everything(ledger: Ledger) -> None:
    with lane_lease(ledger.root, DispatchLane.name):
        backlog, intake = Backlog(ledger), Intake(ledger)
        mark_pending(ledger, backlog.failed)
        for entry in backlog.lost:
            intake.retry_skipped(entry)
        for entry, job in backlog.failed_jobs:
            if entry.state == "published":
                ledger.write_job(entry, next_attempt(job))
