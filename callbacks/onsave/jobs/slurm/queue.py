"""Reads the user's jobs from squeue."""

import os
import pwd
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from onsave.jobs.folder import ACCEPTED, Accepted, JobStatus, read_record, recorded_job_id
from onsave.jobs.job import SchedulerUnavailable
from onsave.jobs.slurm.client import END_STATES, SlurmError, outcome_from_log, run_slurm
from onsave.jobs.slurm.options import cluster_flags

_QUEUED = ("PENDING", "CONFIGURING", "REQUEUE", "RESV_DEL_HOLD", "SPECIAL_EXIT")


class QueueEntry(NamedTuple):
    job_id: str
    state: str
    reason: str


def read_queue(folders: Iterable[Path], clusters: str | None) -> dict[str, QueueEntry]:
    """The newest job of each name, from one query for each cluster that these jobs are on.

    `clusters` is where to look for a job that has not recorded its own.
    """
    records = [read_record(folder / ACCEPTED, Accepted) or Accepted("") for folder in folders]
    # A colleague may run `onsave sync`. Without the submitter's jobs in the list, they would all look lost.
    users = _user_flags({os.getuid() if record.user is None else record.user for record in records})
    queue: dict[str, QueueEntry] = {}
    for cluster in {record.cluster or clusters for record in records}:
        query = (*cluster_flags(cluster), *users, "--states=all", "--sort=i", "--format=%j|%A|%T|%r")
        try:
            rows = [line.split("|", 3) for line in run_slurm("squeue", "--noheader", "--all", *query).splitlines()]
        except SlurmError as error:
            raise SchedulerUnavailable(f"Slurm could not be asked about its jobs: {error}") from None
        queue |= {name: QueueEntry(*rest) for name, *rest in rows if len(rest) == 3}
    return queue


def status_of(folder: Path, entry: QueueEntry | None) -> JobStatus | None:
    if entry is None:
        if not (job_id := recorded_job_id(folder)):
            return None
        return outcome_from_log(job_id, folder) or JobStatus(job_id, "lost", "it left the queue without an exit status")
    job_id, state, reason = entry
    if state in END_STATES:
        logged = state == "FAILED" and outcome_from_log(job_id, folder)  # the log may know a more exact cause
        return logged if logged and logged.state == "failed" else JobStatus(job_id, *END_STATES[state])
    if state.startswith(_QUEUED):
        return JobStatus(job_id, "queued", "" if reason == "None" else reason)
    # COMPLETED counts as running until the job's outcome file, and so its results, are visible on this host.
    return JobStatus(job_id, "running")


def has_jobs_in_account(account: str | None, clusters: str | None) -> bool:
    """Whether the user has unfinished jobs in this account, or else in their default one. True if that is not known."""
    if not account:
        with suppress(SlurmError, KeyError):
            user = pwd.getpwuid(os.getuid()).pw_name
            lines = run_slurm("sacctmgr", "--noheader", "--parsable2", "show", "user", user, "format=DefaultAccount")
            account = ",".join(lines.split())
    query = [*cluster_flags(clusters), *_user_flags({os.getuid()}), *([f"--account={account}"] if account else [])]
    try:
        return any(map(str.isdigit, run_slurm("squeue", "--noheader", "--all", *query, "--format=%A").splitlines()))
    except SlurmError:
        return True


def _user_flags(users: set[int]) -> list[str]:
    """squeue's filter for these users. Empty if this host does not know one: squeue would then list no jobs."""
    try:
        return ["--user=" + ",".join(pwd.getpwuid(user).pw_name for user in sorted(users))]
    except KeyError:
        return []
