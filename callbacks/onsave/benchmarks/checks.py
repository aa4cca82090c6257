"""Finds, before training starts, mistakes that would make every job of a benchmark fail."""

import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from onsave.base.errors import BadInput, Problem
from onsave.base.processes import module_command
from onsave.benchmarks.harnesses import HARNESSES, installed_in, interpreter_variable
from onsave.jobs.schedulers import scheduler_class
from onsave.settings.benchmarks import BenchmarkSettings
from onsave.settings.run import Settings

_IMPORT_TIMEOUT = 300


def check_entries(entries: list[tuple[int, BenchmarkSettings]], settings: Settings) -> list[Problem]:
    """`entries` are resolved, and each comes with its index in the recipe."""
    # A job may have programs that this process cannot see: on another machine, or after the `slurm.setup` lines.
    runs_elsewhere = scheduler_class(settings.scheduler).environment_may_differ(settings)
    find_modules = cache(installed_in)
    problems: dict[tuple[int, str], Problem] = {}
    for index, entry in entries:
        if entry.command:
            found = _command_problems(entry.command, runs_elsewhere)
        else:
            found = _harness_problems(entry, find_modules) if entry.harness else _function_problems(entry)
        for problem in found:  # "all" would report one missing harness six times
            named = replace(problem, message=f'benchmark "{entry.name}": {problem}', key=("benchmarks", index))
            problems.setdefault((index, problem.message), named)
    return list(problems.values())


def _command_problems(command: list[str], runs_elsewhere: bool) -> Iterator[Problem]:
    program = command[0]
    is_python = Path(program).name.startswith("python")
    script = command[1] if is_python and len(command) > 1 else program
    if script.endswith(".py") and " " not in script and not Path(script).exists() and not shutil.which(script):
        yield Problem(f"there is no file {script} in {Path.cwd()}, where jobs run.", warning=runs_elsewhere)
    elif not shutil.which(program):
        if Path(program).is_file():
            advice = f"Make it executable and write ./{program}, or put its interpreter first."
        else:
            advice = (
                "Write the command as a list, with one item for each argument." if " " in program else "Check the name."
            )
        yield Problem(f'the program "{program}" cannot be run. {advice}', warning=runs_elsewhere)


def _harness_problems(entry: BenchmarkSettings, find_modules: Callable[..., dict[str, Path]]) -> Iterator[Problem]:
    name = str(entry.harness)
    harness = HARNESSES[name]
    if is_missing := bool(entry.task_files and not Path(entry.task_files).exists()):
        yield Problem(f"task_files: {entry.task_files} does not exist. Check the path.")
    try:
        installed = find_modules(entry.python, harness.module, "vllm")
    except BadInput as error:
        yield Problem(str(error))
        return
    if entry.backend == "vllm" and "vllm" not in installed:
        yield Problem(f"vllm is not installed in {entry.python}. Install it there, or set backend: hf.")
    if harness.module not in installed:
        yield Problem(
            f"{name} is not installed in {entry.python}. Install it there, or name the interpreter that has it, "
            f"with the entry's python key or {interpreter_variable(name)}."
        )
    elif not is_missing:
        yield from harness.problems(entry, installed[harness.module])


def _function_problems(entry: BenchmarkSettings) -> Iterator[Problem]:
    assert entry.function and entry.resolved
    if entry.resolved.function:  # a pickled onsave.Benchmark
        return
    # Import it in a subprocess: a module may set seeds or use a GPU on import, which would change training.
    command = module_command("onsave.benchmarks.run_function", "--check", entry.function, *entry.resolved.import_path)
    try:
        subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_IMPORT_TIMEOUT, check=True)
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        yield Problem(f"{entry.function} cannot be imported: {reason}")
    except subprocess.TimeoutExpired:
        yield Problem(f"importing {entry.function} took over 5 minutes. Move the slow work into the function.")
