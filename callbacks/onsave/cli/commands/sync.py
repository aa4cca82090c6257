from typing import Annotated

import typer

from onsave.base.errors import Exit
from onsave.cli.folders import open_to_write
from onsave.cli.options import Out, Wait
from onsave.ledger.backlog import Goal


def sync(
    out: Out,
    wait: Wait = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep working until training and its jobs have ended.")
    ] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Try failed and skipped work again.")] = False,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Seconds without progress before giving up. Default: drain_timeout.")
    ] = None,
) -> None:
    """Finish what is pending: uploads, submissions and scores."""
    from onsave.worker.reconcile import sync as sync_run
    from onsave.worker.summary import is_destination_empty
    from onsave.worker.watch import watch as watch_run

    goal = Goal.ALL_JOBS_ENDED if wait else Goal.SUBMITTED
    if watch:
        backlog = watch_run(open_to_write(out), timeout=timeout, retry_failed=retry_failed)
    else:
        backlog = sync_run(open_to_write(out), goal, timeout=timeout, retry_failed=retry_failed)
    raise typer.Exit(Exit.FAILED if is_destination_empty(backlog) else backlog.exit_status())
