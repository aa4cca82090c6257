"""Finds, before step 1, what would keep a run from publishing or benchmarking. It creates nothing."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from onsave.base.errors import OnsaveError, Problem
from onsave.base.ranking import is_usually_minimised
from onsave.benchmarks.job import build_job
from onsave.benchmarks.resolve import benchmark_problems, resolve_benchmarks
from onsave.benchmarks.revision import Revision
from onsave.jobs.job import SchedulerUnavailable
from onsave.jobs.schedulers import open_scheduler, resolve_scheduler
from onsave.ledger.ledger import Ledger
from onsave.pipeline.deadline import within
from onsave.pipeline.identity import clash_message, is_foreign, known_run_id
from onsave.pipeline.shared_disk import is_hidden_from_jobs
from onsave.pipeline.task import supposed_hardware
from onsave.settings.run import PUSH, Settings
from onsave.stores.open import open_hub, open_store
from onsave.stores.store import StoreUnavailable

_LONGEST_WAIT = 20  # for each answer of the Hub: every GPU is waiting too
_NEED_PUBLISHING = ("benchmarks", "baseline", "resume_from_hub", "score_card", "best_branch", "keep_revisions")
_passed: set[str] = set()


def preflight(settings: Settings, output_dir: Path) -> list[Problem]:
    ledger = Ledger(output_dir)
    problems = [*_contradictions(settings), *_folder_problems(ledger.output_dir)]
    if settings.publishes:
        problems += [
            *_prefix_problems(settings, ledger),
            *_store_problems(settings, ledger),
            *job_problems(settings, ledger),
        ]
    if all(problem.warning for problem in problems):
        _passed.add(_destination(settings, ledger))
    return problems


def preflight_unless_just_passed(settings: Settings, output_dir: Path) -> list[Problem]:
    """A recipe is checked before its model loads, which need not be done again when training begins."""
    key = _destination(settings, Ledger(output_dir))
    problems = [] if key in _passed else preflight(settings, output_dir)
    _passed.discard(key)
    return problems


def describe_destination(settings: Settings, output_dir: Path) -> str:
    if settings.hub_model_id:
        return f"the Hub repo {settings.hub_model_id}"
    return f"the local store {Ledger(output_dir).revisions}"


def job_problems(settings: Settings, ledger: Ledger) -> list[Problem]:
    problems = benchmark_problems(settings)
    if any(not problem.warning for problem in problems):
        return problems
    benchmarks = resolve_benchmarks(settings, None)
    problems += _ranking_problems(settings, [benchmark.name for benchmark in benchmarks])
    if not benchmarks:
        return problems
    settings = settings.model_copy(update={"scheduler": resolve_scheduler(settings.scheduler)})
    key = ("onsave", "scheduler")
    try:
        scheduler = open_scheduler(settings)
        hardware = supposed_hardware(scheduler, settings)
        build = partial(build_job, name="onsave-check", folder=ledger.root, cwd=Path.cwd(), objects=ledger.objects)
        fixed = [b for b in benchmarks if not (b.resolved and b.resolved.sizer)]  # a sizer needs a real checkpoint
        jobs = [build(benchmark, Revision("model", "", 0), hardware=hardware) for benchmark in fixed]
        for job in {(job.resources, job.launcher): job for job in jobs}.values():
            problems += scheduler.check(job)
    except OnsaveError as error:
        problems.append(Problem(str(error), key, warning=isinstance(error, SchedulerUnavailable)))
    if is_hidden_from_jobs(ledger.output_dir, settings.scheduler):
        message = f"{ledger.output_dir} is on this machine's own disk, and jobs on other nodes must write there."
        problems.append(Problem(f"{message} On a cluster, use a shared folder.", ("output_dir",), warning=True))
    return list(dict.fromkeys(problems))


def _destination(settings: Settings, ledger: Ledger) -> str:
    return repr((ledger.root, settings.hub_model_id, settings.prefix, [b.name for b in settings.benchmarks]))


def _contradictions(settings: Settings) -> Iterator[Problem]:
    for key in _NEED_PUBLISHING if not settings.publishes else ():
        if getattr(settings, key):
            where = (key,) if key == "benchmarks" else ("onsave", key)
            yield Problem(f"{key} needs published revisions. Add {PUSH} to callbacks.", where)
    if settings.keep and settings.keep.best and not settings.publishes:
        yield Problem(f"keep.best needs scores. Add {PUSH} to callbacks, and a benchmark.", ("onsave", "keep"))
    if settings.resume_from_hub and not settings.hub_model_id:
        yield Problem("resume_from_hub needs a repo. Set hub_model_id.", ("onsave", "resume_from_hub"))


def _ranking_problems(settings: Settings, names: list[str]) -> Iterator[Problem]:
    for key in ("keep", "keep_revisions", "best_branch"):
        if not (ranking := getattr(settings, key)) or not ranking.by:
            continue
        where = ("onsave", key, "by")
        if (name := ranking.by.partition("/")[0]) not in names:
            yield Problem(f'{key}.by names "{name}", which is not in benchmarks. Add it there.', where)
        if "mode" not in ranking.model_fields_set and is_usually_minimised(ranking.by):  # or the best would be deleted
            yield Problem(
                f"{key} would take the highest {ranking.by} for the best. Add mode: min, or mode: max.", where
            )


def _folder_problems(output_dir: Path) -> Iterator[Problem]:
    nearest = next(path for path in (output_dir, *output_dir.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        yield Problem(f"{nearest} is not a folder that can be written to. Choose another output_dir.", ("output_dir",))


def _prefix_problems(settings: Settings, ledger: Ledger) -> Iterator[Problem]:
    """Saves under a new prefix supersede the same steps under the old one, which would then never be published."""
    try:
        unpublished = ledger.read().in_state("pending") if ledger.exists() else []
    except OnsaveError:
        return  # the check of the store reports it
    if others := [entry.save.revision for entry in unpublished if not settings.is_step_branch(entry.save.revision)]:
        yield Problem(
            f"{ledger.output_dir} holds checkpoints that are yet to be published under another prefix ({others[0]}). "
            "Finish them with `onsave sync`, or use another output_dir.",
            ("hub_model_revision",),
        )


def _store_problems(settings: Settings, ledger: Ledger) -> Iterator[Problem]:
    try:
        if settings.hub_model_id:
            within(min(settings.hub_timeout, _LONGEST_WAIT), open_hub(settings).check_access)
        if not settings.overwrite_hub_revision and (clashes := _clashes(settings, ledger)):
            yield Problem(clash_message(clashes), ("hub_model_revision",))
    except StoreUnavailable as error:
        remedy = "Checkpoints are kept on disk until it answers; `onsave sync` can send them from another machine."
        yield Problem(f"the Hub cannot be reached: {error}.\n{remedy}", ("hub_model_id",), warning=True)
    except OnsaveError as error:
        yield Problem(str(error), ("hub_model_id",) if settings.hub_model_id else ("output_dir",))


def _clashes(settings: Settings, ledger: Ledger) -> list[str]:
    """The first few branches with our prefix that another run wrote."""
    store, wait = open_store(settings, ledger), min(settings.hub_timeout, _LONGEST_WAIT)
    run_id, branches = known_run_id(ledger), within(wait, store.branches)
    if run_id is None and settings.resume_from_hub and settings.state_branch in branches:
        state = within(wait, partial(store.head, settings.state_branch))
        if state and state.manifest:
            return []  # this is that run, on a new disk
    ours = {entry.push.commit for entry in ledger.read().entries} if ledger.exists() else set()
    clashes: list[str] = []
    for branch, commit in sorted(branches.items()):
        if len(clashes) < 3 and commit not in ours and settings.is_step_branch(branch):
            head = within(wait, partial(store.head, branch))
            clashes += [branch] if head and is_foreign(head, run_id) else []
    return clashes
