"""Reads and writes the records under `<output_dir>/_onsave/`."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin
from urllib.parse import quote

from onsave.base.errors import BadInput
from onsave.base.files import DamagedFile, UnreadableFile, absolute, parse_json, read_json, write_json
from onsave.ledger.heartbeat import Heartbeat
from onsave.ledger.records import (
    NOT_OURS,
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
from onsave.ledger.view import Entry, RunView

T = TypeVar("T")
Record = TypeVar("Record", RunRecord, SaveRecord, PushRecord, JobRecord)
Note = TypeVar("Note", FinalModelRequest, StateUpload, WorkerNote, FrontPageNote)


class NoteFile(Generic[Note]):
    """The file of one note. A missing or unreadable file reads as None."""

    def __init__(self, path: Path, kind: type[Note], changes: Heartbeat) -> None:
        self._path = path
        self._kind: type[Note] = kind
        self._changes = changes

    def read(self) -> Note | None:
        try:
            return _checked(read_json(self._path), self._kind, str(self._path))
        except (FileNotFoundError, UnreadableFile):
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
        self.changes = Heartbeat(self.root / "changed")  # any record was written
        self.progress = Heartbeat(self.root / "progress")  # an upload or a job made progress
        self.final_model = NoteFile(self.root / "final-model.json", FinalModelRequest, self.changes)
        self.state_upload = NoteFile(self.root / "state.json", StateUpload, self.changes)
        self.worker = NoteFile(self.root / "worker.json", WorkerNote, self.changes)
        self.front_page = NoteFile(self.root / "showcase.json", FrontPageNote, self.changes)
        self._delivered = self.root / "delivered.json"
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
        self._write(entry.folder / "push.json", _without_empty_fields(push))
        entry.push = push

    def write_job(self, entry: Entry, job: JobRecord) -> None:
        self._write(entry.folder / f"job-{quote(job.benchmark, safe='')}.json", _without_empty_fields(job))
        entry.job_records[job.benchmark] = job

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
        except (FileNotFoundError, UnreadableFile):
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
        view = RunView(self.root, self.read_run(), [], [])
        for step in _folders_in(str(self.steps)):
            view.entries += _read_step(step, view.damaged)
        return view

    def read_step(self, step: int) -> list[Entry]:
        """The saves of one step, oldest first."""
        return _read_step(str(self.steps / f"{step:09d}"), [])

    def with_damaged_saves(self) -> Iterator[Path]:
        """The folders of saves whose record cannot be read."""
        for path in self.steps.glob("[0-9]*/*/save.json"):
            try:
                _read(str(path), SaveRecord)
            except DamagedFile:
                yield path.parent
            except (UnreadableFile, OSError):
                continue

    def _plan(self, plan_id: str) -> Path:
        return self.root / "plans" / f"{plan_id}.json"

    def _write(self, path: Path, fields: dict[str, Any], durable: bool = True) -> None:
        write_json(path, fields, durable=durable)
        self.changes.beat()


def _without_empty_fields(record: Any) -> dict[str, Any]:
    """This makes thousands of records much quicker to read."""
    return {name: value for name, value in asdict(record).items() if value}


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
        except (UnreadableFile, OSError) as error:
            damaged.append(str(error))
            return None

    if (save := read("save.json", SaveRecord)) is None:
        return None
    entry = Entry(Path(folder), save, read("push.json", PushRecord) or PushRecord())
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
            shape[field.name] = (float | int if field.type is float else field.type, ())
    return shape
