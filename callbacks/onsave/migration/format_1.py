"""Converts the records of format 1. This writes nothing.

Format 1 had one `push.json` for each save and one `job-NAME.json` for each benchmark, ordered saves by time, and
numbered the trainings. Plans, current benchmarks, pickles, notes and the jobs' folders are the same in format 2.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from onsave.base.files import DamagedFile, id_of, read_json
from onsave.checkpoints import layout
from onsave.checkpoints.stamp import fingerprint_of, make_stamp, read_stamp
from onsave.jobs.folder import JobSpec
from onsave.ledger.job import UNFINISHED
from onsave.ledger.place import Place
from onsave.ledger.reading import RUN_FILE, STEPS, RecordFiles, fields_of, file_of, record_from
from onsave.ledger.records import (
    Attempt,
    CurrentBenchmark,
    Deletion,
    Publication,
    RecordOfSave,
    Request,
    Result,
    RunRecord,
    SaveRecord,
    Skip,
    SkipKind,
    TrainingRecord,
    UploadRecord,
)
from onsave.ledger.save import SAVE_FILE
from onsave.scores.description import with_answers
from onsave.stores.manifest import lineage_of_format_1, read_manifest

Fields = dict[str, Any]

# The modules that stored jobs may name, and where each is now.
MOVED_MODULES = {
    "onsave.pipeline.follow_up": "onsave.worker.follow_up",
    "onsave.trainer.script": "onsave.trl.script",
    **{
        f"onsave.benchmarks.run_{name}": f"onsave.evaluate.run_{name}"
        for name in ("command", "function", "harness", "served")
    },
}
_ATTEMPT_STATES = {"pending": "submitting", "done": "succeeded"}  # the others have kept their names
_ATTEMPT_FIELDS = (
    "scheduler",
    "job_id",
    "waits_for",
    "unanswered_at",
    "failed_submissions",
    "reads_export",
    "error",
    "log_tail",
)
_WRONG_SHAPE = (KeyError, TypeError, ValueError, AttributeError, OverflowError, DamagedFile)


@dataclass
class Converted:
    run: RunRecord
    records: dict[str, Any] = field(default_factory=dict)  # by their path in `_onsave/`
    replaced: list[str] = field(default_factory=list)  # the paths of the files that are no longer needed
    damaged: list[str] = field(default_factory=list)  # a message for each file that could not be read
    unreadable: list[str] = field(default_factory=list)  # those of them whose cause may pass, such as a permission


@dataclass
class _OldSave:
    folder: Path
    record: SaveRecord
    training: TrainingRecord
    adopted: bool  # it was found on disk, and not recorded when it was saved

    @property
    def is_own(self) -> bool:
        skipped = self.record.skipped
        return not (self.record.given or (skipped and skipped.kind is SkipKind.EARLIER_RUN))


def convert(root: Path, run: Fields | None, read_answers: bool) -> Converted:
    """`run` is the content of `run.json`, if any. Without `read_answers`, results have no items."""
    folders = sorted(root.glob(f"{STEPS}/[0-9]*/[!_]*/"))
    if run is None:
        manifests = filter(None, map(read_manifest, folders))
        run = {"run_id": next((each.run_id for each in manifests), uuid4().hex), "settings": {}, "cwd": ""}
    lost_up_to = round(run.get("records_since", 0) * 10**6)  # as in `lineage_of_format_1`
    converter = _Converter(
        root, record_from(run | {"lost_up_to": lost_up_to}, RunRecord, str(root / RUN_FILE)), read_answers
    )
    saves = sorted(
        filter(None, map(converter.read_save, folders)), key=lambda save: (save.record.step, save.record.sequence)
    )
    converter.add_saves(saves, lineage_of_format_1(run | {"saved_at": 0})[1])
    by_folder = {save.folder: save.record for save in saves}
    for folder in sorted(folders, key=lambda folder: by_folder[folder].sequence if folder in by_folder else 0):
        converter.add_work(folder, by_folder.get(folder))
    return converter.converted


def names_a_moved_module(job_folder: Path) -> bool:
    with suppress(OSError, DamagedFile, TypeError):
        return not MOVED_MODULES.keys().isdisjoint(JobSpec.load(job_folder).command)
    return False


class _Converter:
    def __init__(self, root: Path, run: RunRecord, read_answers: bool) -> None:
        self.converted = Converted(run)
        self._read_answers = read_answers
        self._root = root
        self._sequence = count(1)
        self._has_definition = set(RecordFiles(root).whole_run(run).benchmarks)

    def read_save(self, folder: Path) -> _OldSave | None:
        if (old := self._read(path := folder / SAVE_FILE)) is None:
            return None
        with self._reporting(path):
            sequence, training = lineage_of_format_1(old)
            fields = {"sequence": sequence, "training": training.training_id, "skipped": _skip_of(old)}
            is_given = (self._read(folder / "push.json", report=False) or {}).get("foreign", False)
            record = record_from(old | fields | {"given": is_given}, SaveRecord, str(path))
            return _OldSave(
                folder, replace(record, fingerprint=self._fingerprint_of(record)), training, old.get("adopted", False)
            )
        return None

    def add_saves(self, saves: list[_OldSave], present: TrainingRecord) -> None:
        """`saves` are in the order of their steps. `present` is the training that new saves would have joined."""
        trainings = {save.training.training_id: save.training for save in saves if not save.record.given}
        trainings |= {present.training_id: present} if present.sequence or trainings else {}
        own = [save for save in saves if save.is_own]
        # A rollback that began no new training shows only in the times: a lower step was saved again afterwards.
        saved_again: dict[str, list[SaveRecord]] = {}
        for before, save in zip([None, *own], own, strict=False):
            record, earlier = save.record, trainings[save.record.training]
            if later := [each for each in saved_again.get(record.training, []) if each.sequence > record.sequence]:
                kept = earlier.ancestors | {earlier.training_id: later[0].step - 1}
                left = TrainingRecord(
                    training_id=f"{record.training}-before-{later[0].save_id}", sequence=-1, ancestors=kept
                )
                trainings[left.training_id], save.record = left, replace(record, training=left.training_id)
            if before and _was_trained_again(before, save):
                saved_again.setdefault(record.training, []).append(record)
        for training in trainings.values():
            self.converted.records[file_of(training)] = training
        for before, save in zip([None, *saves], saves, strict=False):
            replaces = before.record.save_id if before and before.record.step == save.record.step else None
            self._add(save.folder, replace(save.record, replaces=replaces))

    def add_work(self, folder: Path, save: SaveRecord | None) -> None:
        """The revision and the jobs of a save. They are kept also if the save's own record is damaged."""
        push = self._read(folder / "push.json") or {}
        upload = self._read(folder / "attempt.json") or push
        with self._reporting(folder / "push.json"):
            for record in _publication_of(push, folder) if push.get("commit") else _upload_of(upload):
                self._add(folder, record_from(fields_of(record), type(record), str(folder)))
        for path in sorted(folder.glob("job-*.json")):
            if job := self._read(path):
                with self._reporting(path):
                    for each in list(self._records_of_job(folder, job, save, push.get("model", {}).get("dtype", ""))):
                        self._add(folder, each)

    def _records_of_job(self, folder: Path, job: Fields, save: SaveRecord | None, dtype: str) -> Iterator[RecordOfSave]:
        name, plan, previous = job["benchmark"], job.get("plan", ""), job.get("previous")
        is_due = not previous and plan == (save.plans.get(name, "") if save else None)
        request = Request(benchmark=name, number=0 if is_due else 1, plan=plan, force=bool(previous))
        if not is_due:
            yield request
        if job.get("cancelling") or (job.get("state") == "cancelled" and not job.get("name")):
            yield Request(benchmark=name, number=request.number + 1, action="cancel")
        for old, number in ((previous, 0), (job, request.number)):
            if old:
                yield from self._attempt_and_result(folder, old, number, dtype)
        if job.get("definition") and name not in self._has_definition:  # the newest job's counted
            current = CurrentBenchmark(benchmark=name, plan=plan, definition=job["definition"])
            self.converted.records[file_of(current)] = current

    def _attempt_and_result(self, folder: Path, job: Fields, request: int, dtype: str) -> Iterator[RecordOfSave]:
        benchmark, name, number = job["benchmark"], job.get("name", ""), job.get("attempt", 0)
        state, definition, sequence = job.get("state", "pending"), job.get("definition", ""), next(self._sequence)
        fields = {key: job[key] for key in _ATTEMPT_FIELDS if key in job} | {"state": _ATTEMPT_STATES.get(state, state)}
        if not name and state in ("pending", "cancelled"):  # only its number matters: the next job must get a new name
            number, fields = number - 1, {"state": "lost", "counts_as_retry": False}
        if name and state in UNFINISHED:
            fields["can_start"] = not names_a_moved_module(folder / "jobs" / name)
        run = self.converted.run
        if number >= 0 and (name or state != "done"):
            assignment = {
                "request": request,
                "number": number,
                "plan": job.get("plan", ""),
                "definition": definition,
                "folder": name,
            }
            fields |= {"name": name or f"not-submitted-{id_of(benchmark)}-{number}", "sequence": sequence}
            fields |= {"run_id": run.run_id, "output_dir": run.output_dir, "benchmarks": {benchmark: assignment}}
            yield record_from(fields, Attempt, str(folder))
        if state == "done":
            fields = {"scores": {}} | {
                key: job[key] for key in ("benchmark", "job_id", "scores", "stderr", "truncated") if key in job
            }
            fields |= {"request": request, "number": number, "sequence": sequence, "folder": name, "dtype": dtype}
            # A harness's result gets no engine, decoding or grader, so it differs from every new one.
            result = record_from(fields | {"measure": {"definition": definition}}, Result, str(folder))
            yield with_answers(result, folder / "jobs" / name) if name and self._read_answers else result

    def _fingerprint_of(self, save: SaveRecord) -> str | None:
        """For a folder without a stamp. The id in format 1 was a hash of its files' times."""
        folder = layout.folder_of(self._root.parent, save.step)
        with suppress(OSError):
            if save.given or not folder.is_dir() or (read_stamp(folder) and not self.converted.run.external):
                return None
            if make_stamp(folder, save.step).save_id == save.save_id:
                return fingerprint_of(folder)
        return None

    def _add(self, folder: Path, record: RecordOfSave) -> None:
        self.converted.records[f"{STEPS}/{folder.parent.name}/{folder.name}/{file_of(record)}"] = record

    def _read(self, path: Path, report: bool = True) -> Fields | None:
        try:
            fields = read_json(path, 1)
        except FileNotFoundError:
            return None
        except (DamagedFile, OSError) as error:
            self.converted.damaged += [str(error)] * report
            self.converted.unreadable += [str(error)] * isinstance(error, OSError)
            return None
        if path.name != SAVE_FILE and report:
            self.converted.replaced.append(str(path.relative_to(self._root)))
        return fields

    @contextmanager
    def _reporting(self, path: Path) -> Iterator[None]:
        """A file that cannot be converted is left where it is."""
        try:
            yield
        except _WRONG_SHAPE as error:
            self.converted.damaged.append(f"{path} is damaged: {error!r:.200}")
            with suppress(ValueError):
                self.converted.replaced.remove(str(path.relative_to(self._root)))


def _skip_of(save: Fields) -> Skip | None:
    if not (reason := save.get("skipped")):
        return None
    kind = save.get("skip_kind")  # at first, only the reason's text was stored
    if kind == "off_cadence" or (not kind and reason.startswith("publish_every")):
        return Skip(SkipKind.OFF_CADENCE, reason)
    is_earlier = kind == "not_ours" or (not kind and reason == "it was in the output folder before this run began")
    return Skip(SkipKind.EARLIER_RUN if is_earlier else SkipKind.ERROR, reason)


def _was_trained_again(old: _OldSave, new: _OldSave) -> bool:
    """A folder without a stamp could be recorded twice, because its id changed when a file was added or copied."""
    is_same_step = (old.record.step, old.training.training_id) == (new.record.step, new.training.training_id)
    has_same_files = new.record.files and new.record.files == old.record.files
    return is_same_step and not (old.record.skipped or new.adopted or has_same_files)


def _publication_of(push: Fields, folder: Path) -> Iterator[RecordOfSave]:
    commit, manifest = push["commit"], read_manifest(folder) or read_manifest(folder / "model")
    place = (
        Place.on_hub(push["repo"], push["revision"], commit)
        if push.get("repo")
        else Place(push.get("path") or "", commit)
    )
    yield Publication(
        place=place,
        weights=manifest.weights if manifest else "",
        url=push.get("url"),
        model=push.get("model", {}),
        export=push.get("export", {}),
    )
    if push.get("state") == "pruned" and place.uri:
        yield Deletion(place=place)


def _upload_of(push: Fields) -> Iterator[RecordOfSave]:
    if push:
        fields = {key: push[key] for key in ("attempts", "error", "blocked", "retry_at") if key in push}
        yield UploadRecord(**fields, failed=push.get("state") == "failed")
