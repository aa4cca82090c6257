"""`onsave cancel`. The request is recorded first, so that it holds even if the scheduler does not answer."""

from collections.abc import Callable
from dataclasses import replace

from onsave.jobs.job import Scheduler
from onsave.ledger.lease import lane_lease
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import UNFINISHED, JobRecord
from onsave.ledger.view import Entry
from onsave.scoring.collect import as_cancelled, with_outcome
from onsave.scoring.dispatch import DispatchLane
from onsave.scoring.selection import Selection
from onsave.settings.run import Settings


def cancel_jobs(
    ledger: Ledger, selection: Selection, open_scheduler: Callable[[Settings], Scheduler]
) -> list[tuple[Entry, JobRecord]]:
    """Returns the jobs as they are afterwards. Those that are still unfinished wait for their scheduler's answer.

    A benchmark that is named without a step is dropped from the run, so later checkpoints get no job for it.
    """
    selection.check(ledger.read())
    with lane_lease(ledger.root, DispatchLane.name):
        for name, current in ledger.read().benchmarks.items():
            if name in selection.benchmarks and not selection.steps:
                ledger.write_current_benchmark(replace(current, cancelled=True))
        view, chosen = ledger.read(), []
        for entry, recorded in selection.jobs(view.entries):
            job = with_outcome(entry, recorded)
            if job.state in UNFINISHED or (job.state == "failed" and (selection.benchmarks or selection.steps)):
                may_be_queued = job.name and job.state in UNFINISHED
                ledger.write_job(entry, replace(job, cancelling=True) if may_be_queued else as_cancelled(job))
                chosen.append((entry, job.benchmark))
        DispatchLane(ledger, open_scheduler).stop_cancelled_jobs(view)
    return [(entry, entry.jobs[benchmark]) for entry, benchmark in chosen]
