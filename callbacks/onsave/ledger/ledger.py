"""Reads and writes the records under `<output_dir>/_onsave/`."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from types import GenericAlias
from typing import Any, Literal, TypeVar, get_args, get_origin
from urllib.parse import quote

from onsave.base.errors import BadInput
from onsave.base.files import DamagedFile, UnreadableFile, absolute, parse_json, read_json, write_json
from onsave.ledger.pulse import Pulse
from onsave.ledger.records import JobRecord, PushRecord, RunRecord, SaveRecord
from onsave.ledger.view import Entry, RunView

Record = TypeVar("Record", RunRecord, SaveRecord, PushRecord, JobRecord)


class Ledger:
    def __init__(self, output_dir: Path) -> None:
        self.output_dir = absolute(output_dir)
        self.root = self.output_dir / "_onsave"  # `push_to_hub` leaves out names that begin with an underscore
        self.steps = self.root / "steps"
        self.template = self.root / "template"
        self.objects = self.root / "objects"
        self.revisions = self.root / "revisions"
        self.worker_log = self.root / "worker.log"
        self.changes = Pulse(self.root / "changed")  # any record was written
        self.progress = Pulse(self.root / "progress")  # an upload or a job moved on
        self._run = self.root / "run.json"

    def exists(self) -> bool:
        return self._run.exists()

    def folder_of(self, step: int, save_id: str) -> Path:
        return self.steps / f"{step:09d}" / save_id

    def write_run(self, run: RunRecord) -> None:
        self._write(self._run, asdict(run))

    def write_save(self, save: SaveRecord) -> None:
        # Not flushed: this runs on the training thread, where a flush would wait for the checkpoint's own data.
        self._write(self.folder_of(save.step, save.save_id) / "save.json", asdict(save), durable=False)

    def write_push(self, entry: Entry, push: PushRecord) -> None:
        self._write(entry.folder / "push.json", _filled(push))
        entry.push = push

    def write_job(self, entry: Entry, job: JobRecord) -> None:
        self._write(entry.folder / f"job-{quote(job.benchmark, safe='')}.json", _filled(job))
        entry.jobs[job.benchmark] = job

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

    def write_note(self, name: str, note: dict[str, Any] | None) -> None:
        """Store, or with None remove, what is known of the run as a whole. Any note can be lost without harm."""
        if note is None:
            (self.root / f"{name}.json").unlink(missing_ok=True)
            self.changes.beat()
        else:
            self._write(self.root / f"{name}.json", note, durable=False)

    def read_note(self, name: str) -> dict[str, Any]:
        try:
            return read_json(self.root / f"{name}.json")
        except (FileNotFoundError, UnreadableFile):
            return {}

    def read_run(self) -> RunRecord:
        try:
            return _read(str(self._run), RunRecord)
        except (FileNotFoundError, NotADirectoryError):
            raise BadInput(
                f"{self.output_dir} has no onsave records. Give the output_dir of a run that used push_to_hub_revision."
            ) from None
        except DamagedFile as error:
            raise DamagedFile(f"{error}. Move it aside and start training again, which writes it anew.") from None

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


def _filled(record: PushRecord | JobRecord) -> dict[str, Any]:
    """Empty fields are left out, which makes thousands of records much quicker to read."""
    return {name: value for name, value in asdict(record).items() if value}


def id_of(plan: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(plan, sort_keys=True).encode()).hexdigest()[:16]


# Below, paths are strings: over thousands of records, building `Path` objects costs more than the reading.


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
    if entries and entries[-1].state in ("pending", "published", "failed"):
        newest = entries[-1]
        for name, plan in newest.save.plans.items():
            if name not in newest.jobs:
                newest.jobs[name] = JobRecord(benchmark=name, plan=plan)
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
            entry.jobs[job.benchmark] = job
    return entry


def _read(path: str, kind: type[Record]) -> Record:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        stored = parse_json(file.read(), path)
    shape = _SHAPES[kind]
    known = {name: value for name, value in stored.items() if name in shape}
    for name, value in known.items():
        types, choices = shape[name]
        if not isinstance(value, types) or (choices and value not in choices):
            raise DamagedFile(f"{path} is damaged: {name} is {repr(value)[:40]}")
    try:
        return kind(**known)
    except TypeError:
        raise DamagedFile(f"{path} is damaged: a field is missing") from None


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


_SHAPES = {kind: _shape_of(kind) for kind in (RunRecord, SaveRecord, PushRecord, JobRecord)}
