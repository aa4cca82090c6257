"""What a job's status and its folder mean for its attempt, and which results they give. This writes nothing."""

from dataclasses import replace
from pathlib import Path

from onsave.base.files import DamagedFile
from onsave.base.logging import redact
from onsave.jobs.folder import LOG, JobStatus, recorded_outcome
from onsave.ledger.job import UNFINISHED
from onsave.ledger.measure import Measure
from onsave.ledger.reading import file_of
from onsave.ledger.records import Attempt, Result
from onsave.ledger.save import Save
from onsave.ledger.view import Has, RunView
from onsave.migration.folder import open_to_read
from onsave.scores.description import with_answers, with_method
from onsave.scores.result import InvalidResult, read_result


def with_status(save: Save, attempt: Attempt, status: JobStatus, retries: int = 0) -> tuple[Attempt, list[Result]]:
    """The results still lack what their answers show: see `with_answers`."""
    attempt = replace(attempt, job_id=status.job_id or attempt.job_id, error=None, waits_for=None, log_tail=None)
    jobs = [save.jobs[name] for name in attempt.benchmarks]
    if all(job.cancelling for job in jobs) and status.ended and status.state != "succeeded":
        return replace(attempt, state="cancelled"), []
    if reason := _why_to_repeat(save, attempt, status):
        return withdrawn(attempt, reason), []
    losses = max(job.losses for job in jobs)
    match status.state:
        case "queued":
            return replace(attempt, state="submitted", waits_for=status.reason or None), []
        case "running":
            return replace(attempt, state="running"), []
        case "cancelled":
            return replace(attempt, state="cancelled", error=status.reason or None), []
        case "lost" if losses < retries:
            return replace(attempt, state="lost", error=status.reason or None), []
        case "lost":
            return _failed(save, attempt, f"lost {losses + 1} times, last because: {status.reason}"), []
        case "failed":
            return _failed(save, attempt, status.reason), []
    try:
        return replace(attempt, state="succeeded"), [_result_of(save, attempt, name) for name in attempt.benchmarks]
    except (InvalidResult, DamagedFile) as error:
        return _failed(save, attempt, str(error)), []
    except OSError as error:
        return replace(attempt, state="running", error=f"it has ended, but its result cannot be read yet: {error}"), []


def withdrawn(attempt: Attempt, reason: str) -> Attempt:
    """An attempt that ended through no fault of its job. A request that still counts gets another."""
    return replace(attempt, state="lost", counts_as_retry=False, error=reason, waits_for=None)


def _why_to_repeat(save: Save, attempt: Attempt, status: JobStatus) -> str | None:
    """None of these can happen to the next attempt, which downloads the revision and has a new command."""
    if attempt.reads_export and status.state in ("succeeded", "failed") and not save.export_is_unchanged():
        if save.export.exists():
            return "the model's files changed while it ran"
        if status.state == "failed":
            return "the model's files were removed for space"
    return "its command no longer exists" if not attempt.can_start and status.state == "failed" else None


def _result_of(save: Save, attempt: Attempt, benchmark: str) -> Result:
    assignment = attempt.benchmarks[benchmark]
    output = read_result(folder := save.job_folder(assignment.folder))
    result = Result(
        benchmark=benchmark,
        request=assignment.request,
        number=assignment.number,
        sequence=attempt.sequence,
        folder=assignment.folder,
        job_id=attempt.job_id,
        measure=Measure(definition=assignment.definition),
        dtype=save.publication.model.get("dtype", "") if save.publication else "",
        scores=output.scores,
        stderr=output.stderr,
        truncated=output.truncated or 0,
    )
    return with_method(result, folder)


def _failed(save: Save, attempt: Attempt, reason: str) -> Attempt:
    return replace(
        attempt, state="failed", error=redact(reason), log_tail=log_tail(save.job_folder(attempt.name) / LOG)
    )


def log_tail(log: Path) -> str | None:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 4000))
            text = file.read(4000).decode(errors="replace")
    except OSError:
        return None
    return "\n".join(redact(text).strip().splitlines()[-15:]) or None


def uncollected(save: Save, *, with_ended: bool = True) -> list[tuple[Attempt, JobStatus]]:
    """The outcomes in the jobs' folders that the records do not show. An ended job may have been run again by hand."""
    found = [(attempt, recorded_outcome(save.job_folder(attempt.name))) for attempt in save.open_attempts]
    for job in save.jobs.values() if with_ended else ():
        if job.attempt and job.state not in (*UNFINISHED, "done"):
            outcome = recorded_outcome(save.job_folder(job.attempt.name))
            if outcome and outcome.state == "succeeded" and outcome.job_id != job.job_id:
                found.append((job.attempt, outcome))
    return [(attempt, outcome) for attempt, outcome in found if outcome]


def show_uncollected(view: RunView, *, read_answers: bool = True) -> RunView:
    """Add what the jobs that have ended will give. The lane decides whether a lost job is submitted again."""
    for save in list(view.having(Has.OPEN_ATTEMPT, Has.FAILED_JOB, Has.CANCELLED_JOB)):
        for attempt, outcome in uncollected(save):
            if outcome.state != "lost":
                attempt, results = with_status(save, attempt, outcome)
                results = [
                    with_answers(each, save.job_folder(each.folder)) if read_answers else each for each in results
                ]
                save.add({file_of(attempt): attempt, **{file_of(result): result for result in results}})
    return view


def read_with_results(output_dir: Path) -> RunView:
    """The records, plus the results of jobs that have ended but are not collected yet."""
    return show_uncollected(open_to_read(output_dir, to_rank=True).read())
