"""A run's benchmarks, and which definition counts for each. This is the writer of `CurrentBenchmark`."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onsave.base.errors import BadInput, OnsaveError
from onsave.benchmarks.plan import BenchmarkPlan
from onsave.benchmarks.resolve import definition_of, resolve_benchmarks
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import CurrentBenchmark, RunRecord
from onsave.ledger.view import RunView
from onsave.settings.benchmarks import BenchmarkSettings
from onsave.settings.parse import stored_settings
from onsave.settings.run import Settings


def make_current(ledger: Ledger, plans: Collection[BenchmarkPlan]) -> None:
    """From now on, only scores of these definitions are on the curves."""
    known = ledger.files.whole_run().benchmarks
    for plan in plans:
        name, plan_id = plan.benchmark.name, ledger.write_plan(plan.stored())
        cancelled = name in known and known[name].cancelled
        current = CurrentBenchmark(
            benchmark=name, plan=plan_id, definition=definition_of(plan.benchmark), cancelled=cancelled
        )
        if current != known.get(name):
            ledger.write_current_benchmark(current)


def add_from_repo(ledger: Ledger, run: RunRecord, definitions: Mapping[str, str]) -> None:
    """Benchmarks of which only the scores are known. The start of training then sets those of its recipe."""
    for name in sorted(definitions.keys() - ledger.files.whole_run(run).benchmarks.keys()):
        ledger.write_current_benchmark(CurrentBenchmark(benchmark=name, plan="", definition=definitions[name]))


def set_dropped(ledger: Ledger, names: Collection[str], is_dropped: bool) -> None:
    """New checkpoints get no job for a benchmark that is dropped."""
    for name, current in ledger.files.whole_run().benchmarks.items():
        if name in names and current.cancelled != is_dropped:
            ledger.write_current_benchmark(replace(current, cancelled=is_dropped))


def stored_benchmarks(ledger: Ledger) -> list[BenchmarkSettings]:
    """The run's current benchmarks, if it has begun."""
    with suppress(OnsaveError, ValueError, KeyError):
        view = ledger.read()
        by_name = {benchmark.name: benchmark for benchmark in stored_settings(view.run.settings).benchmarks}
        return list((by_name | {plan.benchmark.name: plan.benchmark for plan in plans_of_run(ledger, view)}).values())
    return []


def plans_in(run: RunRecord) -> list[BenchmarkPlan]:
    """The benchmarks that new checkpoints get."""
    settings = stored_settings(run.settings)
    return [BenchmarkPlan(benchmark, settings, Path(run.cwd)) for benchmark in settings.benchmarks]


def plans_of_recipe(settings: Settings, ledger: Ledger, *, dry_run: bool = False) -> list[BenchmarkPlan]:
    benchmarks = resolve_benchmarks(settings, None if dry_run else ledger.objects)
    return [BenchmarkPlan(benchmark, settings, Path.cwd()) for benchmark in benchmarks]


def plans_of_run(ledger: Ledger, view: RunView) -> list[BenchmarkPlan]:
    plans = [each.plan for each in view.benchmarks.values() if each.plan]  # a score taken from the repo has none
    return [BenchmarkPlan.parse(ledger.read_plan(plan)).with_present_sources() for plan in plans]


def require_same_definitions(view: RunView, plans: list[BenchmarkPlan]) -> None:
    """Scoring another model must not take the run's own scores off the curve."""
    for plan in plans if any(save.origin == "run" for save in view.saves) else ():
        current = view.benchmarks.get(name := plan.benchmark.name)
        if current and current.definition != definition_of(plan.benchmark):
            raise BadInput(
                f'the run in {view.root.parent} has another definition of "{name}", so the scores could not be '
                "compared. Leave out --config, give the benchmark another name, or use another folder."
            )
