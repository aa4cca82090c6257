"""What a run still has to do, and what has gone wrong, according to its records."""

import time
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property

from onsave.base.errors import Exit
from onsave.base.files import UnreadableFile
from onsave.base.schedulers import backend_of
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import IN_FLIGHT, FrontPageNote, JobRecord
from onsave.ledger.view import Entry, RunView

_LONG_WAIT = 120  # seconds


class Goal(Enum):
    """How far to go before returning. Each includes those before it."""

    IDLE = auto()  # everything is published, or the store has asked for a long wait
    SUBMITTED = auto()  # everything is published, and every job is with its scheduler
    LOCAL_JOBS_ENDED = auto()
    ALL_JOBS_ENDED = auto()


class Backlog:
    def __init__(self, ledger: Ledger, view: RunView | None = None) -> None:
        self.ledger = ledger
        self.view = view = view or ledger.read()
        self.pending = view.in_state("pending")
        self.failed = view.in_state("failed")
        self.lost = [entry for entry in view.entries if entry.is_lost]
        self.state = state_to_send(ledger, view)
        self.state_error = upload.error if view.unsent_states and (upload := ledger.state_upload.read()) else None
        self.final_model = ledger.final_model.read()
        jobs = [(entry, job) for entry in view.in_state("published", "pruned") for job in entry.jobs.values()]
        self.unsubmitted = [job for _, job in jobs if job.state == "pending"]
        self.in_flight = [job for _, job in jobs if job.state in IN_FLIGHT]
        self.done = [job for _, job in jobs if job.state == "done"]
        self.failed_jobs = [(entry, job) for entry, job in jobs if job.state == "failed" and not entry.abandoned]

    @property
    def outdated(self) -> list[tuple[Entry, JobRecord]]:
        """Scores of an earlier definition that can be measured again, and that no job is replacing."""
        finished = ((entry, job) for entry in self.view.curve for job in entry.job_records.values())
        return [
            (e, job) for e, job in finished if job.state == "done" and e.is_outdated(job) and e.state == "published"
        ]

    @property
    def not_before(self) -> float:
        """The time until which the store has asked us to wait, in seconds since the epoch. 0 if it has not."""
        upload = self.ledger.state_upload.read()
        return max([upload.retry_at if upload else 0, *(entry.push.retry_at for entry in self.pending)])

    @cached_property
    def front_page(self) -> FrontPageNote:
        """No goal includes the work that it shows as put off. Only follow-up jobs, which hold no GPU, wait for that."""
        return self.ledger.front_page.read() or FrontPageNote()

    @property
    def awaits_final_model(self) -> bool:
        return self.final_model is not None and self.final_model.state != "failed"

    @property
    def awaits_uploads(self) -> bool:
        return bool(self.pending or self.state or self.awaits_final_model)

    @property
    def is_over(self) -> bool:
        """Whether training has ended, and no upload or job is left."""
        return self.view.has_ended and self.has_reached(Goal.ALL_JOBS_ENDED)

    def has_reached(self, goal: Goal) -> bool:
        if goal is Goal.IDLE:
            return not self.awaits_uploads or (self._is_told_to_wait and not self.awaits_final_model)
        return not (
            self.awaits_uploads or self.waits_for_jobs(goal) or (self.unsubmitted and not self._is_at_max_jobs())
        )

    def waits_for_jobs(self, goal: Goal) -> bool:
        """Whether the goal depends on running jobs. No timeout applies to those."""
        if goal is Goal.ALL_JOBS_ENDED:
            return bool(self.in_flight)
        local_jobs_count = goal is Goal.LOCAL_JOBS_ENDED or bool(self.unsubmitted)
        return local_jobs_count and any(backend_of(job.scheduler).runs_here for job in self.in_flight)

    def exit_status(self, *, count_running: bool = True) -> Exit:
        if self.awaits_uploads or self.unsubmitted or (count_running and self.in_flight):
            return Exit.FAILED if any(entry.push.blocked for entry in self.failed) else Exit.PENDING
        wrong = self.failed or self.lost or self.failed_jobs or self.view.damaged or self.state_error
        return Exit.FAILED if wrong or self.final_model else Exit.OK

    @cached_property
    def _is_told_to_wait(self) -> bool:
        return self.not_before > time.time() + _LONG_WAIT

    def _is_at_max_jobs(self) -> bool:
        return all(
            self._max_jobs_of(job) <= len(self.in_flight) for job in {j.plan: j for j in self.unsubmitted}.values()
        )

    def _max_jobs_of(self, job: JobRecord) -> float:
        with suppress(UnreadableFile, KeyError):
            return self.ledger.read_plan(job.plan)["scheduling"]["max_jobs"]
        return float("inf")


def state_to_send(ledger: Ledger, view: RunView) -> Entry | None:
    """The save with the newest training state, unless its upload has failed for good."""
    if not (unsent := view.unsent_states):
        return None
    upload = ledger.state_upload.read()
    return None if upload and upload.failed == unsent[-1].save.save_id else unsent[-1]
