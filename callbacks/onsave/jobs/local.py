"""Runs jobs as detached processes on this machine. All their state is on disk, for any later process to read."""

import os
import shlex
import socket
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from onsave.base import versions
from onsave.base.errors import Problem
from onsave.base.files import write_json
from onsave.jobs.folder import (
    ACCEPTED,
    CANCEL,
    LOG,
    STARTED,
    WHEN_ACCEPTED,
    Accepted,
    JobStatus,
    collect_statuses,
    read_record,
    recorded_outcome,
    runner_command,
)
from onsave.jobs.job import Job, Scheduler, SchedulerUnavailable, refuse_on_errors
from onsave.jobs.launchers import describe_commands
from onsave.jobs.processes import without_parent_job
from onsave.settings.jobs import ClusterSettings
from onsave.settings.run import Settings

# Seconds without a heartbeat after which a job on another host is lost. Much longer than NFS caching and clock skew.
_HEARTBEAT_TIMEOUT = 600
_GPUS_KEY = ("onsave", "local", "gpus")


class LocalScheduler(Scheduler):
    name = "local"

    def __init__(self, settings: Settings) -> None:
        self._local = settings.local
        self._folders: set[Path] = set()  # of the jobs that may be running

    def submit(self, job: Job, secrets: Mapping[str, str]) -> str | None:
        refuse_on_errors(self.check(job))
        running = self._running_jobs()
        taken = {device for accepted in running for device in accepted.devices}
        wanted = min(job.resources.gpus, len(self._local.gpus))
        devices = [device for device in self._local.gpus if device not in taken][:wanted]
        if len(running) >= self._local.max_jobs or len(devices) < wanted:
            return None
        visible = ",".join(devices or self._local.gpus)  # a job that asks for no GPU sees all listed ones
        env = (
            without_parent_job(os.environ)
            | dict(secrets)
            | {"CUDA_VISIBLE_DEVICES": visible, "HIP_VISIBLE_DEVICES": visible}
        )
        try:
            job_id = _start_runner(job, env, devices)
        except OSError as error:
            raise SchedulerUnavailable(f"the job could not be started: {error}") from None
        self._folders.add(job.folder)
        return job_id

    def look_up(self, folders: Mapping[str, Path]) -> dict[str, JobStatus]:
        found = collect_statuses(folders, dict, lambda folder, _: _status(folder))
        self._folders |= {folders[name] for name, status in found.items() if not status.ended}
        return found

    def cancel(self, job_id: str, folder: Path) -> None:
        if recorded_outcome(folder) or not (accepted := read_record(folder / ACCEPTED, Accepted)):
            return
        (folder / CANCEL).touch()
        self._folders.add(folder)  # it counts towards max_jobs until it has exited
        if process := _live_runner(accepted):
            with suppress(psutil.Error):
                process.terminate()

    def script(self, job: Job) -> str:
        return f"cd {shlex.quote(str(job.cwd))}\n{describe_commands(job.spec(self.name))}"

    def check(self, job: Job) -> list[Problem]:
        problems = list(job.launcher_problems())
        asked, listed = job.resources, len(self._local.gpus)
        if asked.nodes > 1:
            problems.append(Problem(f"a local job has one node, not {asked.nodes}. Use the slurm or ray scheduler."))
        if asked.gpus > listed:
            remedy = "List more, or ask for fewer." if listed else "It will see no GPU until you list some."
            message = f"a job asks for gpus: {asked.gpus}, and local.gpus lists {listed} devices. {remedy}"
            problems.append(Problem(message, _GPUS_KEY, warning=not listed))
        return problems

    def hardware(self) -> ClusterSettings:
        return ClusterSettings(gpus_per_node=len(self._local.gpus))

    def _running_jobs(self) -> list[Accepted]:
        records = {folder: read_record(folder / ACCEPTED, Accepted) for folder in self._folders}
        running = {
            folder: accepted
            for folder, accepted in records.items()
            if accepted and not recorded_outcome(folder) and _live_runner(accepted)
        }
        self._folders = set(running)
        return list(running.values())


def _start_runner(job: Job, env: dict[str, str], devices: list[str]) -> str:
    job.spec(LocalScheduler.name).store(job.folder)
    with (job.folder / LOG).open("ab") as log:
        argv = runner_command(job.folder, WHEN_ACCEPTED)
        runner = subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
    try:
        accepted = Accepted(str(runner.pid), socket.gethostname(), _start_time(psutil.Process(runner.pid)), devices)
        write_json(job.folder / ACCEPTED, asdict(accepted), versions.JOB)
    finally:
        # Closes the runner's stdin, which lets it start the job. Then waits for it, so that it leaves no zombie.
        threading.Thread(target=runner.communicate, daemon=True).start()
    return accepted.job_id


def _status(folder: Path) -> JobStatus | None:
    if not (accepted := read_record(folder / ACCEPTED, Accepted)):
        return JobStatus("", "lost", f"{folder / ACCEPTED} is missing or damaged")
    if _live_runner(accepted) or (accepted.host != socket.gethostname() and _has_recent_heartbeat(folder)):
        return JobStatus(accepted.job_id, "running")
    if (folder / CANCEL).exists():
        return JobStatus(accepted.job_id, "cancelled", "it was cancelled")
    return JobStatus(accepted.job_id, "lost", f"its process on {accepted.host} ended without an exit status")


def _has_recent_heartbeat(folder: Path) -> bool:
    latest = max(path.stat().st_mtime for path in (folder / ACCEPTED, folder / STARTED) if path.exists())
    return time.time() - latest < _HEARTBEAT_TIMEOUT


def _live_runner(accepted: Accepted) -> psutil.Process | None:
    """The job's runner, if it is alive on this host."""
    if accepted.host == socket.gethostname():
        with suppress(psutil.Error):
            process = psutil.Process(int(accepted.job_id))
            if abs(_start_time(process) - accepted.born) < 1.5 and process.status() != psutil.STATUS_ZOMBIE:
                return process
    return None


def _start_time(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # seconds since boot, which setting the clock cannot change
