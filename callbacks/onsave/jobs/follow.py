"""Submits a job and stays with it, as if it ran in the foreground."""

import codecs
import sys
import time
from pathlib import Path

from onsave.base.errors import Exit
from onsave.base.logging import logger
from onsave.jobs.folder import LOG
from onsave.jobs.job import Job, Scheduler, SchedulerUnavailable
from onsave.jobs.outcome import JobStatus, recorded_outcome

_POLL_SECONDS = 0.2
_LONGEST_PAUSE = 30  # between questions to the scheduler


def submit(scheduler: Scheduler, job: Job) -> str:
    try:
        job_id = scheduler.submit(job, {})
    except SchedulerUnavailable as error:
        raise SchedulerUnavailable(f'{error}\nLook for a job named "{job.name}" before you launch again.') from None
    if job_id is None:
        raise SchedulerUnavailable("you have as many jobs as you may submit. Launch again when one has ended.")
    logger.info(f"submitted job {job_id}. Its log is {job.folder / LOG}")
    return job_id


def follow(scheduler: Scheduler, job: Job, job_id: str) -> int:
    """Show the job's log until it ends, and return its exit status."""
    logger.info("Ctrl-C cancels the job. It goes on if this terminal closes.")
    try:
        status = _wait(scheduler, job)
    except KeyboardInterrupt:
        scheduler.cancel(job_id, job.folder)
        raise
    if status.state != "succeeded":
        logger.error(f"job {job_id} did not succeed: {status.reason}")
    return Exit.FAILED if status.exit_status is None else status.exit_status


class _Echo:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._shown = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a read may end inside a character

    def show_new(self) -> None:
        if self._log.exists():
            with self._log.open("rb") as log:
                log.seek(self._shown)
                sys.stdout.write(self._decoder.decode(log.read()))
                self._shown = log.tell()
            sys.stdout.flush()


def _wait(scheduler: Scheduler, job: Job) -> JobStatus:
    echo = _Echo(job.folder / LOG)
    pause, ask_at, told = 2.0, time.monotonic() + 2, set()
    while not (status := recorded_outcome(job.folder)):
        if time.monotonic() > ask_at:
            if (news := _ask(scheduler, job)) and news not in told:
                logger.info(news)
                told.add(news)
            pause = min(pause * 2, _LONGEST_PAUSE)
            ask_at = time.monotonic() + pause
        echo.show_new()
        time.sleep(_POLL_SECONDS)
    echo.show_new()
    return status


def _ask(scheduler: Scheduler, job: Job) -> str | None:
    """What the job is waiting for, if anything. Asking records an end that the job could not record itself."""
    try:
        status = scheduler.look_up({job.name: job.folder}).get(job.name)
    except SchedulerUnavailable as error:
        return str(error)
    return f"the job is queued: {status.reason}" if status and status.state == "queued" and status.reason else None
