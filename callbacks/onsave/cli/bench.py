import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onsave.base.errors import BadInput, warn_or_raise
from onsave.base.logging import counted, logger
from onsave.cli.options import Out, Wait
from onsave.ledger.backlog import Goal
from onsave.ledger.ledger import Ledger
from onsave.ledger.view import RunView

if TYPE_CHECKING:
    from onsave.settings.run import Settings


def bench(
    out: Out,
    config: Annotated[Path | None, typer.Option(help="A recipe with benchmarks. Default: the run's own.")] = None,
    model: Annotated[str | None, typer.Option(help="Score this Hub model, and keep the records in OUT.")] = None,
    revision: Annotated[str | None, typer.Option(help="Its branch, tag or commit. Default: main.")] = None,
    step: Annotated[
        int | None, typer.Option(min=0, help="Its place on the curve. Default: its own step, or 0.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the job scripts, and submit nothing.")] = False,
    wait: Wait = False,
) -> None:
    """Run benchmarks on the revisions that lack their scores, or have outdated ones."""
    from onsave.pipeline import backfill
    from onsave.pipeline.reconcile import sync
    from onsave.settings.parse import stored_settings

    if not model and (revision or step is not None):
        raise BadInput("--revision and --step go with --model.")
    ledger = Ledger(out)
    view = backfill.view_or_new(ledger) if model and config else ledger.read()
    if config:
        settings = _settings_of(config, ledger, view)
        plans = backfill.plans_of_recipe(settings, None if dry_run else ledger.objects)
    else:
        settings, plans = stored_settings(view.run.settings), backfill.plans_of_run(ledger, view)
        if not plans:
            raise BadInput(f"the run in {out} has no benchmarks. Give a recipe that lists some, with --config.")
    entries = [entry for entry in view.curve if entry.state == "published"]
    if model:
        entries = [backfill.entry_for_hub_model(ledger, view, settings, model, revision or "main", step)]
    if dry_run:
        tasks = list(backfill.missing_tasks(entries, plans))
        for task, script in backfill.scripts(ledger, view, tasks):
            print(f"# {task.benchmark} at step {task.entry.step}\n{script}")
        logger.info(f"{counted(len(tasks), 'job')} would be submitted.")
        return
    logger.info(counted(backfill.enqueue_missing(ledger, view, entries, plans), "new job") + ".")
    backlog = sync(ledger, Goal.ALL_JOBS_ENDED if wait else Goal.SUBMITTED)
    raise typer.Exit(backlog.exit_status(count_running=wait))


def _settings_of(config: Path, ledger: Ledger, view: RunView) -> "Settings":
    from onsave.pipeline.backfill import with_stored_scheduling
    from onsave.run.preflight import job_problems
    from onsave.settings.recipe import apply_environment, read_recipe

    apply_environment(recipe := read_recipe(config))
    warn_or_raise(recipe.problems)
    if not recipe.settings.benchmarks:
        raise BadInput(f"{config} lists no benchmarks. Add a benchmarks key.")
    if recipe.settings.token:
        os.environ["HF_TOKEN"] = recipe.settings.token  # jobs get the token through the environment only
    settings = with_stored_scheduling(recipe.settings, view)
    warn_or_raise(recipe.locate(job_problems(settings, ledger)))
    return settings
