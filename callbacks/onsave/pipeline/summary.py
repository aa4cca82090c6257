"""Shows the backlog to the user: a progress bar while waiting, and a summary at the end."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onsave.base.logging import counted, logger
from onsave.ledger.backlog import Backlog
from onsave.ledger.view import Entry
from onsave.stores.registry import open_store


def command_line(backlog: Backlog, name: str, *flags: str) -> str:
    return shlex.join(["onsave", name, str(backlog.ledger.output_dir), *flags])


def summarize(backlog: Backlog) -> None:
    from onsave.settings.parse import stored_settings  # `status` imports this module, and must start quickly

    view = backlog.view
    wanted = [entry for entry in view.current if entry.state != "skipped" or entry.is_lost]
    published = view.in_state("published", "pruned")
    where = open_store(stored_settings(view.run.settings), backlog.ledger).location
    jobs = len(backlog.done + backlog.unsubmitted + backlog.in_flight) + len(backlog.failed_jobs)
    scores = f", {len(backlog.done)} of {jobs} benchmark jobs are done" if jobs else ""
    logger.info(f"{len(published)} of {len(wanted)} checkpoints are published to {where}{scores}.")
    for line in warnings_of(backlog):
        logger.warning(line)
    if backlog.in_flight and not backlog.unsubmitted:
        collect = command_line(backlog, "sync", "--wait")
        logger.info(f"{counted(len(backlog.in_flight), 'job')} not finished yet. Collect the scores with: {collect}")
    elif backlog.done:
        logger.info(f"see the curve with: {command_line(backlog, 'report')}")


def warnings_of(backlog: Backlog) -> Iterator[str]:
    """A message for each kind of unfinished or failed work, with the command that finishes it."""
    sync, retry = command_line(backlog, "sync"), command_line(backlog, "sync", "--retry-failed")
    if pending := backlog.pending:
        yield f"{_steps(pending)} not published yet{_why(pending)} Nothing is lost.\nFinish with: {sync}"
    if blocked := [entry for entry in backlog.failed if entry.push.blocked]:
        yield f"{_steps(blocked)} not published{_why(blocked)} Nothing is lost.\nWhen that is fixed, run: {sync}"
    if failed := [entry for entry in backlog.failed if not entry.push.blocked]:
        yield f"{_steps(failed)} not published{_why(failed)}\nTry again with: {retry}"
    if lost := backlog.lost:
        yield f"{_steps(lost)} skipped{_why(lost)}\nThose whose folders remain can be published with: {retry}"
    if backlog.state or backlog.state_error:
        yield f"the newest training state is not on the Hub{_because(backlog.state_error)}\nFinish with: {sync}"
    if final := backlog.final_model:
        yield f"the output folder has no final model yet{_because(final.error)}\nFinish with: {sync}"
    if waiting := backlog.unsubmitted:
        reason = _because(next((job.error for job in waiting if job.error), None))
        yield f"{counted(len(waiting), 'job')} not submitted yet{reason}\nFinish with: {sync} --wait"
    if backlog.failed_jobs:
        entry, job = backlog.failed_jobs[0]
        yield (
            f"{counted(len(backlog.failed_jobs), 'job')} gave no score, first {job.benchmark} at step {entry.step}"
            f"{_because(job.error or job.state)}\nSee {command_line(backlog, 'status')}, and try again with: {retry}"
        )
    yield from backlog.view.damaged


@contextmanager
def progress_bar() -> Iterator[Callable[[Backlog], None]]:
    """Yields the function that updates it. Without a terminal, it prints a line at most every 10 s."""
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
