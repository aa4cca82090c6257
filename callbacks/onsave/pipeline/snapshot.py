"""A run as it stands, for commands that only read."""

from pathlib import Path

from onsave.jobs.outcome import recorded_outcome
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import UNFINISHED
from onsave.ledger.view import RunView
from onsave.pipeline.collect import updated


def snapshot(output_dir: Path) -> RunView:
    """The records, and the results of jobs that have ended since anything last collected them."""
    view = Ledger(output_dir).read()
    for entry in view.entries:
        for name, job in entry.jobs.items():
            outcome = job.name and job.state in UNFINISHED and recorded_outcome(entry.job_folder(job))
            if outcome and outcome.state != "lost":  # whether that is tried again is for `sync` to decide
                entry.jobs[name] = updated(entry, job, outcome)
    return view
