"""What a recipe will do, for a person to read: which revisions, where, and which jobs."""

import math
from argparse import Namespace

from rich.filesize import decimal

from onsave.benchmarks.resolve import resolve_benchmarks
from onsave.jobs.schedulers import resolve_scheduler
from onsave.pipeline.preflight import describe_destination
from onsave.settings.benchmarks import BenchmarkSettings
from onsave.settings.run import Settings
from onsave.trainer.recipes.review import Review
from onsave.trainer.recipes.site import output_dir_of
from onsave.trainer.recipes.storage import Estimate, count_saves, published_steps


def describe_plan(command: str, review: Review, estimate: Estimate | None) -> str:
    settings, values = review.settings, review.values
    size = f" ({estimate.parameters:,} parameters)" if estimate else ""
    rows = [
        ("Training", f"trl {command} on {values.model_name_or_path}{size}"),
        ("Output", str(output_dir_of(review))),
        ("Callbacks", ", ".join(settings.callbacks) or "none"),
    ]
    if settings.publishes:
        rows.append(("Store", describe_destination(settings, output_dir_of(review))))
        rows.append(("Revisions", _revisions(settings, values)))
        benchmarks = resolve_benchmarks(settings, None)
        rows.append(("Jobs", f"scheduler {resolve_scheduler(settings.scheduler)}" if benchmarks else "none"))
        rows += [("", _jobs(benchmark, settings, values)) for benchmark in benchmarks]
    rows.append(("Storage", _storage(estimate, values)))
    return "\n".join(f"{label:<11}{text}" for label, text in rows)


def _revisions(settings: Settings, values: Namespace) -> str:
    if (steps := published_steps(settings, values)) is None:
        each = {"steps": f"save (save_steps: {values.save_steps:g})", "epoch": "epoch"}.get(
            values.save_strategy, "save"
        )
        which = f" whose step is a multiple of {settings.publish_every}" if settings.publish_every else ""
        return f"{settings.prefix}-step-NNNNNNNNN, one for each {each}{which}, and for the last step"
    first = [*[0][: settings.baseline], *steps[:2]]
    count = settings.baseline + len(steps) + 1
    names = [*map(settings.branch, first), *["..."][: count > len(first) + 1], settings.branch(values.max_steps)]
    return f"{count}: {', '.join(names)}"


def _jobs(benchmark: BenchmarkSettings, settings: Settings, values: Namespace) -> str:
    if benchmark.harness:
        what = f"{benchmark.harness} on {', '.join(benchmark.tasks or [])}"
    else:
        what = benchmark.function or " ".join(benchmark.command or [])
    when = f"steps divisible by {benchmark.every}, and the last" if benchmark.every else "every revision"
    if (steps := published_steps(settings, values)) is not None:
        every = math.lcm(steps.step, benchmark.every or 1)
        when += f" ({settings.baseline + len(range(every, steps.stop, every)) + 1} in all)"
    gpus = f", GPUs: {benchmark.resources.gpus * benchmark.resources.nodes}" if benchmark.resources else ""
    return f"{benchmark.name}: {what}, for {when}{gpus}"


def _storage(estimate: Estimate | None, values: Namespace) -> str:
    if not estimate:
        return "not estimated: the model's config cannot be read here"
    each = f"{decimal(estimate.checkpoint)} a checkpoint"
    if estimate.revision:
        each += f" and {decimal(estimate.revision)} a revision"
    if not count_saves(values):
        return f"about {each}; how many there are depends on the data"
    hub = f" and {decimal(estimate.hub)} on the Hub" if estimate.hub else ""
    return f"about {decimal(estimate.disk)} on disk{hub}, at {each}"
