"""Reads and writes the records under `<output_dir>/_onsave/`."""

import hashlib
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin
from urllib.parse import quote

from onsave.base.errors import BadInput, OnsaveError
from onsave.base.files import DamagedFile, UnreadableFile, absolute, parse_json, read_json, write_json
from onsave.ledger.heartbeat import Heartbeat
from onsave.ledger.records import (
    NOT_OURS,
    Activity,
    CurrentBenchmark,
    FinalModelRequest,
    FrontPageNote,
    JobRecord,
    PushRecord,
    RunRecord,
    SaveRecord,
    Skip,
    SkipKind,
    StateUpload,
    WorkerNote,
)
from onsave.ledger.view import Entry, RunView, mark_abandoned

T = TypeVar("T")
Record = TypeVar("Record", RunRecord, SaveRecord, PushRecord, JobRecord, CurrentBenchmark, Activity)
Note = TypeVar("Note", FinalModelRequest, StateUpload, WorkerNote, FrontPageNote)

ACTIVITY_SECONDS = 5
_PUSH, _ATTEMPT = "push.json", "attempt.json"


class RecordChanged(OnsaveError):
    """Another process has written a record since this one read it. Read the records again."""


class NoteFile(Generic[Note]):
    """The file of one note. A missing or damaged file reads as None."""

    def __init__(self, path: Path, kind: type[Note], changes: Heartbeat) -> None:
        self._path = path
        self._kind: type[Note] = kind
        self._changes = changes

    def read(self) -> Note | None:
        try:
            return _checked(read_json(self._path), self._kind, str(self._path))
        except (FileNotFoundError, DamagedFile):
            return None

    def write(self, note: Note) -> None:
        write_json(self._path, _without_empty_fields(note), durable=False)
        self._changes.beat()

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        self._changes.beat()


class Ledger:
    def __init__(self, output_dir: Path) -> None:
        self.output_dir = absolute(output_dir)
        self.root = self.output_dir / "_onsave"  # `push_to_hub` leaves out names that begin with an underscore
        self.steps = self.root / "steps"
        self.template = self.root / "template"
        self.objects = self.root / "objects"
        self.revisions = self.root / "revisions"
        self.worker_log = self.root / "worker.log"
        self.training_lease = self.root / "training.lease"
        self.changes = Heartbeat(self.root / "changed")  # any record was written
        self.progress = Heartbeat(self.root / "progress")  # an upload or a job made progress
        self.final_model = NoteFile(self.root / "final-model.json", FinalModelRequest, self.changes)
        self.state_upload = NoteFile(self.root / "state.json", StateUpload, self.changes)
        self.worker = NoteFile(self.root / "worker.json", WorkerNote, self.changes)
        self.front_page = NoteFile(self.root / "showcase.json", FrontPageNote, self.changes)
        self._delivered = self.root / "delivered.json"
        self._activity = self.root / "activity.json"
        self._benchmarks = self.root / "benchmarks"
        self._run = self.root / "run.json"

    def exists(self) -> bool:
        return self._run.exists()

    def folder_of(self, step: int, save_id: str) -> Path:
        return self.steps / f"{step:09d}" / save_id

    def write_run(self, run: RunRecord) -> None:
        self._write(self._run, asdict(run))

    def write_save(self, save: SaveRecord) -> None:
        skip = {"skipped": save.skipped.reason, "skip_kind": save.skipped.kind} if save.skipped else {}
        # Not flushed: this runs on the training thread, where a flush would wait for the checkpoint's own data.
        self._write(self.folder_of(save.step, save.save_id) / "save.json", asdict(save) | skip, durable=False)

    def write_push(self, entry: Entry, push: PushRecord) -> None:
        """A commit has a file of its own. So a process that stalled cannot overwrite it with its failure."""
        self._write(entry.folder / (_PUSH if push.commit else _ATTEMPT), _without_empty_fields(push))
        if push.commit:
            (entry.folder / _ATTEMPT).unlink(missing_ok=True)
        entry.push = push

    def write_job(self, entry: Entry, job: JobRecord) -> None:
        self.require_unchanged(entry, job.benchmark)
        self._write(_job_file(entry, job.benchmark), _without_empty_fields(job))
        entry.job_records[job.benchmark] = job

    def require_unchanged(self, entry: Entry, benchmark: str) -> None:
        """Raise `RecordChanged` if the job's record on disk is not the one in `entry`."""
        with suppress(FileNotFoundError, DamagedFile):
            stored, known = _read(path := str(_job_file(entry, benchmark)), JobRecord), entry.job_records.get(benchmark)
            if known is None or _without_empty_fields(stored) != _without_empty_fields(known):
                raise RecordChanged(f"another process has just changed {path}. Run the command again.")

    def write_current_benchmark(self, current: CurrentBenchmark) -> None:
        self._write(self._benchmarks / f"{quote(current.benchmark, safe='')}.json", asdict(current))

    def read_current_benchmarks(self) -> dict[str, CurrentBenchmark]:
        found = {}
        for path in self._benchmarks.glob("[!_]*.json"):
            with suppress(FileNotFoundError, DamagedFile):  # then the newest job's definition counts
                current = _read(str(path), CurrentBenchmark)
                found[current.benchmark] = current
        return found

    def show_activity(self, active: bool = True) -> None:
        with suppress(OSError):  # only a hint for `status`
            if not active:
                self._activity.unlink()
            elif self.exists():
                activity = Activity(host=socket.gethostname(), pid=os.getpid(), at=time.time())
                write_json(self._activity, asdict(activity), durable=False)

    def is_worked_on(self) -> bool:
        """Whether a worker, a follow-up job or `onsave sync` is doing the run's work now."""
        with suppress(OSError, UnreadableFile):
            activity = _read(str(self._activity), Activity)
            if activity.host == socket.gethostname():
                with suppress(PermissionError):  # it is another user's
                    os.kill(activity.pid, 0)
            return abs(time.time() - activity.at) < 6 * ACTIVITY_SECONDS
        return False

    def write_plan(self, plan: dict[str, Any]) -> str:
        """Store how a benchmark is to be run, and return the id by which records name it."""
        if not (path := self._plan(plan_id := id_of(plan))).exists():
            write_json(path, plan)
        return plan_id

    def read_plan(self, plan_id: str) -> dict[str, Any]:
        try:
            return read_json(self._plan(plan_id))
        except FileNotFoundError:
            raise UnreadableFile(f"{self._plan(plan_id)} is missing. `onsave bench` writes it again.") from None

    def read_delivered(self) -> dict[str, list[str]]:
        """For each tracker, the names of the jobs whose scores it has received."""
        try:
            return read_json(self._delivered)
        except (FileNotFoundError, DamagedFile):
            return {}

    def write_delivered(self, delivered: dict[str, list[str]]) -> None:
        self._write(self._delivered, delivered, durable=False)

    def read_run(self) -> RunRecord:
        try:
            return _read(str(self._run), RunRecord)
        except (FileNotFoundError, NotADirectoryError):
            raise BadInput(
                f"{self.output_dir} has no onsave records. Give the output_dir of a run that used push_to_hub_revision."
            ) from None
        except DamagedFile as error:
            raise DamagedFile(f"{error}. Move it aside and start training again, which writes a new one.") from None

    def read(self) -> RunView:
        run, damaged = self.read_run(), list[str]()
        entries = [entry for step in _folders_in(str(self.steps)) for entry in _read_step(step, damaged)]
        view = RunView(self.root, run, entries, damaged)
        mark_abandoned(view)
        view.benchmarks = _benchmarks_of_newest_jobs(view.entries) | self.read_current_benchmarks()
        for entry in view.entries:
            entry.benchmarks = view.benchmarks
        return view

    def read_step(self, step: int) -> list[Entry]:
        """The saves of one step, oldest first."""
        return _read_step(str(self.steps / f"{step:09d}"), [])

    def without_save_record(self) -> Iterator[Path]:
        """The folders of saves whose record is damaged, or was never written."""
        for folder in self.steps.glob("[0-9]*/[!_]*/"):
            try:
                _read(str(folder / "save.json"), SaveRecord)
            except (DamagedFile, FileNotFoundError):
                yield folder
            except OSError:
                continue

    def _plan(self, plan_id: str) -> Path:
        return self.root / "plans" / f"{plan_id}.json"

    def _write(self, path: Path, fields: dict[str, Any], durable: bool = True) -> None:
        write_json(path, fields, durable=durable)
        self.changes.beat()


def _without_empty_fields(record: Any) -> dict[str, Any]:
    """This makes thousands of records much quicker to read."""
    return {name: value for name, value in asdict(record).items() if value}


def _job_file(entry: Entry, benchmark: str) -> Path:
    return entry.folder / f"job-{quote(benchmark, safe='')}.json"


def _benchmarks_of_newest_jobs(entries: list[Entry]) -> dict[str, CurrentBenchmark]:
    """For runs of releases that did not record which definition is the current one."""
    in_order = sorted(entries, key=lambda entry: entry.save.saved_at)
    newest = {job.benchmark: job for entry in in_order for job in entry.job_records.values() if job.definition}
    return {
        name: CurrentBenchmark(benchmark=name, plan=job.plan, definition=job.definition) for name, job in newest.items()
    }


def id_of(plan: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(plan, sort_keys=True).encode()).hexdigest()[:16]


# Paths below are strings: over thousands of records, building `Path` objects costs more than the reading.


def _folders_in(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as found:
            return sorted(item.path for item in found if item.is_dir())
    except FileNotFoundError:
        return []


def _read_step(folder: str, damaged: list[str]) -> list[Entry]:
    entries = [entry for save in _folders_in(folder) if (entry := _read_entry(save, damaged))]
    entries.sort(key=lambda entry: (entry.save.saved_at, entry.save.save_id))
    for entry in entries[:-1]:
        entry.superseded = True
    return entries


def _read_entry(folder: str, damaged: list[str]) -> Entry | None:
    def read(name: str, kind: type[Record]) -> Record | None:
        try:
            return _read(f"{folder}/{name}", kind)
        except FileNotFoundError:
            return None
        except (DamagedFile, OSError) as error:  # a record of a later format stops everything instead
            damaged.append(str(error))
            return None

    if (save := read("save.json", SaveRecord)) is None:
        return None
    push = read(_PUSH, PushRecord) or PushRecord()  # earlier releases also keep attempts in this file
    entry = Entry(Path(folder), save, push if push.commit else read(_ATTEMPT, PushRecord) or push)
    for name in sorted(os.listdir(folder)):  # noqa: PTH208
        if name.startswith("job-") and (job := read(name, JobRecord)):
            entry.job_records[job.benchmark] = job
    return entry


def _read(path: str, kind: type[Record]) -> Record:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        stored = parse_json(file.read(), path)
    if isinstance(reason := stored.get("skipped"), str):
        stored["skipped"] = Skip(_skip_kind(reason, stored.get("skip_kind")), reason)
    return _checked(stored, kind, path)


def _skip_kind(reason: str, stored: object) -> SkipKind:
    if stored in list(SkipKind):
        return SkipKind(str(stored))
    # Older records have only the reason's text.
    if reason.startswith("publish_every"):
        return SkipKind.OFF_CADENCE
    return SkipKind.NOT_OURS if reason == NOT_OURS.reason else SkipKind.ERROR


def _checked(stored: dict[str, Any], kind: type[T], path: str) -> T:
    """Build a record or a note from stored fields, whose types must be right. Unknown fields are ignored."""
    shape = _shape_of(kind)  # type: ignore[arg-type]
    known = {name: value for name, value in stored.items() if name in shape}
    for name, value in known.items():
        types, choices = shape[name]
        if not isinstance(value, types) or (choices and value not in choices):
            raise DamagedFile(f"{path} is damaged: {name} is {repr(value)[:40]}")
    try:
        return kind(**known)
    except TypeError:
        raise DamagedFile(f"{path} is damaged: a field is missing") from None


@cache
def _shape_of(kind: type) -> dict[str, tuple[Any, tuple[str, ...]]]:
    """For each field of a record, its types and the values that it is limited to."""
    shape: dict[str, tuple[Any, tuple[str, ...]]] = {}
    for field in fields(kind):
        if get_origin(field.type) is Literal:
            shape[field.name] = (str, get_args(field.type))
        elif isinstance(field.type, GenericAlias):
            shape[field.name] = (get_origin(field.type), ())
        else:
            is_float = float in (field.type, *get_args(field.type))
            shape[field.name] = ((field.type, int) if is_float else field.type, ())
    return shape
