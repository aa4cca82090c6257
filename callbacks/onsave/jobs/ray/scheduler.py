"""Outside a Ray job: submits and watches it through Ray's Jobs API. Its name is its id, and Ray refuses a used id."""

import math
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onsave.base import versions
from onsave.base.errors import BadInput, Problem
from onsave.base.files import write_json
from onsave.jobs.folder import (
    ACCEPTED,
    LOG,
    SPEC,
    STARTED,
    Accepted,
    JobSpec,
    JobStatus,
    collect_statuses,
    read_record,
    record_outcome,
    recorded_job_id,
    recorded_outcome,
    runner_command,
)
from onsave.jobs.job import Job, Scheduler, SchedulerUnavailable, refuse_on_errors
from onsave.jobs.ray.resources import NOT_INSTALLED, Amounts, WorkerRequest, place_workers
from onsave.jobs.ray.waiting import HELD, is_held, is_waiting, last_in_line, put_behind
from onsave.settings.jobs import ClusterSettings
from onsave.settings.run import Settings

_TIMEOUT = 60  # seconds, for each request
_MAX_NODES = 10_000  # the most that Ray lists at once
_OUTCOME_DELAY = 300  # seconds that a shared file system may take to show a finished job's outcome


class RayScheduler(Scheduler):
    name = "ray"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._waiting: dict[WorkerRequest, Path] = {}  # for each size of job, one that may still be waiting

    def submit(self, job: Job, secrets: Mapping[str, str]) -> str | None:
        """Send the job to Ray, or hold it back. Secrets are not sent: Ray's dashboard would show them to all."""
        refuse_on_errors(_job_problems(job) or self._capacity_problems(job))
        if recorded_job_id(job.folder):
            return job.name
        (spec := self.spec(job)).store(job.folder)
        request = WorkerRequest.for_job(spec)
        earlier = last_in_line(self._waiting[request]) if request in self._waiting else None
        if earlier and is_waiting(earlier):
            (job.folder / HELD).touch()
            write_json(job.folder / ACCEPTED, asdict(Accepted(job.name)), versions.JOB)
            put_behind(earlier, job.folder)
        if not (earlier and is_waiting(earlier)):  # check again: its runner may not have seen this job
            self.send(job.folder)
        self._waiting[request] = job.folder
        return job.name

    def send(self, folder: Path) -> None:
        """Give Ray the job that is stored in this folder. Doing that twice does no harm."""
        spec = JobSpec.load(folder)
        env = {"RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(spec.grace) + 10)}  # or Ray kills the runner after 3 s
        with self._request(ignore="already exists") as client:
            client.submit_job(entrypoint=_entrypoint(folder), submission_id=spec.name, runtime_env={"env_vars": env})
        write_json(folder / ACCEPTED, asdict(Accepted(spec.name)), versions.JOB)
        (folder / HELD).unlink(missing_ok=True)

    def look_up(self, folders: Mapping[str, Path]) -> dict[str, JobStatus]:
        held = {folder for folder in folders.values() if is_held(folder)}  # before the query, or one could look lost

        def status(folder: Path, entry: Any) -> JobStatus:
            if entry is None and folder in held:
                return JobStatus(recorded_job_id(folder) or "", "queued", "an earlier job waits for the same resources")
            return _status(folder, entry)

        found = collect_statuses(folders, self._jobs, status)
        self._restart_lines([folders[name] for name, status in found.items() if status.state == "queued"])
        return found

    def cancel(self, job_id: str, folder: Path) -> None:
        if recorded_outcome(folder):
            return
        if is_held(folder):
            record_outcome(folder, JobStatus(job_id, "cancelled", "it was cancelled"))
        with self._request(ignore="does not exist") as client:
            client.stop_job(job_id)

    def script(self, job: Job) -> str:
        return _entrypoint(job.folder)

    def check(self, job: Job) -> list[Problem]:
        if not find_spec("ray"):
            return [Problem(NOT_INSTALLED, ("onsave", "scheduler"))]
        try:
            return _job_problems(job) or self._capacity_problems(job)
        except SchedulerUnavailable as error:
            return [Problem(str(error), ("onsave", "ray"), warning=True)]

    def hardware(self) -> ClusterSettings:
        return ClusterSettings(gpus_per_node=max(int(node.get("GPU", 0)) for node in self._nodes()))

    @classmethod
    def environment_may_differ(cls, settings: Settings) -> bool:
        return True  # jobs get the environment that Ray was started with

    def _restart_lines(self, queued: list[Path]) -> None:
        """Send the held jobs that are stuck, because the runner ahead of them was stopped or lost while it waited."""
        lines = defaultdict(list)
        for folder in queued:
            if spec := read_record(folder / SPEC, JobSpec):
                lines[WorkerRequest.for_job(spec)].append(folder)
        for request, line in lines.items():
            self._waiting[request] = line[-1]
            if all(map(is_held, line)):
                self.send(line[0])

    def _capacity_problems(self, job: Job) -> list[Problem]:
        """Report a job that is too large for the cluster. Ray would leave it pending for ever."""
        try:
            place_workers(WorkerRequest.for_job(job.spec(self.name)), self._nodes())
        except BadInput as error:
            return [Problem(str(error))]
        return []

    def _nodes(self) -> list[Amounts]:
        with self._request() as client:
            from ray.util.state import list_nodes

            alive = list_nodes(client.get_address(), [("state", "=", "ALIVE")], limit=_MAX_NODES, timeout=_TIMEOUT)
            return [node.resources_total for node in alive]

    def _jobs(self) -> dict[str, Any]:
        with self._request() as client:
            return {job.submission_id: job for job in client.list_jobs()}

    @cached_property
    def _client(self) -> Any:
        from ray.job_submission import JobSubmissionClient

        class ClientWithTimeout(JobSubmissionClient):
            def _do_request(self, *arguments: Any, **options: Any) -> Any:  # no public method takes a timeout
                return super()._do_request(*arguments, **{"timeout": _TIMEOUT, **options})

        return ClientWithTimeout(self._settings.ray.address)

    @contextmanager
    def _request(self, ignore: str | None = None) -> Iterator[Any]:
        """Yield the client. Any error becomes `SchedulerUnavailable`, unless its message contains `ignore`."""
        try:
            yield self._client
        except Exception as error:
            if not (ignore and ignore in str(error)):
                remedy = "Check ray.address, which must be the dashboard's URL, such as http://head:8265."
                raise SchedulerUnavailable(f"Ray did not answer: {str(error).strip()[-500:]} {remedy}") from None


def _entrypoint(folder: Path) -> str:
    return f"exec {shlex.join(runner_command(folder))} >> {shlex.quote(str(folder.absolute() / LOG))} 2>&1"


def _job_problems(job: Job) -> list[Problem]:
    problems = list(job.launcher_problems())
    if job.launcher == "mpirun" and job.resources.nodes > 1:
        problems.append(Problem("mpirun cannot reach a second Ray node. Use the torchrun launcher."))
    return problems


def _status(folder: Path, entry: Any) -> JobStatus:
    if entry is None:
        return JobStatus(recorded_job_id(folder) or "", "lost", "Ray no longer knows it")
    job_id = entry.submission_id
    if entry.status == "STOPPED":
        return JobStatus(job_id, "cancelled", "it was cancelled")
    if entry.status == "FAILED":  # with no exit status, its node or Ray's head has failed
        return JobStatus(job_id, "failed" if (entry.driver_exit_code or 0) > 0 else "lost", entry.message or "")
    if entry.status == "SUCCEEDED" and time.time() > entry.end_time / 1000 + _OUTCOME_DELAY:
        return JobStatus(job_id, "lost", "it ended without an exit status")
    return JobStatus(job_id, "running" if (folder / STARTED).exists() else "queued")
