"""The job that runs one benchmark on one revision."""

import base64
import sys
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from onsave.base.errors import OnsaveError
from onsave.base.processes import module_command
from onsave.benchmarks.assignment import Assignment
from onsave.benchmarks.objects import unpack
from onsave.benchmarks.result import RESULT
from onsave.benchmarks.revision import Revision
from onsave.benchmarks.sizing import size_for
from onsave.jobs.job import Job
from onsave.settings.benchmarks import BenchmarkSettings, Resolved
from onsave.settings.jobs import ClusterSettings, Resources
from onsave.settings.parse import problems_in


def build_job(
    benchmark: BenchmarkSettings,
    revision: Revision,
    *,
    name: str,
    folder: Path,
    cwd: Path,
    objects: Path,
    hardware: ClusterSettings,
) -> Job:
    """Writes nothing: all that the job needs is in its command and environment."""
    revision = replace(revision, system_prompt=benchmark.system_prompt or "")
    resources = _resources_for(benchmark, revision, hardware)
    assignment = Assignment(
        benchmark=benchmark,
        revision=revision,
        result=folder.absolute() / RESULT,
        objects=objects.absolute(),
        gpus=resources.gpus,
        gpu_memory=hardware.gpu_memory,
    )
    # Only Slurm confines a job to its CPUs. Elsewhere torch would start a thread on every core, beside training's.
    threads = {"OMP_NUM_THREADS": str(resources.cpus)} if resources.cpus and benchmark.launcher == "python" else {}
    entry_point = "onsave.benchmarks.run_harness" if benchmark.harness else "onsave.benchmarks.run_function"
    return Job(
        name=name,
        command=tuple(benchmark.command or module_command(entry_point)),
        folder=folder,
        cwd=cwd,
        env={**assignment.to_env(), **threads},
        resources=resources,
        launcher=benchmark.launcher,
    )


def _resources_for(benchmark: BenchmarkSettings, revision: Revision, hardware: ClusterSettings) -> Resources:
    given = benchmark.resources or _chosen_by_function(benchmark.resolved or Resolved(), revision) or Resources()
    if "gpus" in given.model_fields_set or not hardware.gpus_per_node:
        return given
    layout = size_for(revision, hardware)
    # One plain process would leave the GPUs of further copies idle.
    uses_copies = benchmark.harness or benchmark.launcher != "python"
    return given.model_copy(update={"gpus": layout.gpus if uses_copies else layout.split})


def _chosen_by_function(resolved: Resolved, revision: Revision) -> Resources | None:
    if not resolved.sizer:
        return None
    sys.path += [folder for folder in resolved.import_path if folder not in sys.path]
    try:
        chosen = unpack(base64.b64decode(resolved.sizer), "the resource function")(revision)
    except (Exception, SystemExit) as error:  # the user's code must not end the process that publishes
        raise OnsaveError(f"the resource function failed at step {revision.step}: {error!r}") from None
    try:
        return Resources.model_validate(chosen)
    except ValidationError as error:
        reasons = " ".join(map(str, problems_in(error, Resources)))
        raise OnsaveError(f'the resource function must return resources, such as {{"gpus": 2}}: {reasons}') from None
