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

from onsave.base.errors import Problem
from onsave.base.files import write_json
from onsave.jobs.environment import scrubbed
from onsave.jobs.folder import ACCEPTED, CANCEL, LOG, STARTED, Accepted, read_record
from onsave.jobs.job import Job, SchedulerUnavailable, refuse_if_any
from onsave.jobs.outcome import JobStatus, recorded_outcome, status_by_name
from onsave.jobs.plan import runner_command
from onsave.jobs.runner import WHEN_ACCEPTED
from onsave.jobs.spread import describe_nodes
from onsave.settings.jobs import ClusterSettings, LocalSettings

_SILENCE_SECONDS = 600  # after which a job on another host is lost; far beyond NFS's caches and the clocks' skew
_GPUS_KEY = ("onsave", "local", "gpus")


class LocalScheduler:
    def __init__(self, settings: LocalSettings) -> None:
        self._settings = settings
        self._folders: set[Path] = set()  # of the jobs that may be running

    def submit(self, job: Job, secrets: Mapping[str, str]) -> str | None:
        refuse_if_any(self.check(job))
        running = self._running_here()
        taken = {device for accepted in running for device in accepted.devices}
        wanted = min(job.resources.gpus, len(self._settings.gpus))
        devices = [device for device in self._settings.gpus if device not in taken][:wanted]
        if len(running) >= self._settings.max_jobs or len(devices) < wanted:
            return None
        visible = ",".join(devices or self._settings.gpus)  # a job that names no count shares them all
        env = scrubbed(os.environ) | dict(secrets) | {"CUDA_VISIBLE_DEVICES": visible, "HIP_VISIBLE_DEVICES": visible}
        try:
            job_id = _start(job, env, devices)
        except OSError as error:
            raise SchedulerUnavailable(f"the job could not be started: {error}") from None
        self._folders.add(job.folder)
        return job_id

    def look_up(self, folders: Mapping[str, Path]) -> dict[str, JobStatus]:
        found = status_by_name(folders, dict, lambda folder, _: _status(folder))
        self._folders |= {folders[name] for name, status in found.items() if not status.ended}
        return found

    def cancel(self, job_id: str, folder: Path) -> None:
        if recorded_outcome(folder) or not (accepted := read_record(folder / ACCEPTED, Accepted)):
            return
        (folder / CANCEL).touch()
        self._folders.add(folder)  # it holds its place until it has gone
        if process := _process_of(accepted):
            with suppress(psutil.Error):
                process.terminate()

    def script(self, job: Job) -> str:
        return f"cd {shlex.quote(str(job.cwd))}\n{describe_nodes(job.plan('local'))}"

    def check(self, job: Job) -> list[Problem]:
        problems = [Problem(message) for message in job.contradictions()]
        asked, listed = job.resources, len(self._settings.gpus)
        if asked.nodes > 1:
            problems.append(Problem(f"a local job has one node, not {asked.nodes}. Use the slurm or ray scheduler."))
        if asked.gpus > listed:
            remedy = "List more, or ask for fewer." if listed else "It will see no GPU until you list some."
            message = f"a job asks for gpus: {asked.gpus}, and local.gpus lists {listed} devices. {remedy}"
            problems.append(Problem(message, _GPUS_KEY, warning=not listed))
        return problems

    def hardware(self) -> ClusterSettings:
        return ClusterSettings(gpus_per_node=len(self._settings.gpus))

    def _running_here(self) -> list[Accepted]:
        records = {folder: read_record(folder / ACCEPTED, Accepted) for folder in self._folders}
        running = {
            folder: accepted
            for folder, accepted in records.items()
            if accepted and not recorded_outcome(folder) and _process_of(accepted)
        }
        self._folders = set(running)
        return list(running.values())


def _start(job: Job, env: dict[str, str], devices: list[str]) -> str:
    job.plan("local").store(job.folder)
    with (job.folder / LOG).open("ab") as log:
        argv = runner_command(job.folder, WHEN_ACCEPTED)
        runner = subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
    try:
        accepted = Accepted(str(runner.pid), socket.gethostname(), _birth_of(psutil.Process(runner.pid)), devices)
        write_json(job.folder / ACCEPTED, asdict(accepted))
    finally:
        threading.Thread(target=runner.communicate, daemon=True).start()  # lets it begin, and leaves no zombie
    return accepted.job_id


def _status(folder: Path) -> JobStatus | None:
    if not (accepted := read_record(folder / ACCEPTED, Accepted)):
        return JobStatus("", "lost", f"{folder / ACCEPTED} is missing or damaged")
    if _process_of(accepted) or (accepted.host != socket.gethostname() and _shows_life(folder)):
        return JobStatus(accepted.job_id, "running")
    if (folder / CANCEL).exists():
        return JobStatus(accepted.job_id, "cancelled", "it was cancelled")
    return JobStatus(accepted.job_id, "lost", f"its process on {accepted.host} went without an exit status")


def _shows_life(folder: Path) -> bool:
    latest = max(path.stat().st_mtime for path in (folder / ACCEPTED, folder / STARTED) if path.exists())
    return time.time() - latest < _SILENCE_SECONDS


def _process_of(accepted: Accepted) -> psutil.Process | None:
    """The job's runner, if it is alive on this host."""
    if accepted.host == socket.gethostname():
        with suppress(psutil.Error):
            process = psutil.Process(int(accepted.job_id))
            if abs(_birth_of(process) - accepted.born) < 1.5 and process.status() != psutil.STATUS_ZOMBIE:
                return process
    return None


def _birth_of(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # since boot, so that setting the clock does not change it
