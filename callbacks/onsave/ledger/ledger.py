"""Reads and writes the records under `<output_dir>/_onsave/`."""

import hashlib
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from onsave.base import versions
from onsave.base.errors import OnsaveError
from onsave.base.files import DamagedFile, UnreadableFile, absolute, read_json, write_json
from onsave.ledger import reading
from onsave.ledger.cache import ChangeLog, RecordCache
from onsave.ledger.heartbeat import Heartbeat
from onsave.ledger.reading import ATTEMPT_FILE, PUSH_FILE, checked, folders_in, read_record, read_step_folder
from onsave.ledger.records import (
    Activity,
    CurrentBenchmark,
    FinalModelRequest,
    FrontPageNote,
    JobRecord,
    NotifyNote,
    PushRecord,
    RunRecord,
    SaveRecord,
    StateUpload,
    WorkerNote,
)
from onsave.ledger.view import Entry, RunView

Note = TypeVar("Note", FinalModelRequest, StateUpload, WorkerNote, FrontPageNote, NotifyNote)

ACTIVITY_SECONDS = 5


class RecordChanged(OnsaveError):
    """Another process has written a record since this one read it. Read the records again."""


class NoteFile(Generic[Note]):
    """The file of one note. A missing or damaged file reads as None."""

    def __init__(self, path: Path, kind: type[Note], changes: ChangeLog) -> None:
        self._path = path
        self._kind: type[Note] = kind
        self._changes = changes

    def read(self) -> Note | None:
        try:
            return checked(read_json(self._path, versions.RUN), self._kind, str(self._path))
        except (FileNotFoundError, DamagedFile):
            return None

    def write(self, note: Note) -> None:
        write_json(self._path, _without_empty_fields(note), versions.RUN, durable=False)
        self._changes.add()

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        self._changes.add()


class Ledger:
    def __init__(self, output_dir: Path) -> None:
        self.output_dir = absolute(output_dir)
        self.root = self.output_dir / "_onsave"  # `push_to_hub` leaves out names that begin with an underscore
        self.steps = self.root / reading.STEPS
        self.template = self.root / "template"
        self.objects = self.root / "objects"
        self.revisions = self.root / "revisions"
        self.worker_log = self.root / "worker.log"
        self.training_lease = self.root / "training.lease"
        self.changes = ChangeLog(self.root / "changed")
        self.cache = RecordCache(self.root, self.changes)
        self.progress = Heartbeat(self.root / "progress")  # an upload or a job made progress
        self.final_model = NoteFile(self.root / "final-model.json", FinalModelRequest, self.changes)
        self.state_upload = NoteFile(self.root / "state.json", StateUpload, self.changes)
        self.worker = NoteFile(self.root / "worker.json", WorkerNote, self.changes)
        self.front_page = NoteFile(self.root / "showcase.json", FrontPageNote, self.changes)
        self.notified = NoteFile(self.root / "notified.json", NotifyNote, self.changes)
        self._delivered = self.root / "delivered.json"
        self._activity = self.root / "activity.json"
        self._benchmarks = self.root / reading.BENCHMARKS
        self._run = self.root / reading.RUN_FILE

    def exists(self) -> bool:
        return self._run.exists()

    def folder_of(self, step: int, save_id: str) -> Path:
        return self.steps / f"{step:09d}" / save_id

    def write_run(self, run: RunRecord) -> None:
        self._write(self._run, asdict(run))

    def write_save(self, save: SaveRecord) -> None:
        skip = {"skipped": save.skipped.reason, "skip_kind": save.skipped.kind} if save.skipped else {}
        # Not flushed: this runs on the training thread, where a flush would wait for the checkpoint's own data.
        self._write(self.folder_of(save.step, save.save_id) / "save.json", vars(save) | skip, save.step, durable=False)

    def write_push(self, entry: Entry, push: PushRecord) -> None:
        """A commit has a file of its own. So a process that stalled cannot overwrite it with its failure."""
        self._write(
            entry.folder / (PUSH_FILE if push.commit else ATTEMPT_FILE), _without_empty_fields(push), entry.step
        )
        if push.commit:
            (entry.folder / ATTEMPT_FILE).unlink(missing_ok=True)
        entry.push = push

    def write_job(self, entry: Entry, job: JobRecord) -> None:
        self.require_unchanged(entry, job.benchmark)
        self._write(_job_file(entry, job.benchmark), _without_empty_fields(job), entry.step)
        entry.job_records[job.benchmark] = job

    def require_unchanged(self, entry: Entry, benchmark: str) -> None:
        """Raise `RecordChanged` if the job's record on disk is not the one in `entry`."""
        with suppress(FileNotFoundError, DamagedFile):
            stored, known = (
                read_record(path := str(_job_file(entry, benchmark)), JobRecord),
                entry.job_records.get(benchmark),
            )
            if known is None or _without_empty_fields(stored) != _without_empty_fields(known):
                self.changes.add(entry.step)  # in case that process could not
                raise RecordChanged(f"another process has just changed {path}. Run the command again.")

    def write_current_benchmark(self, current: CurrentBenchmark) -> None:
        self._write(self._benchmarks / f"{quote(current.benchmark, safe='')}.json", asdict(current))

    def read_current_benchmarks(self) -> dict[str, CurrentBenchmark]:
        return reading.read_current_benchmarks(self.root)

    def show_activity(self, active: bool = True) -> None:
        with suppress(OSError):  # only a hint for `status`
            if not active:
                self._activity.unlink()
            elif self.exists():
                activity = Activity(host=socket.gethostname(), pid=os.getpid(), at=time.time())
                write_json(self._activity, asdict(activity), versions.RUN, durable=False)

    def is_worked_on(self) -> bool:
        """Whether a worker, a follow-up job or `onsave sync` is doing the run's work now."""
        with suppress(OSError, UnreadableFile):
            activity = read_record(str(self._activity), Activity)
            if activity.host == socket.gethostname():
                with suppress(PermissionError):  # it is another user's
                    os.kill(activity.pid, 0)
            return abs(time.time() - activity.at) < 6 * ACTIVITY_SECONDS
        return False

    def write_plan(self, plan: dict[str, Any]) -> str:
        """Store how a benchmark is to be run, and return the id by which records name it."""
        if not (path := self._plan(plan_id := id_of(plan))).exists():
            write_json(path, plan, versions.RUN)
        return plan_id

    def read_plan(self, plan_id: str) -> dict[str, Any]:
        try:
            return read_json(self._plan(plan_id), versions.RUN)
        except FileNotFoundError:
            raise UnreadableFile(f"{self._plan(plan_id)} is missing. `onsave bench` writes it again.") from None

    def read_delivered(self) -> dict[str, list[str]]:
        """For each tracker, the names of the jobs whose scores it has received."""
        try:
            return read_json(self._delivered, versions.RUN)
        except (FileNotFoundError, DamagedFile):
            return {}

    def write_delivered(self, delivered: dict[str, list[str]]) -> None:
        self._write(self._delivered, delivered, durable=False)

    def read_run(self) -> RunRecord:
        return reading.read_run(self.root)

    def read(self) -> RunView:
        """Reads every record. A process that looks again and again uses `cache`."""
        run, damaged = self.read_run(), list[str]()
        entries = [entry for step in folders_in(str(self.steps)) for entry in read_step_folder(step, damaged)]
        return reading.view_of(self.root, run, entries, damaged, self.read_current_benchmarks())

    def read_step(self, step: int) -> list[Entry]:
        """The saves of one step, oldest first."""
        return read_step_folder(str(self.steps / f"{step:09d}"), [])

    def without_save_record(self) -> Iterator[Path]:
        """The folders of saves whose record is damaged, or was never written."""
        for folder in self.steps.glob("[0-9]*/[!_]*/"):
            try:
                read_record(str(folder / "save.json"), SaveRecord)
            except (DamagedFile, FileNotFoundError):
                yield folder
            except OSError:
                continue

    def _plan(self, plan_id: str) -> Path:
        return self.root / "plans" / f"{plan_id}.json"

    def _write(self, path: Path, fields: dict[str, Any], step: int | None = None, durable: bool = True) -> None:
        write_json(path, fields, versions.RUN, durable=durable)
        self.changes.add(step)


def _without_empty_fields(record: Any) -> dict[str, Any]:
    """This makes thousands of records much quicker to read."""
    return {name: value for name, value in asdict(record).items() if value}


def _job_file(entry: Entry, benchmark: str) -> Path:
    return entry.folder / f"job-{quote(benchmark, safe='')}.json"


def id_of(plan: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(plan, sort_keys=True).encode()).hexdigest()[:16]
