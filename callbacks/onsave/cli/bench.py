import os
from pathlib import Path
from typing import Annotated

import typer

from onsave.base.errors import BadInput, warn_or_raise
from onsave.base.logging import counted, logger
from onsave.cli.options import Out, Wait
from onsave.ledger.backlog import Goal
from onsave.ledger.ledger import Ledger


def bench(
    out: Out,
    config: Annotated[Path, typer.Option(help="The recipe whose benchmarks are run.", show_default=False)],
    model: Annotated[str | None, typer.Option(help="Score this Hub model, and keep the records in OUT.")] = None,
    revision: Annotated[str | None, typer.Option(help="Its branch, tag or commit. Default: main.")] = None,
    step: Annotated[
        int | None, typer.Option(min=0, help="Its place on the curve. Default: its own step, or 0.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the job scripts, and submit nothing.")] = False,
    wait: Wait = False,
) -> None:
    """Run a recipe's benchmarks on the revisions that lack them."""
    from onsave.pipeline import backfill
    from onsave.pipeline.reconcile import sync
    from onsave.run.preflight import job_problems
    from onsave.settings.recipe import apply_environment, read_recipe

    ledger, recipe = Ledger(out), read_recipe(config)
    apply_environment(recipe)
    warn_or_raise(recipe.problems)
    if not recipe.settings.benchmarks:
        raise BadInput(f"{config} lists no benchmarks. Add a benchmarks key.")
    if not model and (revision or step is not None):
        raise BadInput("--revision and --step go with --model.")
    if recipe.settings.token:
        os.environ["HF_TOKEN"] = recipe.settings.token  # jobs get the token through the environment only
    view = backfill.view_or_new(ledger) if model else ledger.read()
    settings = backfill.with_stored_scheduling(recipe.settings, view)
    warn_or_raise(recipe.locate(job_problems(settings, ledger)))
    entries = view.in_state("published")
    if model:
        entries = [backfill.entry_for_hub_model(ledger, view, settings, model, revision or "main", step)]
    if dry_run:
        tasks = list(backfill.missing_tasks(entries, settings, None))
        for task, script in backfill.scripts(ledger, view, tasks, settings):
            print(f"# {task.benchmark} at step {task.entry.step}\n{script}")
        logger.info(f"{counted(len(tasks), 'job')} would be submitted.")
        return
    logger.info(counted(backfill.enqueue_missing(ledger, view, entries, settings), "new job") + ".")
    backlog = sync(ledger, Goal.ALL_JOBS_ENDED if wait else Goal.SUBMITTED)
    raise typer.Exit(backlog.exit_status(count_running=wait))
