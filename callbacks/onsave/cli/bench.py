"""`onsave bench`."""

import os
import shlex
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onsave.base.errors import BadInput, Exit
from onsave.base.logging import counted, logger
from onsave.checkpoints import layout
from onsave.cli.options import Benchmarks, Wait
from onsave.ledger.backlog import Goal
from onsave.ledger.ledger import Ledger
from onsave.ledger.view import Entry, RunView
from onsave.scoring.selection import Selection

if TYPE_CHECKING:
    from onsave.cli.config import Config
    from onsave.scoring.dispatch import BenchmarkPlan


def bench(
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A run's output_dir, or any folder of checkpoint-N folders.")
    ],
    config: Annotated[
        Path | None, typer.Option(metavar="RECIPE", help="Its benchmarks and policies. Default: the run's own.")
    ] = None,
    step: Annotated[
        list[int] | None,
        typer.Option(min=0, metavar="N", help="Only this step. May be repeated. With --model: its place on the curve."),
    ] = None,
    benchmark: Benchmarks = None,
    force: Annotated[bool, typer.Option("--force", help="Also measure what has a score, or was cancelled.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="REPO|FOLDER", help="Score this model, and keep the records in OUT.")
    ] = None,
    revision: Annotated[
        list[str] | None,
        typer.Option(metavar="REV", help="Its branch, tag or commit, or a pattern such as 'step*'. May be repeated."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the job scripts, and change nothing.")] = False,
    wait: Wait = False,
    watch: Annotated[bool, typer.Option("--watch", help="Also score new checkpoints, until training ends.")] = False,
    timeout: Annotated[
        float | None,
        typer.Option(min=0, metavar="S", help="With --watch: end after this many seconds without a new checkpoint."),
    ] = None,
) -> None:
    """Run benchmarks on the checkpoints that lack their scores. The run need not have used onsave."""
    from onsave.cli.config import read_config
    from onsave.intake import external
    from onsave.intake.models import find_models
    from onsave.intake.starting_model import find_starting_model
    from onsave.publish.publish import mark_pending
    from onsave.scoring import backfill
    from onsave.settings.parse import stored_settings
    from onsave.worker.reconcile import sync
    from onsave.worker.watch import watch as watch_run

    steps = step or []
    for is_wrong, message in [
        (revision and not model, "--revision goes with --model."),
        (model and len(steps) > 1, "with --model, --step is the model's place on the curve. Give it once."),
        (watch and (model or dry_run), "--watch follows a training, so it does not go with --model or --dry-run."),
        (timeout is not None and not watch, "--timeout goes with --watch."),
    ]:
        if is_wrong:
            raise BadInput(message)
    ledger, selection = Ledger(out), Selection(() if model else steps, benchmark or ())
    view = backfill.view_or_new(ledger) if config and not ledger.steps.exists() else ledger.read()
    settings = stored_settings(view.run.settings)
    begins_run = bool(config) and not model and not settings.publishes and _has_checkpoints(ledger, watch)
    if begins_run and (selection.steps or selection.benchmarks):
        raise BadInput(
            f"onsave has not seen the checkpoints in {out} yet, so --step and --benchmark have nothing to choose from. "
            "Leave them out. To score fewer steps, set publish_every in the recipe's onsave block."
        )
    if not dry_run:
        _require_writable(ledger)

    given = read_config(config, ledger, view, sets_jobs=True, begins_run=begins_run) if config else None
    if given:
        settings, view = given.jobs, replace(view, run=given.applied_to(view.run))
    plans, unlisted = _plans(ledger, view, given, dry_run)
    selection.check(view, [plan.benchmark.name for plan in plans])
    for lost in sorted(set(selection.benchmarks) - {plan.benchmark.name for plan in plans}):
        raise BadInput(f'--benchmark: onsave does not know how to run "{lost}". Give --config a recipe that lists it.')
    _require_revisions(view, selection)
    request = backfill.Request(selection, force, () if model else unlisted)
    entries, models, base = backfill.scorable(view), [], None
    start = given.starting_model if given else (None, None)
    if model:
        backfill.require_same_definitions(view, plans)
        models = find_models(ledger, view, settings, model, revision or (), next(iter(steps), None), start)
        entries = [each.entry for each in models]
    elif given and view.run.external:
        if begins_run and watch:
            if start[0] and not layout.folders_in(ledger.output_dir):
                find_starting_model(ledger, *start)  # report a wrong name now, and not hours later
            _wait_for_a_checkpoint(ledger, timeout)
        base = find_starting_model(ledger, *start)

    if dry_run:
        tasks = list(backfill.missing_tasks(entries, plans, request))
        for task, script in backfill.scripts(ledger, view, [task for task in tasks if task.entry.push.commit]):
            print(f"# {task.benchmark} at step {task.entry.step}\n{script}")
        if not begins_run:
            logger.info(f"{counted(len(tasks), 'job')} would be submitted.")
        if view.run.external and not model:
            _show_new_checkpoints(ledger, view.entries)
        return

    if base:
        base.store(ledger)
        mark_pending(ledger, view.in_state("failed"))  # they may have lacked it
    if given:
        given.store(ledger, replace(view.run, output_dir=str(ledger.output_dir.resolve())))
    if view.run.external and not model:
        _record_arguments(ledger, given)
    for each in models:
        each.store(ledger)
    count = backfill.enqueue_missing(ledger, entries, plans, request)
    if not begins_run:
        logger.info(f"{counted(count, 'new job')}.")
    if watch:
        listed = {each["name"] for each in view.run.settings.get("benchmarks", [])}
        if given and (names := [plan.benchmark.name for plan in plans if plan.benchmark.name not in listed]):
            logger.warning(f"training does not list {', '.join(names)}. For later steps, run this command again.")
        status = watch_run(ledger, timeout=timeout).exit_status()
    else:
        if view.run.external and not model:
            external.take_checkpoints(ledger)
        status = sync(ledger, Goal.ALL_JOBS_ENDED if wait else Goal.SUBMITTED).exit_status(count_running=wait)
    if view.run.external and not model:
        external.warn_of_mixed_trainings(ledger)
    raise typer.Exit(status)


def _plans(
    ledger: Ledger, view: RunView, given: "Config | None", dry_run: bool
) -> tuple[list["BenchmarkPlan"], list[str]]:
    """The recipe's benchmarks, or else the run's. Also the names of those that the run no longer lists."""
    from onsave.scoring.backfill import plans_of_recipe, plans_of_run
    from onsave.scoring.dispatch import SCHEDULING_KEYS

    if given and given.recipe.settings.benchmarks:
        return plans_of_recipe(given.jobs, ledger, dry_run=dry_run), []
    if not (plans := plans_of_run(ledger, view)):
        raise BadInput(f"{ledger.output_dir} has no benchmarks yet. Give a recipe that lists some, with --config.")
    if given and given.recipe.settings.model_fields_set.intersection(SCHEDULING_KEYS):
        plans = [replace(plan, scheduling=given.jobs) for plan in plans]
    listed = {each["name"] for each in view.run.settings.get("benchmarks", [])}
    return plans, [plan.benchmark.name for plan in plans if plan.benchmark.name not in listed]


def _record_arguments(ledger: Ledger, given: "Config | None") -> None:
    from onsave.intake.external import recorded_settings

    run = ledger.read_run()
    arguments = run.arguments | (given.training_arguments() if given else {}) | recorded_settings(ledger.output_dir)
    if arguments != run.arguments:
        ledger.write_run(replace(run, arguments=arguments))


def _has_checkpoints(ledger: Ledger, may_come: bool) -> bool:
    """For a folder that onsave has not trained in. Raises if it holds nothing to score."""
    found = may_come or bool(layout.folders_in(ledger.output_dir))
    if not found and not ledger.exists():
        raise BadInput(
            f"{ledger.output_dir} has no onsave records and no checkpoint-N folders. Give a Trainer's output_dir. "
            "Add --watch if training has not saved yet, or use --model for a single model."
        )
    return found


def _require_writable(ledger: Ledger) -> None:
    nearest = next(path for path in (ledger.root, *ledger.root.parents) if os.path.lexists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return
    remedy = "Choose a folder that you may write to."
    if layout.folders_in(ledger.output_dir):
        links = f"mkdir scores && ln -s {shlex.quote(str(ledger.output_dir))}/checkpoint-* scores/"
        remedy = f"Link the checkpoints into a folder of your own, and give that folder instead:\n{links}"
    raise BadInput(f"{nearest} cannot be written to, and onsave keeps its records and scores there. {remedy}")


def _require_revisions(view: RunView, selection: Selection) -> None:
    from onsave.scoring.backfill import scorable

    usable = {entry.step for entry in scorable(view)}
    for entry in view.current:
        if entry.step in selection.steps and entry.step not in usable:
            state = "abandoned" if entry.abandoned else entry.state
            raise BadInput(f"step {entry.step} is {state}, so it has no revision on the curve. Choose another --step.")


def _show_new_checkpoints(ledger: Ledger, entries: list[Entry]) -> None:
    if steps := sorted(layout.folders_in(ledger.output_dir).keys() - {entry.step for entry in entries}):
        listed = ", ".join(map(str, steps))
        logger.info(f"{counted(len(steps), 'new checkpoint')} would be taken, if whole, and scored: steps {listed}.")


def _wait_for_a_checkpoint(ledger: Ledger, timeout: float | None) -> None:
    """Write nothing before then: many training scripts refuse an output folder that has files and no checkpoint.

    Only a whole checkpoint shows whether it is an adapter, and which files it lacks.
    """
    from onsave.checkpoints.listing import complete_checkpoints
    from onsave.intake.external import QUIET_SECONDS

    def has_saved() -> bool:
        """A second folder means that the first stays incomplete, which the records will show."""
        return len(layout.folders_in(ledger.output_dir)) > 1 or bool(complete_checkpoints(ledger.output_dir))

    if not has_saved():
        logger.info(f"waiting for the first whole checkpoint in {ledger.output_dir}.")
    deadline = time.monotonic() + (QUIET_SECONDS if timeout is None else timeout)
    while not has_saved():
        if time.monotonic() > deadline:
            logger.error(f"{ledger.output_dir} has no whole checkpoint. Check that it is the training's output_dir.")
            raise typer.Exit(Exit.FAILED)
        time.sleep(0.2)
    if ledger.exists() and ledger.read_run().settings.get("callbacks"):
        raise BadInput(f"onsave has begun a run in {ledger.output_dir} meanwhile. Run this command again to follow it.")
