"""`onsave bench`: queues benchmarks for revisions that lack their scores."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from onsave.base.errors import BadInput, OnsaveError
from onsave.benchmarks.resolve import definition_of, resolve_benchmarks
from onsave.jobs.schedulers import open_scheduler
from onsave.ledger.lease import lane_lease
from onsave.ledger.ledger import Ledger, id_of
from onsave.ledger.records import IN_FLIGHT, JobRecord, PushRecord, RunRecord
from onsave.ledger.view import Entry, RunView
from onsave.scoring.collect import next_attempt, with_outcome
from onsave.scoring.dispatch import BenchmarkPlan, DispatchLane, Task, hardware_or_default
from onsave.scoring.selection import Selection
from onsave.settings.benchmarks import BenchmarkSettings
from onsave.settings.jobs import ClusterSettings
from onsave.settings.parse import stored_settings
from onsave.settings.run import Settings, is_due
from onsave.stores.registry import open_store_of


@dataclass(frozen=True)
class Request:
    """What `onsave bench` is asked for."""

    selection: Selection = field(default_factory=Selection)  # naming a job also brings back a cancelled or failed one
    force: bool = False  # also where there is a score
    unlisted: Collection[str] = ()  # benchmarks that the run no longer lists, which only renew the scores they have


_ALL_MISSING = Request()


def scorable(view: RunView) -> list[Entry]:
    """The steps on the curve that have a revision, or may still get one."""
    return [entry for entry in view.curve if entry.state in ("published", "pending", "failed")]


def view_or_new(ledger: Ledger) -> RunView:
    if ledger.exists():
        return ledger.read()
    return RunView(ledger.root, RunRecord(run_id=uuid.uuid4().hex, settings={}, cwd=str(Path.cwd())), [], [])


def stored_benchmarks(ledger: Ledger) -> list[BenchmarkSettings]:
    """The run's current benchmarks, if it has begun. A later catalogue does not change those."""
    with suppress(OnsaveError, ValueError, KeyError):
        view = ledger.read()
        by_name = {benchmark.name: benchmark for benchmark in stored_settings(view.run.settings).benchmarks}
        return list((by_name | {plan.benchmark.name: plan.benchmark for plan in plans_of_run(ledger, view)}).values())
    return []


def plans_of_recipe(settings: Settings, ledger: Ledger, *, dry_run: bool = False) -> list[BenchmarkPlan]:
    benchmarks = resolve_benchmarks(settings, None if dry_run else ledger.objects)
    return [BenchmarkPlan(benchmark, settings, Path.cwd()) for benchmark in benchmarks]


def plans_of_run(ledger: Ledger, view: RunView) -> list[BenchmarkPlan]:
    plans = [each.plan for each in view.benchmarks.values() if each.plan]  # a score taken from the repo has none
    return [BenchmarkPlan.parse(ledger.read_plan(plan)).with_present_sources() for plan in plans]


def require_same_definitions(view: RunView, plans: list[BenchmarkPlan]) -> None:
    """Scoring another model must not take the run's own scores off the curve."""
    for plan in plans if any(entry.is_trained_here for entry in view.entries) else ():
        current = view.benchmarks.get(name := plan.benchmark.name)
        if current and current.definition != definition_of(plan.benchmark):
            raise BadInput(
                f'the run in {view.root.parent} has another definition of "{name}", so the scores could not be '
                "compared. Leave out --config, give the benchmark another name, or use another folder."
            )


def missing_tasks(entries: list[Entry], plans: list[BenchmarkPlan], request: Request = _ALL_MISSING) -> Iterator[Task]:
    """Each benchmark that a revision lacks, has in another definition, or failed under another plan."""
    selection = request.selection
    for plan in plans:
        name, plan_id, definition = plan.benchmark.name, id_of(plan.stored()), definition_of(plan.benchmark)
        is_named = name in selection.benchmarks
        for entry in entries if selection.has_benchmark(name) else ():
            job, current = entry.jobs.get(name), entry.benchmarks.get(name)
            if not selection.has_step(entry.step) or (current and current.cancelled and not is_named):
                continue
            is_on_cadence = entry.step in selection.steps or is_due(plan.benchmark.every, entry.step, entry.save.last)
            is_wanted = is_on_cadence and (is_named or name not in request.unlisted)
            had_job = job and (job.state in ("done", "cancelled") or job.previous)
            if (is_wanted or had_job) and _needs_new_job(job, plan_id, definition, request):
                yield Task(entry, name, plan)


def _needs_new_job(job: JobRecord | None, plan_id: str, definition: str, request: Request) -> bool:
    if job is None or request.force:
        return True
    is_asked_for = bool(request.selection.steps or request.selection.benchmarks)
    if job.state == "cancelled" or job.cancelling:
        return is_asked_for
    if job.state == "failed" and is_asked_for:
        return True
    return job.plan != plan_id and not (job.state in ("done", *IN_FLIGHT) and job.definition == definition)


def enqueue_missing(
    ledger: Ledger, entries: list[Entry], plans: list[BenchmarkPlan], request: Request = _ALL_MISSING
) -> int:
    """Record the missing jobs as pending, for `reconcile` to submit. Returns how many there were."""
    with lane_lease(ledger.root, DispatchLane.name):
        for plan in plans:
            plan.make_current(ledger)
        for name, current in ledger.read_current_benchmarks().items():
            if current.cancelled and name in request.selection.benchmarks and not request.selection.steps:
                ledger.write_current_benchmark(replace(current, cancelled=False))
        folders = {entry.folder for entry in entries}
        fresh = [entry for entry in scorable(ledger.read()) if entry.folder in folders]
        return sum(_enqueue(ledger, task, request.force) for task in list(missing_tasks(fresh, plans, request)))


def _enqueue(ledger: Ledger, task: Task, force: bool) -> bool:
    """Returns whether a job is needed."""
    entry, plan_id = task.entry, ledger.write_plan(task.plan.stored())
    if entry.push.commit and not entry.push.model:
        ledger.write_push(entry, _with_model_facts(task, ledger))
    if (old := entry.jobs.get(task.benchmark)) and (ended := with_outcome(entry, old)) != old:
        ledger.write_job(entry, old := ended)  # so that its score stays until there is a new one
    if old and old.state in IN_FLIGHT and old.job_id:
        scheduler = open_scheduler(BenchmarkPlan.parse(ledger.read_plan(old.plan)).scheduling)
        scheduler.cancel(old.job_id, entry.job_folder(old))
    if old and not force and old.previous.get("definition") == definition_of(task.plan.benchmark):
        ledger.write_job(entry, replace(JobRecord(**old.previous), attempt=old.attempt))  # the change was undone
        return False
    ledger.write_job(entry, _record_for(task, plan_id))
    return True


def scripts(ledger: Ledger, view: RunView, tasks: list[Task]) -> Iterator[tuple[Task, str]]:
    """What would be submitted for each task. Its revision must be published."""
    hardware: dict[str, ClusterSettings] = {}
    for task in tasks:
        scheduler = open_scheduler(task.plan.scheduling)
        if task.benchmark not in hardware:
            hardware[task.benchmark] = hardware_or_default(scheduler, task.plan.scheduling)
        task.entry.push = _with_model_facts(task, ledger)
        task.entry.job_records[task.benchmark] = _record_for(task, "")
        yield task, scheduler.script(task.job(ledger, task.named_record(view.run.run_id), hardware[task.benchmark]))


def _record_for(task: Task, plan_id: str) -> JobRecord:
    old = task.entry.jobs.get(task.benchmark)
    return next_attempt(old, plan_id) if old else JobRecord(benchmark=task.benchmark, plan=plan_id)


def _with_model_facts(task: Task, ledger: Ledger) -> PushRecord:
    """Jobs are sized by the model's facts, which a revision lacks if it was not published from this disk."""
    if (push := task.entry.push).model:
        return push
    store = open_store_of(push, task.plan.scheduling, ledger)
    return replace(push, model=store.model_facts(str(push.revision), str(push.commit)))
