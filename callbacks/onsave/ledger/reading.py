"""Turns the stored files into records, and the records into a view of the run.

Paths are strings here: over thousands of records, building `Path` objects costs more than the reading.
"""

import os
from contextlib import suppress
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any, Literal, TypeVar, get_args, get_origin

from onsave.base import versions
from onsave.base.errors import BadInput
from onsave.base.files import DamagedFile, parse_json
from onsave.ledger.records import (
    NOT_OURS,
    Activity,
    CurrentBenchmark,
    JobRecord,
    PushRecord,
    RunRecord,
    SaveRecord,
    Skip,
    SkipKind,
)
from onsave.ledger.view import Entry, RunView, mark_abandoned

T = TypeVar("T")
Record = TypeVar("Record", RunRecord, SaveRecord, PushRecord, JobRecord, CurrentBenchmark, Activity)

RUN_FILE, PUSH_FILE, ATTEMPT_FILE = "run.json", "push.json", "attempt.json"
STEPS, BENCHMARKS = "steps", "benchmarks"


def read_run(root: Path) -> RunRecord:
    try:
        return read_record(str(root / RUN_FILE), RunRecord)
    except (FileNotFoundError, NotADirectoryError):
        raise BadInput(_why_no_run(root)) from None
    except DamagedFile as error:
        raise DamagedFile(f"{error}. Move it aside and start training again, which writes a new one.") from None


def _why_no_run(root: Path) -> str:
    folder, record = root.parent, f"{root.name}/{RUN_FILE}"
    if not folder.is_dir():
        return f"there is no folder {folder}. Give a run's output_dir."
    above = (parent for parent in folder.parents if os.path.isfile(parent / record))  # noqa: PTH113  # never raises
    below = sorted(path.parents[1] for path in folder.glob(f"*/{record}"))
    if nearby := next(iter(below), None) or next(above, None):
        return f"{folder} has no onsave records. Give a run's output_dir, such as {nearby}."
    return (
        f"{folder} has no onsave records. Give the output_dir of a run that used push_to_hub_revision."
        "\nFor checkpoints that were saved without onsave, run `onsave bench FOLDER --config RECIPE` first."
    )


def read_current_benchmarks(root: Path) -> dict[str, CurrentBenchmark]:
    found = {}
    for path in (root / BENCHMARKS).glob("[!_]*.json"):
        with suppress(FileNotFoundError, DamagedFile):  # then the newest job's definition counts
            current = read_record(str(path), CurrentBenchmark)
            found[current.benchmark] = current
    return found


def view_of(
    root: Path, run: RunRecord, entries: list[Entry], damaged: list[str], benchmarks: dict[str, CurrentBenchmark]
) -> RunView:
    view = RunView(root, run, entries, damaged, _benchmarks_of_newest_jobs(entries) | benchmarks)
    mark_abandoned(view)
    for entry in entries:
        entry.benchmarks = view.benchmarks
    return view


def _benchmarks_of_newest_jobs(entries: list[Entry]) -> dict[str, CurrentBenchmark]:
    """For runs of releases that did not record which definition is the current one."""
    in_order = sorted(entries, key=lambda entry: entry.save.saved_at)
    newest = {job.benchmark: job for entry in in_order for job in entry.job_records.values() if job.definition}
    return {
        name: CurrentBenchmark(benchmark=name, plan=job.plan, definition=job.definition) for name, job in newest.items()
    }


def folders_in(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as found:
            return sorted(item.path for item in found if item.is_dir())
    except FileNotFoundError:
        return []


def read_step_folder(folder: str, damaged: list[str]) -> list[Entry]:
    entries = [entry for save in folders_in(folder) if (entry := _read_entry(save, damaged))]
    entries.sort(key=lambda entry: (entry.save.saved_at, entry.save.save_id))
    for entry in entries[:-1]:
        entry.superseded = True
    return entries


def _read_entry(folder: str, damaged: list[str]) -> Entry | None:
    def read(name: str, kind: type[Record]) -> Record | None:
        try:
            return read_record(f"{folder}/{name}", kind)
        except FileNotFoundError:
            return None
        except (DamagedFile, OSError) as error:  # a record of a later format stops everything instead
            damaged.append(str(error))
            return None

    if (save := read("save.json", SaveRecord)) is None:
        return None
    push = read(PUSH_FILE, PushRecord) or PushRecord()  # earlier releases also keep attempts in this file
    entry = Entry(Path(folder), save, push if push.commit else read(ATTEMPT_FILE, PushRecord) or push)
    names = sorted(os.listdir(folder))  # noqa: PTH208
    entry.may_have_state_pin = bool(save.state_files) and entry.state_pin.name in names
    for name in names:
        if name.startswith("job-") and (job := read(name, JobRecord)):
            entry.job_records[job.benchmark] = job
    return entry


def read_record(path: str, kind: type[Record]) -> Record:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        stored = parse_json(file.read(), path, versions.RUN)
    if isinstance(reason := stored.get("skipped"), str):
        stored["skipped"] = Skip(_skip_kind(reason, stored.get("skip_kind")), reason)
    return checked(stored, kind, path)


def _skip_kind(reason: str, stored: object) -> SkipKind:
    if stored in list(SkipKind):
        return SkipKind(str(stored))
    # Older records have only the reason's text.
    if reason.startswith("publish_every"):
        return SkipKind.OFF_CADENCE
    return SkipKind.NOT_OURS if reason == NOT_OURS.reason else SkipKind.ERROR


def checked(stored: dict[str, Any], kind: type[T], path: str) -> T:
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
