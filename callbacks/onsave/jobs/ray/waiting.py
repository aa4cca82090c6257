"""Keeps jobs out of Ray while an earlier one with the same resources waits there.

A job that waits in Ray has two processes on the head node. A held job is only a folder. Each job's folder names the
next, and its runner sends that one to Ray when it has got its own nodes. So the queue moves without the submitter.
"""

from collections.abc import Iterator
from pathlib import Path

from onsave.base import versions
from onsave.base.files import write_json
from onsave.jobs.folder import STARTED, read_record, recorded_outcome

HELD = "held"  # exists until the job is sent to Ray
_NEXT = "next.json"


def is_held(folder: Path) -> bool:
    return (folder / HELD).exists()


def is_waiting(folder: Path) -> bool:
    """Whether a submitted job has no nodes yet. It may be held, or in Ray."""
    return not (folder / STARTED).exists() and not recorded_outcome(folder)


def last_in_line(folder: Path) -> Path:
    return [folder, *_jobs_behind(folder)][-1]


def put_behind(earlier: Path, folder: Path) -> None:
    write_json(earlier / _NEXT, {"folder": str(folder.absolute())}, versions.JOB, durable=False)


def next_to_send(folder: Path) -> Path | None:
    """The held job whose turn comes after this one. Cancelled jobs are skipped."""
    following = next((job for job in _jobs_behind(folder) if not recorded_outcome(job)), None)
    return following if following and is_held(following) else None


def _jobs_behind(folder: Path) -> Iterator[Path]:
    while following := read_record(folder / _NEXT, lambda folder: Path(folder)):
        yield (folder := following)
