"""Updates a job's record from its status in the scheduler and from its result file."""

from dataclasses import asdict, replace
from pathlib import Path

from onsave.base.logging import redact
from onsave.jobs.folder import JobStatus, recorded_outcome
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import UNFINISHED, JobRecord
from onsave.ledger.view import Entry, RunView
from onsave.scores.result import InvalidResult, read_result

_ALWAYS = 10**6  # retries; the next attempt downloads the revision, so this cannot repeat


def with_status(entry: Entry, job: JobRecord, status: JobStatus, retries: int = 0) -> JobRecord:
    job = replace(job, job_id=status.job_id or job.job_id, error=None, waits_for=None)
    if job.reads_export and status.state in ("succeeded", "failed") and not entry.export_is_unchanged():
        if entry.export.exists():
            status, retries = replace(status, state="lost", reason="the model's files changed while it ran"), _ALWAYS
        elif status.state == "failed":
            status, retries = replace(status, state="lost", reason="the model's files were removed for space"), _ALWAYS
    if job.cancelling and status.ended and status.state != "succeeded":
        return as_cancelled(job)
    match status.state:
        case "queued":
            return replace(job, state="submitted", waits_for=status.reason or None)
        case "running":
            return replace(job, state="running")
        case "cancelled":
            return replace(job, state="cancelled", error=status.reason or None)
        case "lost" if job.losses < retries:
            return replace(next_attempt(job), losses=job.losses + 1, error=status.reason or None)
        case "lost":
            return _failed(entry, job, f"lost {job.losses + 1} times, last because: {status.reason}")
        case "failed":
            return _failed(entry, job, status.reason)
    try:
        result = read_result(entry.job_folder(job))
    except InvalidResult as error:
        return _failed(entry, job, str(error))
    except OSError as error:
        return replace(job, state="running", error=f"it has ended, but its result cannot be read yet: {error}")
    return replace(
        job,
        state="done",
        scores=result.scores,
        stderr=result.stderr,
        truncated=result.truncated or 0,
        previous={},
        cancelling=False,
        log_tail=None,
    )


def new_outcome(entry: Entry, job: JobRecord) -> JobStatus | None:
    """An outcome in the job's folder that its record does not show yet."""
    if not job.name or job.state == "done" or not (outcome := recorded_outcome(entry.job_folder(job))):
        return None
    is_run_again_by_hand = outcome.state == "succeeded" and outcome.job_id != job.job_id
    return outcome if job.state in UNFINISHED or is_run_again_by_hand else None


def with_outcome(entry: Entry, job: JobRecord) -> JobRecord:
    """The record, with the result of a job that has ended. The lane decides whether a lost job is submitted again."""
    outcome = new_outcome(entry, job)
    return with_status(entry, job, outcome) if outcome and outcome.state != "lost" else job


def as_cancelled(job: JobRecord, reason: str | None = None) -> JobRecord:
    return replace(job, state="cancelled", cancelling=False, error=reason, waits_for=None, log_tail=None)


def next_attempt(job: JobRecord, plan: str | None = None) -> JobRecord:
    """A new attempt has a new name, so that the scheduler's entry for the last one is not mistaken for it."""
    previous = asdict(job) if job.state == "done" else job.previous  # a score stays until its replacement has one
    return JobRecord(benchmark=job.benchmark, plan=plan or job.plan, attempt=job.attempt + 1, previous=previous)


def _failed(entry: Entry, job: JobRecord, reason: str) -> JobRecord:
    return replace(job, state="failed", cancelling=False, error=redact(reason), log_tail=log_tail(entry.job_log(job)))


def log_tail(log: Path) -> str | None:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 4000))
            text = file.read(4000).decode(errors="replace")
    except OSError:
        return None
    return "\n".join(redact(text).strip().splitlines()[-15:]) or None


def read_with_results(output_dir: Path) -> RunView:
    """The records, plus the results of jobs that have ended but are not collected yet. This writes nothing."""
    view = Ledger(output_dir).read()
    for entry in view.entries:
        for name, job in entry.job_records.items():
            entry.job_records[name] = with_outcome(entry, job)
    return view
