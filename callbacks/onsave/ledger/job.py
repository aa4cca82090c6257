"""The state of one benchmark on one save. It is not stored, but follows from the requests, attempts and results."""

from dataclasses import dataclass
from typing import Literal

from onsave.ledger.records import Assignment, Attempt, Request, Result

JobState = Literal["pending", "submitted", "running", "done", "failed", "cancelled"]
IN_FLIGHT = ("submitted", "running")
UNFINISHED = ("pending", *IN_FLIGHT)
OPEN = ("submitting", "submitted", "running", "succeeded")  # the states of an attempt that may still give a result

_STATE_BY_ATTEMPT: dict[str, JobState] = {
    "submitting": "pending",
    "submitted": "submitted",
    "running": "running",
    "succeeded": "running",  # its result is missing, and is collected again
    "failed": "failed",
    "cancelled": "cancelled",
}


@dataclass(slots=True)
class BenchmarkJob:
    benchmark: str
    request: Request  # the newest that asks for a measurement
    current: Result | None  # the result that belongs on the curve. It stays while another is being measured
    newest: Result | None  # also if it is outdated
    state: JobState = "pending"
    attempt: Attempt | None = None  # the one that serves the request, unless it was lost or has given its result
    cancelling: bool = False  # the user has cancelled it, and its scheduler may not know yet
    error: str | None = None
    losses: int = 0  # attempts lost to node failure or preemption
    next_request: int = 1
    next_attempt: int = 0

    @property
    def result(self) -> Result | None:
        return self.current or self.newest

    @property
    def is_outdated(self) -> bool:
        """Whether it has scores, but none that measure what the benchmark measures now."""
        return self.current is None and self.newest is not None

    @property
    def assignment(self) -> Assignment | None:
        return self.attempt.benchmarks[self.benchmark] if self.attempt else None

    @property
    def plan(self) -> str:
        return assignment.plan if (assignment := self.assignment) else self.request.plan

    @property
    def folder(self) -> str:
        """The name of the folder with its log. Empty if it has not been submitted from this disk."""
        source = self.result if self.state == "done" else self.assignment
        return source.folder if source else ""

    @property
    def job_id(self) -> str | None:
        source = self.result if self.state == "done" else self.attempt
        return source.job_id if source else None

    @property
    def log_tail(self) -> str | None:
        return self.attempt.log_tail if self.attempt and self.state == "failed" else None

    @property
    def scheduler(self) -> str:
        return self.attempt.scheduler if self.attempt else ""


def job_from(
    requests: list[Request], attempts: list[Attempt], results: list[Result], current: Result | None
) -> BenchmarkJob:
    """The records are those of one benchmark, oldest first. The first request asks for a measurement."""
    request = next(each for each in reversed(requests) if each.action == "measure")
    name = request.benchmark
    job = BenchmarkJob(name, request, current, results[-1] if results else None, next_request=requests[-1].number + 1)
    numbers = [attempt.benchmarks[name].number for attempt in attempts] + [result.number for result in results]
    job.next_attempt = max(numbers, default=-1) + 1
    own = [attempt for attempt in attempts if attempt.benchmarks[name].request == request.number]
    job.losses = sum(attempt.state == "lost" and attempt.counts_as_retry for attempt in own)
    if (current and not request.force) or any(result.request == request.number for result in results):
        job.state = "done"
        return job
    job.error = own[-1].error if own else None
    if own and own[-1].state != "lost":
        job.attempt, job.state = own[-1], _STATE_BY_ATTEMPT[own[-1].state]
    if requests[-1].action == "cancel":
        job.cancelling = job.attempt is not None and job.state in UNFINISHED
        if not job.cancelling:
            job.state, job.error = "cancelled", None
    return job
