"""How a job ended, as its folder records it. Reading it asks no scheduler and imports next to nothing."""

import signal
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, TypeVar

from onsave.base.files import write_json
from onsave.jobs.folder import OUTCOME, known_id, read_record

State = Literal["queued", "running", "succeeded", "failed", "cancelled", "lost"]  # lost: worth another attempt
Listed = TypeVar("Listed")


@dataclass(frozen=True)
class JobStatus:
    job_id: str
    state: State
    reason: str = ""
    exit_status: int | None = None  # of the command, if it came to an end

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


def recorded_outcome(folder: Path) -> JobStatus | None:
    return read_record(folder / OUTCOME, JobStatus)


def record_outcome(folder: Path, status: JobStatus) -> None:
    write_json(folder / OUTCOME, asdict(status))


def settled(folder: Path, status: JobStatus) -> JobStatus:
    """Record an end that the job could not record itself, unless it has done so in the meantime."""
    if own := recorded_outcome(folder):
        return own
    if folder.is_dir():
        record_outcome(folder, status)
    return status


def status_by_name(
    folders: Mapping[str, Path],
    query: Callable[[], Mapping[str, Listed]],
    judge: Callable[[Path, Listed | None], JobStatus | None],
) -> dict[str, JobStatus]:
    """Answer from the folders, and for the rest from one `query`, whose entry for each job `judge` interprets."""
    found = {name: outcome for name, folder in folders.items() if (outcome := recorded_outcome(folder))}
    unanswered = {name: folder for name, folder in folders.items() if name not in found}
    # Noted before the query, or a job that someone else submits during it would seem to have vanished.
    submitted = {name for name, folder in unanswered.items() if known_id(folder)}
    listed = query() if unanswered else {}
    for name, folder in unanswered.items():
        if (name in listed or name in submitted) and (status := judge(folder, listed.get(name))):
            found[name] = settled(folder, status) if status.ended else status
    return found


def exited(job_id: str, status: int) -> JobStatus:
    """The outcome of a command that ended by itself. `status` is as a shell gives it: 128 + N after signal N."""
    if status == 0:
        return JobStatus(job_id, "succeeded", exit_status=0)
    hint = " (killed, perhaps for lack of memory)" if status == 128 + signal.SIGKILL else ""
    return JobStatus(job_id, "failed", f"exit status {status}{hint}", status)
