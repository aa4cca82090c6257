"""Finishes a run's work from outside the training process."""

from onsave.ledger.ledger import Ledger
from onsave.pipeline.backlog import STATE_NOTE, Backlog, Goal
from onsave.pipeline.collect import another_attempt
from onsave.pipeline.dispatch import Dispatch
from onsave.pipeline.intake import Intake
from onsave.pipeline.reconcile import lease, reconcile
from onsave.pipeline.summary import progress_bar, summarize
from onsave.pipeline.uploads import reopen
from onsave.settings.parse import stored_settings


def sync(ledger: Ledger, goal: Goal, *, patience: float | None = None, retry_failed: bool = False) -> Backlog:
    settings = stored_settings(ledger.read_run().settings)
    if settings.publishes:
        Intake(ledger).adopt()
    try_again(ledger)
    if retry_failed:
        _retry_everything(ledger)
    with progress_bar() as show:
        reconcile(ledger, goal, settings.drain_timeout if patience is None else patience, show=show)
    summarize(backlog := Backlog(ledger))
    return backlog


def try_again(ledger: Ledger) -> None:
    """Reopen what was waiting for a person. That somebody has started onsave again may mean that it is mended."""
    reopen(ledger, [entry for entry in ledger.read().in_state("failed") if entry.push.blocked])
    if ledger.read_note(STATE_NOTE).get("failed"):
        ledger.write_note(STATE_NOTE, None)


def _retry_everything(ledger: Ledger) -> None:
    with lease(ledger, Dispatch.name):
        backlog, intake = Backlog(ledger), Intake(ledger)
        reopen(ledger, backlog.failed)
        for entry in backlog.lost:
            intake.take_again(entry)
        for entry, job in backlog.failed_jobs:
            if entry.state == "published":
                ledger.write_job(entry, another_attempt(job))
