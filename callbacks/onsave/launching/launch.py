"""`onsave.launch`: start commands, or a recipe's training, on processes, hosts, Slurm or Ray."""

import codecs
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput, Exit, warn_or_raise
from onsave.base.logging import logger
from onsave.base.schedulers import backend_of
from onsave.jobs.allocation import allocation_class
from onsave.jobs.folder import LOG, JobStatus, recorded_outcome
from onsave.jobs.job import Job, JobPostponed, Scheduler, SchedulerUnavailable
from onsave.jobs.launchers import describe_commands
from onsave.jobs.processes import caught_signals
from onsave.jobs.schedulers import open_scheduler
from onsave.launching.job import job_problems, make_job, settings_for_launch
from onsave.settings.recipe import read_recipe
from onsave.settings.run import Settings

Argument = str | os.PathLike[str]

_TIMED_OUT = 124  # as from timeout(1)
_TERMINATED = 143  # 128 + SIGTERM
_POLL_SECONDS = 0.2
_MAX_QUERY_INTERVAL = 30  # seconds between queries to the scheduler


def launch(
    command: Sequence[Argument] | Sequence[Sequence[Argument]] = (),
    *,
    config: Argument | None = None,
    env: Mapping[str, str] | None = None,
    detach: bool = False,
    dry_run: bool = False,
    **keys: Any,
) -> int:
    """Run a command, or a list of commands until one fails. Returns the exit status.

    Args:
        command: a list of arguments. With `config`, it may be left out, or hold more arguments for the training.
        config: a recipe, whose `onsave: launch:` block gives the defaults of `keys`.
        env: variables to add for the job. They are stored with it, so do not put a token here.
        detach: return once Slurm or Ray has accepted the job.
        dry_run: print what would run, and run nothing.
        keys: keys of the `launch` block, such as `scheduler`, `launcher`, `nodes`, `nproc` and `gpus`.
    """
    commands = _as_command_list(command)
    recipe_path = Path(config) if config else None
    recipe = read_recipe(recipe_path) if recipe_path else None
    settings = settings_for_launch(recipe.settings if recipe else Settings(), keys, trains=bool(recipe))
    scheduler = open_scheduler(settings)
    if detach and (backend_of(scheduler.name).runs_here or len(commands) > 1):
        raise BadInput("only a single job on Slurm or Ray can be detached. Remove detach.")
    output_dir = recipe.output_dir if recipe else Path.cwd()
    variables = {name: str(value) for name, value in (env or {}).items()}
    jobs = [
        make_job(arguments, settings, config=recipe_path, output_dir=output_dir, env=variables)
        for arguments in commands
    ]
    warn_or_raise(problem for job in jobs for problem in job_problems(job, settings))
    for job in jobs:
        if dry_run:
            print(_describe(scheduler, job))
            continue
        status = (
            _run_in_foreground(scheduler, job)
            if backend_of(scheduler.name).runs_here
            else _run_on_cluster(scheduler, job, detach)
        )
        if status:
            return status
    return Exit.OK


def _as_command_list(given: Any) -> list[list[str]]:
    if isinstance(given, str | os.PathLike):
        raise BadInput('a command is a list of arguments, such as ["train.py", "--lr", "1e-5"]: no shell reads it.')
    several = bool(given) and all(isinstance(item, list | tuple) for item in given)
    return [[str(word) for word in command] for command in (given if several else [given])]


def _describe(scheduler: Scheduler, job: Job) -> str:
    commands = describe_commands(scheduler.spec(job))
    if backend_of(scheduler.name).runs_here:
        return commands
    comment = "".join(f"# {line}\n" for line in commands.splitlines())
    return f"{scheduler.script(job).rstrip()}\n\n# The runner starts:\n{comment}"


def _run_in_foreground(scheduler: Scheduler, job: Job) -> int:
    """Run the job from this process, and return its exit status. It has no folder, and prints to the terminal."""
    spec = job.spec(scheduler.name)
    with tempfile.TemporaryDirectory() as scratch, caught_signals() as signals:
        result = allocation_class(scheduler.name).for_job(spec).run(spec, Path(scratch), signals)
    if result.preempted:
        return Exit.PREEMPTED
    if result.cause == "interrupt":
        raise KeyboardInterrupt
    if result.cause == "timeout":
        logger.error(f"{shlex.join(job.command)} reached its time limit of {job.resources.time}")
        return _TIMED_OUT
    return result.status or (_TERMINATED if result.cause == "signal" else Exit.OK)


def _run_on_cluster(scheduler: Scheduler, job: Job, detach: bool) -> int:
    warn_or_raise(scheduler.check(job))
    job_id = _submit(scheduler, job)
    return Exit.OK if detach else _follow(scheduler, job, job_id)


def _submit(scheduler: Scheduler, job: Job) -> str:
    try:
        job_id = scheduler.submit(job, {})
    except JobPostponed as error:
        raise JobPostponed(f"{error}\nLaunch again later.") from None
    except SchedulerUnavailable as error:
        raise SchedulerUnavailable(f'{error}\nLook for a job named "{job.name}" before you launch again.') from None
    if job_id is None:
        raise SchedulerUnavailable("you have reached your limit of submitted jobs. Launch again when one has ended.")
    logger.info(f"submitted job {job_id}. Its log is {job.folder / LOG}")
    return job_id


def _follow(scheduler: Scheduler, job: Job, job_id: str) -> int:
    """Show the job's log until it ends, and return its exit status."""
    logger.info("Ctrl-C cancels the job. It keeps running if this terminal closes.")
    try:
        status = _wait(scheduler, job)
    except KeyboardInterrupt:
        scheduler.cancel(job_id, job.folder)
        raise
    if status.state != "succeeded":
        logger.error(f"job {job_id} did not succeed: {status.reason}")
    return Exit.FAILED if status.exit_status is None else status.exit_status


def _wait(scheduler: Scheduler, job: Job) -> JobStatus:
    printer = _LogPrinter(job.folder / LOG)
    interval, next_query, shown = 2.0, time.monotonic() + 2, set()
    while not (status := recorded_outcome(job.folder)):
        if time.monotonic() > next_query:
            if (message := _waiting_reason(scheduler, job)) and message not in shown:
                logger.info(message)
                shown.add(message)
            interval = max(min(interval * 2, _MAX_QUERY_INTERVAL), scheduler.poll_interval)
            next_query = time.monotonic() + interval
        printer.print_new()
        time.sleep(_POLL_SECONDS)
    printer.print_new()
    return status


def _waiting_reason(scheduler: Scheduler, job: Job) -> str | None:
    """What the job is waiting for, if anything. If it has died without an outcome, `look_up` records one."""
    try:
        status = scheduler.look_up({job.name: job.folder}).get(job.name)
    except SchedulerUnavailable as error:
        return str(error)
    return f"the job is queued: {status.reason}" if status and status.state == "queued" and status.reason else None


class _LogPrinter:
    """Prints a log as it grows."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a read may end inside a character

    def print_new(self) -> None:
        if self._log.exists():
            with self._log.open("rb") as log:
                log.seek(self._offset)
                sys.stdout.write(self._decoder.decode(log.read()))
                self._offset = log.tell()
            sys.stdout.flush()
