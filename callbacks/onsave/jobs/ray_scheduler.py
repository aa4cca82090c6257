"""Runs jobs through Ray's Jobs API. A job's name is its id, and Ray takes no id twice."""

import math
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput, Problem
from onsave.base.files import write_json
from onsave.jobs.folder import ACCEPTED, LOG, STARTED, Accepted, known_id
from onsave.jobs.job import Job, SchedulerUnavailable, refuse_if_any
from onsave.jobs.outcome import JobStatus, recorded_outcome, status_by_name
from onsave.jobs.plan import runner_command
from onsave.jobs.ray_bundles import lay_out, request_of
from onsave.jobs.ray_resources import NOT_INSTALLED
from onsave.settings.jobs import ClusterSettings, RaySettings

_RECORD_DELAY = 300  # seconds that a shared file system may take to show a finished job's outcome


class RayScheduler:
    def __init__(self, settings: RaySettings) -> None:
        self._settings = settings

    def submit(self, job: Job, secrets: Mapping[str, str]) -> str | None:
        """Secrets stay here: Ray's dashboard would show them to everyone."""
        refuse_if_any(_mistakes_in(job) or self._lack_of_room(job))
        job.plan("ray").store(job.folder)
        patience = {"RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(job.grace) + 10)}  # or it kills the runner after 3 s
        with self._asking(despite="already exists") as client:
            client.submit_job(entrypoint=self.script(job), submission_id=job.name, runtime_env={"env_vars": patience})
        write_json(job.folder / ACCEPTED, asdict(Accepted(job.name)))
        return job.name

    def look_up(self, folders: Mapping[str, Path]) -> dict[str, JobStatus]:
        return status_by_name(folders, self._jobs, _status)

    def cancel(self, job_id: str, folder: Path) -> None:
        if not recorded_outcome(folder):
            with self._asking(despite="does not exist") as client:
                client.stop_job(job_id)

    def script(self, job: Job) -> str:
        return f"exec {shlex.join(runner_command(job.folder))} >> {shlex.quote(str(job.folder.absolute() / LOG))} 2>&1"

    def check(self, job: Job) -> list[Problem]:
        if not find_spec("ray"):
            return [Problem(NOT_INSTALLED, ("onsave", "scheduler"))]
        try:
            return _mistakes_in(job) or self._lack_of_room(job)
        except SchedulerUnavailable as error:
            return [Problem(str(error), ("onsave", "ray"), warning=True)]

    def hardware(self) -> ClusterSettings:
        with self._asking() as client:
            return ClusterSettings(gpus_per_node=max(int(node.get("GPU", 0)) for node in client.nodes()))

    def _lack_of_room(self, job: Job) -> list[Problem]:
        """Ray itself would leave such a job pending for ever."""
        with self._asking() as client:
            nodes = client.nodes()
        try:
            lay_out(request_of(job.plan("ray")), nodes)
        except BadInput as error:
            return [Problem(str(error))]
        return []

    def _jobs(self) -> dict[str, Any]:
        with self._asking() as client:
            return {job.submission_id: job for job in client.list_jobs()}

    @cached_property
    def _client(self) -> Any:
        from onsave.jobs.ray_client import Client

        return Client(self._settings.address)

    @contextmanager
    def _asking(self, despite: str | None = None) -> Iterator[Any]:
        """Ray's client raises errors of many kinds, all of which leave the request's fate unknown."""
        try:
            yield self._client
        except Exception as error:
            if not (despite and despite in str(error)):
                remedy = "Check ray.address, which is the dashboard's, such as http://head:8265."
                raise SchedulerUnavailable(f"Ray did not answer: {str(error).strip()[-500:]} {remedy}") from None


def _mistakes_in(job: Job) -> list[Problem]:
    problems = [Problem(message) for message in job.contradictions()]
    if job.launcher == "mpirun" and job.resources.nodes > 1:
        problems.append(Problem("mpirun cannot reach a second Ray node. Use the torchrun launcher."))
    return problems


def _status(folder: Path, listed: Any) -> JobStatus:
    if listed is None:
        return JobStatus(known_id(folder) or "", "lost", "Ray no longer knows it")
    job_id = listed.submission_id
    if listed.status == "STOPPED":
        return JobStatus(job_id, "cancelled", "it was cancelled")
    if listed.status == "FAILED":  # without an exit status, it went down with its node or with Ray's head
        return JobStatus(job_id, "failed" if (listed.driver_exit_code or 0) > 0 else "lost", listed.message or "")
    if listed.status == "SUCCEEDED" and time.time() > listed.end_time / 1000 + _RECORD_DELAY:
        return JobStatus(job_id, "lost", "it ended without an exit status")
    return JobStatus(job_id, "running" if (folder / STARTED).exists() else "queued")
