"""`onsave bench`: queues benchmarks for revisions that are already published."""

import re
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onsave.base.errors import BadInput
from onsave.benchmarks.resolve import definition_of, resolve_benchmarks
from onsave.jobs.schedulers import open_scheduler, resolve_scheduler
from onsave.ledger.lease import lane_lease
from onsave.ledger.ledger import Ledger, id_of
from onsave.ledger.records import IN_FLIGHT, JobRecord, PushRecord, RunRecord, SaveRecord
from onsave.ledger.view import Entry, RunView
from onsave.pipeline.collect import next_attempt
from onsave.pipeline.dispatch import SCHEDULING_KEYS, BenchmarkPlan, DispatchLane, Task, hardware_or_default, is_due
from onsave.settings.jobs import ClusterSettings
from onsave.settings.parse import stored_settings
from onsave.settings.run import Settings
from onsave.stores.registry import open_store_of


def view_or_new(ledger: Ledger) -> RunView:
    if ledger.exists():
        return ledger.read()
    return RunView(ledger.root, RunRecord(run_id=uuid.uuid4().hex, settings={}, cwd=str(Path.cwd())), [], [])


def with_stored_scheduling(recipe: Settings, view: RunView) -> Settings:
    """Scheduling keys that the recipe leaves out are taken from the stored run."""
    run = stored_settings(view.run.settings)
    settings = recipe.model_copy(
        update={k: getattr(run, k) for k in SCHEDULING_KEYS if k not in recipe.model_fields_set}
    )
    return settings.model_copy(update={"scheduler": resolve_scheduler(settings.scheduler)})


def entry_for_hub_model(
    ledger: Ledger, view: RunView, settings: Settings, model: str, revision: str, step: int | None
) -> Entry:
    """An entry for any revision on the Hub. It is not stored yet."""
    (hub := open_store_of(PushRecord(repo=model), settings, ledger)).set_timeouts()
    if (head := hub.head(revision)) is None:
        raise BadInput(f"the Hub has no revision {revision} of {model}, or the token may not read it.")
    if known := next((entry for entry in view.in_state("published") if entry.push.commit == head.commit), None):
        return known
    if step is None:
        in_name = re.search(r"step[-_]?([0-9]+)", revision)
        step = head.manifest.step if head.manifest else int(in_name[1]) if in_name else 0
    for other in view.current:
        moved = other.push.foreign and hub.holds(other.push) and other.push.revision == revision
        if other.step == step and not moved:
            raise BadInput(f"step {step} of {ledger.output_dir} is taken. Give another --step, or another folder.")
    save = SaveRecord(step=step, save_id=head.commit[:12], saved_at=time.time(), revision=revision, last=True)
    push = replace(hub.record_of(revision, head.commit), foreign=True)
    return Entry(ledger.folder_of(step, save.save_id), save, push)


def plans_of_recipe(settings: Settings, objects: Path | None) -> list[BenchmarkPlan]:
    return [BenchmarkPlan(benchmark, settings, Path.cwd()) for benchmark in resolve_benchmarks(settings, objects)]


def plans_of_run(ledger: Ledger, view: RunView) -> list[BenchmarkPlan]:
    return [BenchmarkPlan.parse(ledger.read_plan(current.plan)) for current in view.benchmarks.values()]


def missing_tasks(entries: list[Entry], plans: list[BenchmarkPlan]) -> Iterator[Task]:
    """Each benchmark that a revision lacks, has in another definition, or failed under another plan."""
    for plan in plans:
        benchmark, plan_id, definition = plan.benchmark, id_of(plan.stored()), definition_of(plan.benchmark)
        for entry in entries:
            job = entry.jobs.get(benchmark.name)
            is_current = job and (
                job.plan == plan_id or (job.state in ("done", *IN_FLIGHT) and job.definition == definition)
            )
            was_scored = job and (job.state == "done" or job.previous)
            if not is_current and (was_scored or is_due(benchmark.every, entry.step, entry.save.last)):
                yield Task(entry, benchmark.name, plan)


def enqueue_missing(ledger: Ledger, view: RunView, entries: list[Entry], plans: list[BenchmarkPlan]) -> int:
    """Record the missing jobs as pending, for `reconcile` to submit. Returns how many there were."""
    if not ledger.exists():
        ledger.write_run(view.run)
    for entry in entries:
        if entry.push.foreign:
            ledger.write_push(entry, entry.push)
            ledger.write_save(entry.save)
    with lane_lease(ledger.root, DispatchLane.name):
        for plan in plans:
            plan.make_current(ledger)
        folders = {entry.folder for entry in entries}
        current = [entry for entry in ledger.read().in_state("published") if entry.folder in folders]
        return sum(_enqueue(ledger, task) for task in list(missing_tasks(current, plans)))


def _enqueue(ledger: Ledger, task: Task) -> bool:
    """Returns whether a job is needed."""
    entry, plan_id = task.entry, ledger.write_plan(task.plan.stored())
    if not entry.push.model:
        ledger.write_push(entry, _with_model_facts(task, ledger))
    if (old := entry.jobs.get(task.benchmark)) and old.state in IN_FLIGHT and old.job_id:
        scheduler = open_scheduler(BenchmarkPlan.parse(ledger.read_plan(old.plan)).scheduling)
        scheduler.cancel(old.job_id, entry.job_folder(old))
    if old and old.previous.get("definition") == definition_of(task.plan.benchmark):  # the change was undone
        ledger.write_job(entry, replace(JobRecord(**old.previous), attempt=old.attempt))
        return False
    ledger.write_job(entry, _record_for(task, plan_id))
    return True


def scripts(ledger: Ledger, view: RunView, tasks: list[Task]) -> Iterator[tuple[Task, str]]:
    """What would be submitted for each task."""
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
