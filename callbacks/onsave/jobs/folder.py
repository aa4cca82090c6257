"""The files in a job's folder, from which any process can tell what became of the job."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from onsave.base.files import UnreadableFile, read_json

PLAN = "job.json"
LOG = "log.txt"
ACCEPTED = "accepted.json"  # by the submitter, once it knows the job's id
STARTED = "started.json"  # by the job, which also touches it as a sign of life
CANCEL = "cancel"  # asks the job to end, from any host
OUTCOME = "outcome.json"

Record = TypeVar("Record")


@dataclass(frozen=True)
class Accepted:
    job_id: str
    host: str = ""  # the rest describes a local job
    born: float = 0  # tells its process from a later one with the same pid
    devices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Started:
    job_id: str
    log_offset: int  # where this start's output begins, in a log that requeues append to


def read_record(path: Path, kind: Callable[..., Record]) -> Record | None:
    """None for a damaged record too: the job then counts as lost and runs again, which mends it."""
    try:
        return kind(**read_json(path))
    except (FileNotFoundError, NotADirectoryError, UnreadableFile, TypeError):
        return None


def known_id(folder: Path) -> str | None:
    """The id of a job that was accepted or has started."""
    record = read_record(folder / ACCEPTED, Accepted) or read_record(folder / STARTED, Started)
    return record.job_id if record else None
