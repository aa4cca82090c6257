"""`onsave cancel`."""

import shlex

import typer

from onsave.base.errors import Exit
from onsave.base.logging import counted, logger, logging_to
from onsave.cli.folders import open_to_write
from onsave.cli.options import Benchmarks, Out, Steps
from onsave.scoring.selection import Selection


def cancel(out: Out, step: Steps = None, benchmark: Benchmarks = None) -> None:
    """Cancel the jobs that have no score yet. --benchmark without --step also drops it from later checkpoints."""
    from onsave.jobs.schedulers import open_scheduler
    from onsave.scoring.cancel import cancel_jobs

    ledger, selection = open_to_write(out), Selection(step or (), benchmark or ())
    with logging_to(ledger.worker_log):
        jobs = cancel_jobs(ledger, selection, open_scheduler)
    for save, job in jobs:
        print(f"{job.benchmark} at step {save.step}: {'cancelling' if job.cancelling else job.state}")
    if not jobs:
        logger.info("there is no job to cancel.")
    if benchmark and not step:
        logger.info(f"dropped from the run: {', '.join(benchmark)}. The scores so far are kept.")
    if jobs or (benchmark and not step):
        steps = step or ([] if benchmark else sorted({save.step for save, _ in jobs}))
        flags = [*(f"--step={each}" for each in steps), *(f"--benchmark={name}" for name in benchmark or ())]
        logger.info(f"to undo this: {shlex.join(['onsave', 'bench', str(ledger.output_dir), *flags])}")
    if waiting := sum(job.cancelling for _, job in jobs):
        finish = shlex.join(["onsave", "sync", str(ledger.output_dir), "--wait"])
        logger.warning(f"{counted(waiting, 'job')} may still be running. The worker cancels them, or else: {finish}")
        raise typer.Exit(Exit.PENDING)
