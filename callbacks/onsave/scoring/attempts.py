"""Records what has become of a job. This is the writer of `Attempt` and `Result`."""

from onsave.base.files import remove_folder
from onsave.base.logging import logger
from onsave.evaluate.model_folder import SCRATCH
from onsave.jobs.folder import JobStatus
from onsave.ledger.ledger import Ledger
from onsave.ledger.reading import file_of
from onsave.ledger.records import Attempt, Result
from onsave.ledger.save import Save
from onsave.scores.description import with_answers
from onsave.scores.items import keep_written_items
from onsave.scoring.collect import with_status


def record_status(ledger: Ledger, save: Save, attempt: Attempt, status: JobStatus, retries: int) -> None:
    if status.ended:  # a job that was killed leaves its copy of the model behind
        remove_folder(save.job_folder(attempt.name) / SCRATCH)
    ledger.require_unchanged(save, attempt)  # this process may have stalled
    attempt, results = with_status(save, attempt, status, retries)
    for result in results:
        if warning := keep_written_items(folder := save.job_folder(result.folder)):
            logger.warning(f"{result.benchmark} at step {save.step}: {warning}")
        record_result(ledger, save, with_answers(result, folder))
    record_attempt(ledger, save, attempt)


def record_result(ledger: Ledger, save: Save, result: Result) -> None:
    if file_of(result) not in save.records:
        ledger.write_result(save, result)
        logger.debug(f"{result.benchmark} of step {save.step} is done: {result.scores}")


def record_attempt(ledger: Ledger, save: Save, attempt: Attempt) -> None:
    if attempt == (before := save.records.get(file_of(attempt))):
        return
    ledger.write_attempt(save, attempt)
    if attempt.state != (before.state if isinstance(before, Attempt) else "submitting"):
        ledger.progress.beat()
        names = ", ".join(attempt.benchmarks)
        if attempt.state == "cancelled":
            logger.debug(f"{names} of step {save.step} is cancelled: {attempt.error or 'on request'}")
        if attempt.state == "failed":
            logger.error(f"{names} failed at step {save.step}: {attempt.error}")
