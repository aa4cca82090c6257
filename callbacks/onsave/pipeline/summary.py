"""Tells a person how a run's work stands: a progress bar while waiting, and a summary after."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onsave.base.logging import counted, logger
from onsave.ledger.view import Entry
from onsave.pipeline.backlog import Backlog


def command(backlog: Backlog, name: str, *flags: str) -> str:
    return shlex.join(["onsave", name, str(backlog.ledger.output_dir), *flags])


def summarize(backlog: Backlog) -> None:
    view = backlog.view
    wanted = [entry for entry in view.current if entry.state != "skipped" or entry.is_lost]
    published = view.in_state("published", "pruned")
    where = view.run.settings.get("hub_model_id") or backlog.ledger.revisions
    jobs = len(backlog.done + backlog.unsubmitted + backlog.in_flight) + len(backlog.failed_jobs)
    scores = f", {len(backlog.done)} of {jobs} benchmark jobs are done" if jobs else ""
    logger.info(f"{len(published)} of {len(wanted)} checkpoints are published to {where}{scores}.")
    for line in troubles(backlog):
        logger.warning(line)
    if backlog.in_flight and not backlog.unsubmitted:
        collect = command(backlog, "sync", "--wait")
        logger.info(f"{counted(len(backlog.in_flight), 'job')} still to end. Collect the scores with: {collect}")
    elif backlog.done:
        logger.info(f"see the curve with: {command(backlog, 'report')}")


def troubles(backlog: Backlog) -> Iterator[str]:
    sync, retry = command(backlog, "sync"), command(backlog, "sync", "--retry-failed")
    if pending := backlog.pending:
        yield f"{_steps(pending)} not published yet{_why(pending)} Nothing is lost.\nFinish with: {sync}"
    if blocked := [entry for entry in backlog.failed if entry.push.blocked]:
        yield f"{_steps(blocked)} not published{_why(blocked)} Nothing is lost.\nOnce that is mended: {sync}"
    if failed := [entry for entry in backlog.failed if not entry.push.blocked]:
        yield f"{_steps(failed)} not published{_why(failed)}\nTry again with: {retry}"
    if lost := backlog.lost:
        yield f"{_steps(lost)} skipped{_why(lost)}\nThose whose folders remain can be published with: {retry}"
    if backlog.state or backlog.state_error:
        yield f"the newest training state is not on the Hub{_because(backlog.state_error)}\nFinish with: {sync}"
    if final := backlog.final_model:
        yield f"the output folder has no final model yet{_because(final.get('error'))}\nFinish with: {sync}"
    if waiting := backlog.unsubmitted:
        reason = _because(next((job.error for job in waiting if job.error), None))
        yield f"{counted(len(waiting), 'job')} not submitted yet{reason}\nFinish with: {sync} --wait"
    if backlog.failed_jobs:
        entry, job = backlog.failed_jobs[0]
        yield (
            f"{counted(len(backlog.failed_jobs), 'job')} gave no score, first {job.benchmark} at step {entry.step}"
            f"{_because(job.error or job.state)}\nSee {command(backlog, 'status')}, and try again with: {retry}"
        )
    yield from backlog.view.damaged


@contextmanager
def progress_bar() -> Iterator[Callable[[Backlog], None]]:
    """Yields the function that updates it. In a log file it is a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (TextColumn("onsave: {task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # No refresh thread: this also runs at interpreter exit, when none can be started.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task, last_text, next_line = bar.add_task("waiting"), "", 0.0

        def show(backlog: Backlog) -> None:
            nonlocal last_text, next_line
            uploads, jobs = len(backlog.pending), len(backlog.unsubmitted + backlog.in_flight)
            finished = len(backlog.view.in_state("published")) + len(backlog.done)
            text = f"{counted(uploads, 'upload')} and {counted(jobs, 'job')} to go"
            bar.update(task, description=text, completed=finished, total=finished + uploads + jobs, refresh=True)
            if bar.disable and (uploads or jobs) and text != last_text and time.monotonic() >= next_line:
                logger.info(f"waiting: {text}.")
                last_text, next_line = text, time.monotonic() + 10

        yield show


def _steps(entries: list[Entry]) -> str:
    steps = [str(entry.step) for entry in entries]
    if len(steps) == 1:
        return f"step {steps[0]} is"
    shown = steps if len(steps) <= 10 else [*steps[:8], "...", steps[-1]]
    return f"{len(steps)} checkpoints (steps {', '.join(shown)}) are"


def _why(entries: list[Entry]) -> str:
    return _because(next((entry.reason for entry in entries if entry.reason), None))


def _because(reason: str | None) -> str:
    return f": {reason.rstrip('.')}." if reason else "."
