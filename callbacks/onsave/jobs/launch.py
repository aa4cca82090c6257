"""`onsave.launch`: start commands, or a recipe's training, on processes, hosts, Slurm or Ray."""

import os
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from onsave.base.errors import BadInput, Exit, Problem, Problems, warn_or_raise
from onsave.base.files import absolute
from onsave.base.logging import logger
from onsave.jobs.follow import follow, submit
from onsave.jobs.job import Job
from onsave.jobs.launch_job import make_job, mistakes_in, visible_gpus
from onsave.jobs.plan import PREEMPTED_FILE
from onsave.jobs.schedulers import open_scheduler
from onsave.jobs.spread import describe_nodes, start_nodes
from onsave.jobs.supervise import Supervisor, caught_signals
from onsave.ledger.ledger import Ledger
from onsave.settings.jobs import LaunchSettings
from onsave.settings.parse import problems_in
from onsave.settings.recipe import read_recipe
from onsave.settings.run import Settings

Word = str | os.PathLike[str]

_TIMED_OUT = 124  # as from timeout(1)
_TERMINATED = 143


def launch(
    command: Sequence[Word] | Sequence[Sequence[Word]] = (),
    *,
    config: Word | None = None,
    env: Mapping[str, str] | None = None,
    detach: bool = False,
    dry_run: bool = False,
    **keys: Any,
) -> int:
    """Run a command, or a list of commands up to the first that fails. Returns the exit status.

    Args:
        command: a list of arguments. With `config`, it may be left out, or hold more arguments for the training.
        config: a recipe, whose `onsave: launch:` block gives the defaults of `keys`.
        env: variables to add for the job. They are stored with it, so they are no place for a token.
        detach: return once Slurm or Ray has accepted the job.
        dry_run: print what would run, and run nothing.
        keys: those of the `launch` block, such as `scheduler`, `launcher`, `nodes`, `nproc` and `gpus`.
    """
    commands = _commands_in(command)
    recipe = read_recipe(Path(config)) if config else None
    settings = _with_keys(recipe.settings if recipe else Settings(), keys, trains=bool(recipe))
    if detach and (settings.scheduler == "local" or len(commands) > 1):
        raise BadInput("only a single job on Slurm or Ray can be detached. Drop detach.")
    home = _home(recipe.output_dir if recipe else Path.cwd())
    variables = {name: str(value) for name, value in (env or {}).items()}
    jobs = [
        make_job(_completed(words, settings, config), settings, label=_label(words, config), home=home, env=variables)
        for words in commands
    ]
    warn_or_raise(problem for job in jobs for problem in mistakes_in(job, settings))
    for job in jobs:
        if dry_run:
            print(_describe(job, settings))
        elif status := _run_here(job) if settings.scheduler == "local" else _run_there(job, settings, detach):
            return status
    return Exit.OK


def launch_problems(settings: Settings, output_dir: Path) -> list[Problem]:
    """What would stop `launch` from starting a recipe's training. Creates nothing."""
    settings = _with_keys(settings, {}, trains=True)
    try:
        job = make_job(_completed([], settings, "recipe"), settings, label="check", home=_home(output_dir), env={})
        problems = list(mistakes_in(job, settings))
        if settings.scheduler != "local" and all(problem.warning for problem in problems):
            problems += open_scheduler(settings).check(job)
    except Problems as error:
        problems = error.problems
    except BadInput as error:
        problems = [Problem(str(error))]
    return [replace(problem, key=("onsave", "launch")) for problem in problems]


def _home(output_dir: Path) -> Path:
    return Ledger(output_dir).root / "launches"


def _commands_in(given: Any) -> list[list[str]]:
    if isinstance(given, str | os.PathLike):
        raise BadInput('a command is a list of arguments, such as ["train.py", "--lr", "1e-5"]: no shell reads it.')
    several = bool(given) and all(isinstance(item, list | tuple) for item in given)
    return [[str(word) for word in command] for command in (given if several else [given])]


def _completed(words: list[str], settings: Settings, config: Word | None) -> list[str]:
    if words and not words[0].startswith("-"):
        return words
    if not config:
        raise BadInput("there is nothing to launch. Give a command, as in `-- train.py --lr 1e-5`, or a recipe.")
    return [
        "python",
        "-m",
        "onsave.trainer.script",
        settings.launch.trl,
        "--config",
        str(absolute(str(config))),
        *words,
    ]


def _label(words: list[str], config: Word | None) -> str:
    return Path(config or next((word for word in words if word.endswith(".py")), words[0])).stem


def _with_keys(settings: Settings, keys: Mapping[str, Any], trains: bool) -> Settings:
    """The settings, with `scheduler` and `slurm` as they are for this launch rather than for benchmarks."""
    given = settings.launch.model_dump(exclude_unset=True)
    over = {key: value for key, value in keys.items() if value is not None}
    if isinstance(over.get("slurm"), Mapping):
        over["slurm"] = {**given.get("slurm", {}), **over["slurm"]}
    try:
        wanted = LaunchSettings.model_validate(given | over)
    except ValidationError as error:
        raise Problems(problems_in(error, LaunchSettings)) from None
    distributed = wanted.launcher != "python" and (trains or wanted.launcher or wanted.launcher_config)
    if wanted.scheduler == "local" and distributed and "gpus" not in wanted.model_fields_set:
        wanted = wanted.model_copy(update={"gpus": visible_gpus()})
    slurm = settings.slurm.model_copy(update=wanted.slurm.model_dump(exclude_unset=True))
    return settings.model_copy(update={"launch": wanted, "scheduler": wanted.scheduler, "slurm": slurm})


def _describe(job: Job, settings: Settings) -> str:
    on_nodes = describe_nodes(job.plan(settings.scheduler))
    if settings.scheduler == "local":
        return on_nodes
    comment = "".join(f"# {line}\n" for line in on_nodes.splitlines())
    return f"{open_scheduler(settings).script(job).rstrip()}\n\n# The runner starts:\n{comment}"


def _run_here(job: Job) -> int:
    plan = job.plan("local")
    with tempfile.TemporaryDirectory() as scratch, caught_signals() as signals:
        preempted = Path(scratch, "preempted")
        plan = replace(plan, env={PREEMPTED_FILE: str(preempted), **plan.env})
        ending = Supervisor(start_nodes(plan), signals, plan.grace).wait(plan.time_limit)
        if preempted.exists():
            return Exit.PREEMPTED
    if ending.cause == "interrupt":
        raise KeyboardInterrupt
    if ending.cause == "timeout":
        logger.error(f"{shlex.join(job.command)} reached its time limit of {job.resources.time}")
        return _TIMED_OUT
    return ending.status or (_TERMINATED if ending.cause == "signal" else Exit.OK)


def _run_there(job: Job, settings: Settings, detach: bool) -> int:
    scheduler = open_scheduler(settings)
    warn_or_raise(scheduler.check(job))
    job_id = submit(scheduler, job)
    return Exit.OK if detach else follow(scheduler, job, job_id)
