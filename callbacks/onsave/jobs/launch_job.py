"""Makes a job of a command and the launch settings, filling in defaults and refusing contradictions."""

import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from onsave.base.errors import BadInput, Problem
from onsave.jobs.hostfile import read_hostfile
from onsave.jobs.job import Job
from onsave.settings.jobs import LaunchSettings, Resources
from onsave.settings.run import Settings
from onsave.settings.types import seconds_in

_CARRY_A_RUN_ON = {"save_on_preemption", "auto_resume"}
_DEFAULT_REQUEUES = 10


def make_job(command: Sequence[str], settings: Settings, *, label: str, home: Path, env: Mapping[str, str]) -> Job:
    """`home` is the folder in which the job gets its own."""
    wanted = settings.launch
    hosts = _hosts(wanted)
    requeues = _requeues(settings)
    saves = requeues or "save_on_preemption" in settings.callbacks
    name = f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', label)[:40]}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return Job(
        name=name,
        command=("python", *command) if command[0].endswith(".py") else tuple(command),
        folder=home / name,
        cwd=Path.cwd(),
        env=env,
        resources=Resources(**wanted.model_dump(include=set(Resources.model_fields))),
        launcher=_launcher(wanted, hosts),
        launcher_config=wanted.launcher_config,
        hosts=hosts,
        master_port=wanted.master_port,
        grace=max(settings.preemption_margin if saves else 0, Job.grace),
        requeues=requeues,
    )


def visible_gpus() -> int:
    """Counted without importing torch."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([device for device in visible.split(",") if device.strip() not in ("", "-1")])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _launcher(wanted: LaunchSettings, hosts: Mapping[str, int]) -> str:
    if wanted.launcher:
        return wanted.launcher
    if wanted.launcher_config:
        return "accelerate"
    return "torchrun" if hosts or wanted.nodes * (wanted.nproc or max(wanted.gpus, 1)) > 1 else "python"


def _requeues(settings: Settings) -> int:
    if settings.launch.requeues is not None:
        return settings.launch.requeues
    return (
        _DEFAULT_REQUEUES if settings.launch.scheduler == "slurm" and set(settings.callbacks) >= _CARRY_A_RUN_ON else 0
    )


def _hosts(wanted: LaunchSettings) -> dict[str, int]:
    """`nodes` and `nproc` take a part of what a hostfile offers."""
    if not wanted.hostfile:
        return {}
    hosts = read_hostfile(Path(wanted.hostfile))
    if "nodes" in wanted.model_fields_set:
        if wanted.nodes > len(hosts):
            raise BadInput(
                f"nodes is {wanted.nodes}, but {wanted.hostfile} lists {len(hosts)}. Lower it, or add hosts."
            )
        hosts = dict(list(hosts.items())[: wanted.nodes])
    if wanted.nproc and wanted.nproc > (fewest := min(hosts.values())):
        raise BadInput(f"nproc is {wanted.nproc}, but a host in {wanted.hostfile} has slots={fewest}. Lower it.")
    return {host: wanted.nproc or slots for host, slots in hosts.items()}


def mistakes_in(job: Job, settings: Settings) -> Iterator[Problem]:
    wanted = settings.launch
    yield from map(Problem, job.contradictions())
    if wanted.scheduler != "local" and job.hosts:
        yield Problem(f"{wanted.scheduler} chooses the hosts itself. Drop the hostfile, and give nodes.")
    if wanted.scheduler == "local" and wanted.nodes > 1 and not job.hosts:
        yield Problem(f"{wanted.nodes} nodes need a hostfile, or the slurm or ray scheduler. Give one of them.")
    if wanted.scheduler != "slurm" and job.requeues:
        yield Problem(f"only Slurm requeues jobs, and the scheduler is {wanted.scheduler}. Set requeues to 0.")
    if "HF_TOKEN" in job.env or any(re.match("--hub[_-]token", word) for word in job.command):
        yield Problem("a job's command and env are shown and stored. Export HF_TOKEN instead, or use `hf auth login`.")
    if job.launcher_config and not Path(job.launcher_config).is_file():
        yield Problem(f"the launcher config {job.launcher_config} does not exist.")
    script = job.command[1] if job.command[0] == "python" and job.command[1:] else ""
    if script.endswith(".py") and not Path(script).is_file():
        yield Problem(f"the script {script} does not exist.")
    if job.requeues and 0 < seconds_in(wanted.time or settings.slurm.time or "0") <= job.grace:
        yield Problem(
            f"the job would be told to save {job.grace:g} s before its time limit, which is before it starts. "
            "Raise time, or lower preemption_margin."
        )
    if job.requeues and settings.callbacks and (lacking := _CARRY_A_RUN_ON - set(settings.callbacks)):
        yield Problem(f"requeues carry a run on only with {' and '.join(sorted(lacking))} in callbacks.", warning=True)
