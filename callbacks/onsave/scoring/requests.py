"""Commands ask for jobs and cancel them here, and `DispatchLane` acts on that. This is the writer of `Request`."""

from onsave.ledger.job import BenchmarkJob
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import Request
from onsave.ledger.save import Save


def request_job(ledger: Ledger, save: Save, benchmark: str, plan: str, *, force: bool = False) -> None:
    """It replaces the earlier request, whose job is stopped. A score stays until there is a new one."""
    number = job.next_request if (job := save.jobs.get(benchmark)) else 1
    ledger.write_request(save, Request(benchmark=benchmark, number=number, plan=plan, force=force))


def request_retry(ledger: Ledger, save: Save, job: BenchmarkJob) -> None:
    request_job(ledger, save, job.benchmark, job.plan, force=job.request.force)


def request_cancel(ledger: Ledger, save: Save, job: BenchmarkJob) -> None:
    ledger.write_request(save, Request(benchmark=job.benchmark, number=job.next_request, action="cancel"))
